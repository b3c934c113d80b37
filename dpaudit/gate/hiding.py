"""--min-cell: taking small slices out of a result, with every figure that would give them away.

A verdict or figure that is shown stays that of all the rows.
This guards against a careless reader, and is no differential privacy.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dpaudit import notices
from dpaudit.audits.disparity import Disparity
from dpaudit.audits.figures import Figures
from dpaudit.errors import InputError
from dpaudit.evaluation.gaps import Gap
from dpaudit.evaluation.slices import Keyed, Slice
from dpaudit.gate.policy import SPANS_LIMIT, Policy
from dpaudit.gate.rules import RULES
from dpaudit.gate.small_cells import SmallCells, Withheld, key_of, sections, slices_of
from dpaudit.gate.variants import with_gaps_anew
from dpaudit.notices import Notice
from dpaudit.record import Record
from dpaudit.results import Check, Result
from dpaudit.studies.cause import Cause
from dpaudit.studies.findings import findings, measured_cause, who_is_hurt
from dpaudit.studies.remedy.result import Repair

# The checks of a result under --min-cell. Each keeps its verdict, and those figures that give nothing away.


HIDDEN = "its figures are hidden by --min-cell"


def checks_shown(checks: list[Check], policy: Policy, seen: Figures, titles: set[str]) -> list[Check]:
    """`seen` are the figures that are shown, and `titles` name the slices that are not."""
    if found := seen.disparity:
        labels = found.by_label and [with_gaps_anew(each) for each in found.by_label]
        seen = replace(seen, disparity=with_gaps_anew(found).with_known(by_label=labels))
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


# Parts of the names of a slice's fields. These mix its classes in a way that shows how many rows each has:
_OF_SIZES = ("auc", "calibration_error", "observed_over_expected")
# And these also how many of each are right:
_RATES = ("base_rate", "selection_rate", "true_positive_rate", "false_positive_rate", "precision", "lift")
_OF_BASELINE = ("baseline_", "_cost")
# Warnings that quote values from the rows, or count a few of them.
_QUOTING = {
    *("values-unseen", "spellings-merged", "group-missing", "label-missing", "predictions-unmatched", "rare-classes"),
    *("users-in-both-splits", "users-without-head", "images-without-metadata", "files-skipped", "predicts-one-class"),
    *("classes-unnamed", "classes-unknown", "labels-one-answer", "amounts-outside-range", "never-positive"),
}


class _Hider:
    def __init__(self, cells: SmallCells, least: int) -> None:
        self.cells, self.least = cells, least
        self.hidden = set(cells.everywhere)  # From any section so far.

    def __call__(self, value: Any, within: Withheld | None = None) -> Any:
        """`within` is what the nearest section around the value withholds."""
        gone = within.slices if within else self.cells.everywhere
        if isinstance(value, list):
            return [self(each, within) for each in value if not (isinstance(each, Keyed) and key_of(each) in gone)]
        if isinstance(value, Slice):
            return self._slice(value, within or Withheld(gone, gone, set()))
        if not isinstance(value, Record):
            return value
        if slices_of(value):
            within = self.cells.withheld(value)
            self.hidden |= within.slices
        shown: Any = value.replace(**{name: self(each, within) for name, each in value.fields().items()})
        if isinstance(value, Disparity):
            return self._disparity(value, shown)
        if isinstance(value, Cause) and value.metric:  # It mixes a group's classes, as the fields in _OF_SIZES do.
            sized = [each for each in shown.by_group if not each.is_intersection]
            shown = shown.replace(by_group=[each for each in sized if key_of(each) not in self.cells.with_small_cells])
        if isinstance(value, Cause) and measured_cause(shown) != measured_cause(value):
            return shown.replace(conclusion_hidden=True)
        return self._repair(value, shown) if isinstance(value, Repair) else shown

    def _slice(self, each: Slice, withheld: Withheld) -> Slice:
        key, parts = key_of(each), list[str]()
        # An intersection's classes are in no table, so nothing has judged their sizes.
        if each.is_intersection or key in self.cells.with_small_cells:
            parts += _OF_SIZES
        if each.is_intersection or key in withheld.rates:
            parts += _RATES
        if key in withheld.baseline_rates:
            parts += [part for name in _RATES for part in (f"baseline_{name}", f"{name}_cost")]
        if key in withheld.baseline:
            parts += _OF_BASELINE
        blank = {name: None for name in each.fields() if any(part in name for part in parts)}
        return each.replace(**blank).with_optional(reliability=None)  # Its bins are small cells too.

    def _disparity(self, whole: Disparity, shown: Disparity) -> Disparity:
        shown = shown.replace(gaps=_gaps_shown(whole.gaps, with_gaps_anew(shown).gaps), images=[])
        if who_is_hurt(shown) != who_is_hurt(whole):
            shown = shown.replace(conclusion_hidden=True)
        has_few_users = shown.by_user and shown.by_user.users < 10 * self.least
        return shown.with_optional(by_user=None) if has_few_users else shown

    def _repair(self, whole: Repair, shown: Repair) -> Repair | None:
        is_about_hidden = any(key_of(each) in self.hidden for each in (whole.before.worst, whole.after.worst))
        if is_about_hidden or (whole.goal == "cost-gap" and self.hidden):
            return None
        # The validation rows have small slices of their own.
        return shown.replace(cause=None, candidates=[each.with_optional(score=None) for each in whole.candidates])


def _gaps_shown(whole: Any, of_shown: Any) -> Any:
    """A gap is that of all the slices, or is not given: the gap between the rest would flatter the model."""
    if isinstance(whole, dict):
        return {name: _gaps_shown(each, (of_shown or {}).get(name)) for name, each in whole.items()}
    if not isinstance(whole, Record) or whole == of_shown:
        return whole
    if not isinstance(whole, Gap):
        return whole.replace(
            **{name: _gaps_shown(each, getattr(of_shown, name, None)) for name, each in whole.fields().items()}
        )
    if (
        of_shown
        and whole.value is not None
        and (whole.value, whole.best, whole.worst) == (of_shown.value, of_shown.best, of_shown.worst)
    ):
        return whole.replace(ci=None, reason="its interval rests on slices that --min-cell hides")
    return Gap(value=None, ci=None, best=None, worst=None, reason=HIDDEN)


def hide_small_cells(result: Result, figures: Figures, policy: Policy, least: int) -> Result:
    """The result as it may be shown."""
    disparity = figures.disparity
    if disparity and disparity.overall.n < least:
        raise InputError(f"There are fewer test rows in all than --min-cell {least}, so nothing could be shown.")
    found = list(sections([result, disparity]))
    hider = _Hider(SmallCells(found, disparity, disparity.table.groups if disparity else figures.groups, least), least)
    shown: Any = hider(result)
    shown = shown.replace(min_cell=least, hidden_slices=len(hider.hidden))
    seen = replace(
        figures, **{name: hider(getattr(figures, name)) for name in ("disparity", "fnr", "attack", "membership")}
    )
    if shown.command == "audit":
        if shown.remedy is None and getattr(result, "remedy", None):
            shown = shown.replace(
                skipped=shown.skipped | {"remedy": "Its figures are about a slice that --min-cell hides."}
            )
        shown = shown.replace(findings=findings(seen, shown.explain, shown.remedy))
    titles = {each.title for section in found for each in slices_of(section) if key_of(each) in hider.hidden}
    return shown.replace(checks=checks_shown(result.checks, policy, seen, titles))


def without_quotes(warnings: list[Notice]) -> list[Notice]:
    """The warnings, with one in the place of all that quote the rows."""
    kept = [each for each in warnings if each.code not in _QUOTING]
    with notices.collect() as added:
        if codes := sorted({each.code for each in warnings} & _QUOTING):
            notices.warn("warnings-withheld", codes=codes)
    return [*kept, *added]
