"""Which slices and figures of a result stand for too few rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dpaudit.audits.cause.result import Cause
from dpaudit.audits.disparity.result import Disparity
from dpaudit.data.column import Column
from dpaudit.evaluation.slices import Keyed, Slice
from dpaudit.gate.sums import ALL_ROWS, Columns, Key, Sums, columns_of, key_of, without_class
from dpaudit.gate.suppression import Counts, slices_to_hide
from dpaudit.record import Record


@dataclass(frozen=True)
class Withheld:
    """What one section may not show."""

    slices: set[Key]
    baseline: set[Key]  # Slices whose figures of the baseline must go.
    false_positives: set[Key]  # Groups whose rates of the positive class must go.

    @cached_property
    def rates(self) -> set[Key]:
        """The groups whose rates would show how a hidden class of theirs fares."""
        return _groups_with_cells_in(self.slices) | self.false_positives

    @cached_property
    def baseline_rates(self) -> set[Key]:
        """The same for the baseline's rates."""
        return _groups_with_cells_in(self.baseline)


def _groups_with_cells_in(keys: set[Key]) -> set[Key]:
    return {without_class(key) for key in keys if without_class(key) != key}


def _lists(record: Record) -> dict[str, list[Keyed]]:
    return {
        name: value for name, value in record.fields().items() if name.startswith("by_") and isinstance(value, list)
    }


def slices_of(section: Record) -> list[Keyed]:
    """Every slice that a record lists."""
    return [each for rows in _lists(section).values() for each in rows]


def sections(value: Any) -> Iterator[Record]:
    """Each record, at any depth, that holds lists of slices."""
    if isinstance(value, Record):
        if _lists(value):
            yield value
        value = [each for name, each in value.fields().items() if name not in _lists(value)]
    if isinstance(value, list):
        for each in value:
            yield from sections(each)


def _size(each: Any) -> int:
    """Membership inference counts members."""
    return each.n if hasattr(each, "n") else each.members


def _measured(section: Record) -> list[Slice]:
    return [each for each in slices_of(section) if isinstance(each, Slice) and each.n]


def _counts(section: Record, share: str) -> list[Counts]:
    """The rows behind a share, if the section gives it."""
    found = {
        key_of(each): each.n * getattr(each, share) for each in _measured(section) if getattr(each, share) is not None
    }
    return [found] if found else []


def _hits(section: Record) -> list[Counts]:
    """The rows that the model gets right: in each run, and under attack also without it."""
    slices = _measured(section)
    runs = range(len(slices[0].accuracy_by_run or ())) if slices else ()
    by_run: list[Counts] = [
        {key_of(each): each.n * (each.accuracy_by_run or [])[run] for each in slices} for run in runs
    ]
    return (by_run or _counts(section, "accuracy")) + _counts(section, "clean_accuracy")


def _worst_served(section: Record, least: int) -> set[Key]:
    """In each table. An audit is for finding these, so they should stay."""
    worst: dict[Columns, Key] = {}
    for each in sorted(_measured(section), key=lambda each: each.accuracy or 0):
        if each.n >= least:
            worst.setdefault(columns_of(key_of(each)), key_of(each))
    return set(worst.values())


class SmallCells:
    """`everywhere` are the slices that no section shows. A group `with_small_cells` must hide their sizes too."""

    def __init__(
        self, found: list[Record], disparity: Disparity | None, groups: Mapping[str, Column] | None, least: int
    ) -> None:
        self._disparity, self._groups, self._least = disparity, groups, least
        self._sums: dict[frozenset[tuple[Key, bool]], Sums] = {}
        self._spared = _worst_served(disparity, least) if disparity else set()
        small = self._in_all(found, set())
        self.with_small_cells = _groups_with_cells_in(small)
        self.everywhere = self._in_all(found, small, disparity)

    def withheld(self, section: Record) -> Withheld:
        """A section may count rows in ways of its own, as under attack."""
        already = self.everywhere
        if isinstance(section, Cause) and self._disparity:  # Its costs would give the baseline's accuracy back.
            already = self.withheld(self._disparity).baseline
        slices = self._hidden(section, already, _hits(section))
        baseline = self._hidden(section, slices, _counts(section, "baseline_accuracy"))
        return Withheld(slices, baseline, self._few_false_positives(section))

    def _in_all(self, found: list[Record], hidden: set[Key], counted: Record | None = None) -> set[Key]:
        """One set for all the sections, since they show the same slices."""
        while True:
            more = hidden.union(*(self._hidden(each, hidden, _hits(each) if each is counted else []) for each in found))
            if more == hidden:
                return hidden
            hidden = more

    def _hidden(self, section: Record, already: set[Key], hits: list[Counts]) -> set[Key]:
        sizes = {key_of(each): _size(each) for each in slices_of(section)}
        shape = frozenset((key, n > 0) for key, n in sizes.items())
        if shape not in self._sums:
            self._sums[shape] = Sums(sizes, self._groups)
        return slices_to_hide(sizes, self._least, already, self._sums[shape], hits, self._spared)

    def _few_false_positives(self, section: Record) -> set[Key]:
        """Of two classes, the cells count these rows already. Of more, no slice does."""
        if not isinstance(section, Disparity) or len(section.by_class) <= 2 or section.positive_class is None:
            return set()
        groups = [each for each in (section.overall, *section.single_groups) if each.n]
        sizes = {key_of(each): round(each.n * (1 - (each.base_rate or 0))) for each in groups}
        hits: list[Counts] = [
            {key_of(each): sizes[key_of(each)] * (getattr(each, name) or 0) for each in groups}
            for name in ("false_positive_rate", "baseline_false_positive_rate")
        ]
        if any(0.5 < n < self._least for each in hits for n in (each[ALL_ROWS], sizes[ALL_ROWS] - each[ALL_ROWS])):
            return set(sizes)
        hidden = set(map(without_class, self.everywhere)) - {ALL_ROWS}
        return slices_to_hide(sizes, self._least, hidden, Sums(sizes, self._groups), hits)
