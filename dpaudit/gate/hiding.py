"""--min-cell: taking small slices out of a result, with every figure that would give them away.

The verdicts stay those of all the rows. This guards against a careless reader, and is no differential privacy.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from dpaudit import notices
from dpaudit.audits.disparity.result import Disparity
from dpaudit.audits.figures import Figures
from dpaudit.audits.full.findings import findings
from dpaudit.audits.full.result import AuditResult
from dpaudit.audits.repair.result import Repair
from dpaudit.errors import InputError
from dpaudit.evaluation.slices import Keyed, Slice
from dpaudit.gate.policy import Policy
from dpaudit.gate.rules import RULES
from dpaudit.gate.scopes import with_gaps_anew
from dpaudit.gate.suppression import Key, key_of, slices_to_hide
from dpaudit.notices import Notice
from dpaudit.record import Record
from dpaudit.results import Check, Result

Section = TypeVar("Section", bound=Record)
# Each of these mixes a slice's classes in a way that shows how many rows each has, or how they fare.
_BY_CLASS = ("base_rate", "selection_rate", "true_positive_rate", "false_positive_rate", "auc", "calibration_error")
# Warnings that quote values from the rows, or count a few of them.
_QUOTING = {
    *("values-unseen", "spellings-merged", "group-missing", "label-missing", "predictions-unmatched", "rare-classes"),
    *("users-in-both-splits", "users-without-head", "images-without-metadata", "files-skipped", "predicts-one-class"),
}


def _size(each: Any) -> int:
    """Membership inference counts members."""
    return each.n if hasattr(each, "n") else each.members


def _lists(record: Record) -> dict[str, list[Keyed]]:
    return {
        name: value for name, value in record.fields().items() if name.startswith("by_") and isinstance(value, list)
    }


def _sections(value: Any) -> Iterator[Record]:
    """Each record, at any depth, that holds lists of slices."""
    if isinstance(value, Record):
        if _lists(value):
            yield value
        value = [each for name, each in value.fields().items() if name not in _lists(value)]
    if isinstance(value, list):
        for each in value:
            yield from _sections(each)


def _hidden_in(tables: list[list[Keyed]], least: int) -> set[Key]:
    """One set for all of its tables, since they show the same slices."""
    all_sizes = [{key_of(each): _size(each) for each in table} for table in tables]
    hidden: set[Key] = set()
    while more := {key for sizes in all_sizes for key in slices_to_hide(sizes, least, hidden)} - hidden:
        hidden |= more
    return hidden


class _Hider:
    def __init__(self, hidden: set[Key], least: int) -> None:
        self.hidden, self.least = hidden, least
        # The slices that have a hidden part of one class.
        self.split = {frozenset(pair for pair in key if pair[0] is not None) for key in hidden if None in dict(key)}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self(each) for each in value if not (isinstance(each, Keyed) and key_of(each) in self.hidden)]
        if isinstance(value, Slice):
            return self._slice(value)
        if not isinstance(value, Record):
            return value
        if isinstance(value, Repair):
            return self._repair(value)
        shown = self._fields(value)
        return self._disparity(shown) if isinstance(shown, Disparity) else shown

    def _fields(self, record: Section) -> Section:
        return record.replace(**{name: self(each) for name, each in record.fields().items()})

    def _slice(self, each: Slice) -> Slice:
        each = each.with_optional(reliability=None)  # Its bins are small cells too.
        # An intersection's classes are in no table, so nothing has judged their sizes.
        if each.class_name is not None or not (key_of(each) in self.split or each.is_intersection):
            return each
        return each.replace(**{name: None for name in each.fields() if any(part in name for part in _BY_CLASS)})

    def _disparity(self, disparity: Disparity) -> Disparity:
        gaps = with_gaps_anew(disparity).gaps
        with_rates = [each for each in disparity.single_groups if each.selection_rate is not None]
        of_rates = with_gaps_anew(disparity.replace(by_group=with_rates)).gaps
        names = ("demographic_parity", "equalized_odds", "demographic_parity_ratio", "equal_opportunity_ratio")
        disparity = disparity.replace(
            gaps=gaps.with_known(**{name: getattr(of_rates, name) for name in names}), images=[]
        )
        has_few_users = disparity.by_user and disparity.by_user.users < 10 * self.least
        return disparity.with_optional(by_user=None) if has_few_users else disparity

    def _repair(self, repair: Repair) -> Repair | None:
        about = [each for each in (repair.before.worst, repair.after.worst) if key_of(each) in self.hidden]
        if about or (repair.goal == "cost-gap" and self.hidden):
            return None
        # The validation rows have small slices of their own.
        candidates = [each.with_optional(score=None) for each in repair.candidates]
        return self._fields(repair).replace(cause=None, candidates=candidates)


def hide_small_cells(result: Result, figures: Figures, policy: Policy, least: int) -> Result:
    """The result as it may be shown."""
    if figures.disparity and figures.disparity.overall.n < least:
        raise InputError(f"There are fewer test rows in all than --min-cell {least}, so nothing could be shown.")
    tables = [
        [each for rows in _lists(section).values() for each in rows]
        for section in _sections([result, figures.disparity])
    ]
    hidden = _hidden_in(tables, least)
    hider = _Hider(hidden, least)
    shown: Result = hider(result).replace(min_cell=least, hidden_slices=len(hidden))
    sections = {name: hider(getattr(figures, name)) for name in ("disparity", "fnr", "attack", "membership")}
    seen = replace(figures, **sections)
    if isinstance(shown, AuditResult):
        if shown.remedy is None and getattr(result, "remedy", None):
            shown = shown.replace(
                skipped=shown.skipped | {"remedy": "Its figures are about a slice that --min-cell hides."}
            )
        shown = shown.replace(findings=findings(seen, shown.explain, shown.remedy))
    titles = {each.title for table in tables for each in table if key_of(each) in hidden}
    again = {check.rule: check for check in replace(policy, columns={}, slices={}).judge(seen, counts_rows=False)}
    return shown.replace(checks=[_check(each, again.get(each.rule), titles) for each in result.checks])


def _check(check: Check, of_shown: Check | None, titles: set[str]) -> Check:
    """A check keeps its figures if the slices that are shown give the same ones."""
    check = check.with_optional(left_out=[title for title in check.left_out or () if title not in titles] or None)
    text = " ".join(filter(None, [check.scope, check.subject, check.reason]))
    is_named = any(title in text for title in titles)
    is_about_slices = check.rule in RULES and (RULES[check.rule].over or check.scope)
    is_same = (
        of_shown
        and not check.scope
        and (of_shown.value, of_shown.ci, of_shown.reason is None) == (check.value, check.ci, check.reason is None)
    )
    if not titles or not (is_named or (is_about_slices and not is_same)):
        return check
    blank = check.replace(value=None, ci=None, reason="its figures are hidden by --min-cell")
    return blank.with_optional(subject=None, more_rows=None)


def without_quotes(warnings: list[Notice]) -> list[Notice]:
    """The warnings, with one in the place of all that quote the rows."""
    kept = [each for each in warnings if each.code not in _QUOTING]
    with notices.collect() as added:
        if codes := sorted({each.code for each in warnings} & _QUOTING):
            notices.warn("warnings-withheld", codes=codes)
    return [*kept, *added]
