"""The checks of a result under --min-cell. Each keeps its verdict, and those figures that give nothing away."""

import re
from contextlib import suppress
from dataclasses import replace

from dpaudit.audits.figures import Figures
from dpaudit.errors import InputError
from dpaudit.gate.policy import SPANS_LIMIT, Policy
from dpaudit.gate.rules import RULES
from dpaudit.gate.scopes import with_gaps_anew
from dpaudit.results import Check

HIDDEN = "its figures are hidden by --min-cell"


def checks_shown(checks: list[Check], policy: Policy, seen: Figures, titles: set[str]) -> list[Check]:
    """`seen` are the figures that are shown, and `titles` name the slices that are not."""
    seen = replace(seen, disparity=seen.disparity and with_gaps_anew(seen.disparity))
    none = replace(policy, limits={}, max_gap=None, forbidden=(), columns={}, slices={})
    parts = [replace(policy, columns={}, slices={})]
    parts += [replace(none, columns={name: limits}) for name, limits in policy.columns.items()]
    parts += [replace(none, slices={name: limits}) for name, limits in policy.slices.items()]
    again: dict[tuple[str, str | None], Check] = {}
    for part in parts:
        with suppress(InputError):  # It names a column or slice that is hidden.
            again |= {(check.rule, check.scope): check for check in part.judge(seen, counts_rows=False)}
    return [_shown(check, again.get((check.rule, check.scope)), titles) for check in checks]


def _shown(check: Check, of_shown: Check | None, titles: set[str]) -> Check:
    """A check keeps whatever the figures that are shown give too."""
    check = check.with_optional(left_out=[title for title in check.left_out or () if title not in titles] or None)
    blank = check.replace(value=None, ci=None, reason=HIDDEN).with_optional(subject=None, more_rows=None)
    if _names_any(" | ".join(filter(None, [check.scope, check.subject, check.reason])), titles):
        return blank
    if check.rule not in RULES:
        return check
    if of_shown is None or (of_shown.value, of_shown.subject) != (check.value, check.subject):
        return blank
    if of_shown.ci != check.ci:
        return check.replace(ci=None, reason="its interval rests on slices that --min-cell hides").with_optional(
            more_rows=None
        )
    is_plain = check.reason in (None, of_shown.reason) or (check.reason or "").startswith(SPANS_LIMIT)
    return check if is_plain else check.replace(reason=HIDDEN)


def _names_any(text: str, titles: set[str]) -> bool:
    return any(title in text and re.search(rf"(?<!\w){re.escape(title)}(?!\w)", text) for title in titles)
