"""The figures that a rule sees: without small slices, for one column or slice, or as if there were more rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from dpaudit import notices
from dpaudit.audits.disparity.gaps import gaps_of
from dpaudit.audits.disparity.result import Disparity, Gaps
from dpaudit.audits.figures import Figures
from dpaudit.evaluation.partitions import partitions_of
from dpaudit.evaluation.slices import Breakdown, Keyed, Slice

Sliced = TypeVar("Sliced", bound=Breakdown)
_LISTS = ("by_class", "by_group", "by_cell")
_RATE_GAPS = ("demographic_parity", "equalized_odds", "demographic_parity_ratio", "equal_opportunity_ratio")


def without(figures: Figures, is_left_out: Callable[[Keyed], bool]) -> Figures:
    """The figures of the other slices alone, with the gaps between those."""

    def kept(slices: list[Any]) -> list[Any]:
        return [each for each in slices if not is_left_out(each)]

    figures = _with_each_breakdown(
        figures, lambda each: each.replace(**{name: kept(getattr(each, name)) for name in _LISTS})
    )
    if figures.fnr:
        figures = replace(
            figures, fnr=figures.fnr.replace(by_class=kept(figures.fnr.by_class), by_cell=kept(figures.fnr.by_cell))
        )
    return replace(figures, disparity=figures.disparity and with_gaps_anew(figures.disparity))


def with_gaps_anew(disparity: Disparity) -> Disparity:
    """With the gaps between the slices that now give the figure. A column with fewer than two such groups has none."""
    examples = disparity.table
    assert examples is not None
    with notices.ignored():
        partitions = partitions_of(examples)
    positive = None if disparity.positive_class is None else examples.classes.index(disparity.positive_class)
    listed = [each for name in _LISTS for each in getattr(disparity, name)]

    @cache
    def between(titles: frozenset[str]) -> Gaps:
        return gaps_of(examples, partitions.only(lambda key: Keyed(**key).title in titles), positive)

    def giving(field: str) -> Gaps:
        """--min-cell takes single figures out of a slice."""
        return between(
            frozenset(
                each.title
                for each in listed
                if field not in each.fields() or not each.n or getattr(each, field) is not None
            )
        )

    rates = {name: getattr(giving("selection_rate"), name) for name in _RATE_GAPS}
    return disparity.replace(gaps=giving("n").with_known(**rates, privacy_cost=giving("privacy_cost").privacy_cost))


def as_whole(figures: Figures, title: str) -> Figures:
    """The figures with the slice of this title in the place of all rows."""

    def promoted(each: Sliced) -> Sliced:
        own = next((one for name in _LISTS for one in getattr(each, name) if one.title == title), None)
        return each.replace(overall=own or Slice(n=0, accuracy=None, ci=None, loss=None, reason="no test rows"))

    return _with_each_breakdown(figures, promoted)


def enlarged(figures: Figures, times: float) -> Figures:
    """The same estimates, with the intervals that so many times the test rows would give them."""

    def of_all(each: Sliced) -> Sliced:
        lists = {name: [_enlarged(one, times) for one in getattr(each, name)] for name in _LISTS}
        return each.replace(overall=_enlarged(each.overall, times), **lists)

    figures = _with_each_breakdown(figures, of_all)
    if disparity := figures.disparity:
        assert disparity.table is not None
        figures = replace(
            figures, disparity=with_gaps_anew(disparity.replace(table=replace(disparity.table, times=times)))
        )
    return figures


def _enlarged(each: Slice, times: float) -> Slice:
    changes: dict[str, Any] = {"effective_n": times * (each.effective_n or each.n)}
    for name, ci in each.fields().items():
        if name.endswith("_ci") and ci is not None:
            value = getattr(each, name.removesuffix("_ci"))
            changes[name] = tuple(value + (end - value) / times**0.5 for end in ci)
    return each.replace(**changes)


def _with_each_breakdown(figures: Figures, change: Callable[[Any], Any]) -> Figures:
    attack = figures.attack and figures.attack.replace(results=[change(at) for at in figures.attack.results])
    return replace(figures, disparity=figures.disparity and change(figures.disparity), attack=attack)
