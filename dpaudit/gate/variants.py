"""The figures that a rule sees: without small slices, for one column or slice, or as if there were more rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from dpaudit import notices
from dpaudit.audits.disparity import Disparity, Gaps, gaps_of
from dpaudit.audits.figures import Figures
from dpaudit.evaluation.partitions import partitions_of
from dpaudit.evaluation.slices import Breakdown, Keyed, Slice

Gapped = TypeVar("Gapped", bound=Disparity)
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


def with_gaps_anew(disparity: Gapped) -> Gapped:
    """With the gaps between the slices that now give the figure. A column with fewer than two such groups has none."""
    examples = disparity.table
    listed = [each for name in _LISTS for each in getattr(disparity, name)]
    if examples is None:
        titles = {each.title for each in listed}
        return disparity.replace(gaps=disparity.gaps_among(lambda key: Keyed(**key).title in titles))
    with notices.ignored():
        partitions = partitions_of(examples)
    positive = None if disparity.positive_class is None else examples.classes.index(disparity.positive_class)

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
        return each.replace(overall=own or each.overall.emptied())

    return _with_each_breakdown(figures, promoted)


def enlarged(figures: Figures, times: float) -> Figures:
    """The same estimates, with the intervals that so many times the test rows would give them."""

    def with_gaps(disparity: Gapped) -> Gapped:
        assert disparity.table is not None
        labels = disparity.by_label and list(map(with_gaps, disparity.by_label))
        return with_gaps_anew(
            disparity.replace(table=replace(disparity.table, times=times)).with_known(by_label=labels)
        )

    figures = with_each_slice(figures, lambda each: _enlarged(each, times))
    return replace(figures, disparity=figures.disparity and with_gaps(figures.disparity))


def with_each_slice(figures: Figures, change: Callable[[Slice], Slice]) -> Figures:
    """With this change made to all rows and to every slice, also under attack and of each label. Gaps stay."""

    def of_all(each: Sliced) -> Sliced:
        lists = {name: list(map(change, getattr(each, name))) for name in _LISTS}
        labels = [of_all(label) for label in getattr(each, "by_label", None) or ()]
        return each.replace(overall=change(each.overall), **lists).with_known(by_label=labels or None)

    return _with_each_breakdown(figures, of_all)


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
