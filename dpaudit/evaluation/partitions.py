"""The ways to divide rows: by class, by group, by intersection, and by class × group."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpaudit import notices
from dpaudit.data.names import Column
from dpaudit.data.table_source import MAX_GROUPS
from dpaudit.evaluation.examples import Examples

MAX_CELLS = 20_000
OTHER_GROUPS = "(other groups)"  # In a noisy report, those that are too small to be named.


@dataclass(frozen=True)
class Partition:
    """Row i is in the slice `keys[codes[i]]`. A key holds `class_name`, `group` or both."""

    codes: np.ndarray
    keys: list[dict[str, Any]]
    left_out: tuple[int, ...] = ()  # Slices that no gap is about.

    @classmethod
    def whole(cls, rows: int) -> "Partition":
        """One slice that holds every row."""
        return cls(np.zeros(rows, int), [{}])

    def __len__(self) -> int:
        return len(self.keys)

    def count(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The rows in each slice, or the sum of their weights."""
        return np.bincount(self.codes, weights, minlength=len(self.keys))

    def members(self) -> list[np.ndarray]:
        """The row indices of each slice."""
        return Column(self.codes, ("",) * len(self.keys)).members()

    def names(self) -> list[str]:
        """Each slice's name, as a table shows it."""
        return [slice_name(key.get("class_name"), key.get("group")) for key in self.keys]


def slice_name(class_name: str | None, group: dict[str, str] | None) -> str:
    """Such as `>50K × Female`."""
    parts = [] if class_name is None else [class_name]
    return " × ".join([*parts, *(group or {}).values()])


@dataclass(frozen=True)
class Partitions:
    """Every partition of one set of rows. The dictionaries are keyed by group column."""

    classes: Partition  # It has no slices if the task has no classes.
    groups: dict[str, Partition]
    intersection: Partition | None
    cells: dict[str, Partition]

    @classmethod
    def of(cls, label: np.ndarray, classes: list[str], columns: dict[str, Column], cross: bool = True) -> "Partitions":
        """Without `classes`, there are only groups. Without `cross`, those of different columns are not intersected."""
        groups, cells = {}, {}
        for title, column in columns.items():
            group = groups[title] = Partition(column.codes, [{"group": {title: name}} for name in column.names])
            if not classes:
                continue
            if len(classes) * len(group.keys) > MAX_CELLS:
                notices.warn("too-many-cells", column=title, limit=MAX_CELLS)
                continue
            keys = [{"class_name": name, **key} for name in classes for key in group.keys]
            cells[title] = Partition(label * len(group.keys) + group.codes, keys)
        by_class = Partition(label, [{"class_name": name} for name in classes])
        return cls(by_class, groups, _intersect(columns) if cross else None, cells)

    def only(self, is_kept: Callable[[dict[str, Any]], bool]) -> "Partitions":
        """For gaps between the slices whose keys are kept. A column that is left with one group is left out too."""

        def narrowed(each: Partition) -> Partition:
            return replace(each, left_out=tuple(index for index, key in enumerate(each.keys) if not is_kept(key)))

        groups = {title: narrowed(each) for title, each in self.groups.items()}
        groups = {
            title: each
            for title, each in groups.items()
            if not each.left_out or len(each.keys) - len(each.left_out) > 1
        }
        return Partitions(narrowed(self.classes), groups, self.intersection and narrowed(self.intersection), self.cells)

    def measured(self) -> list[Partition]:
        """The classes, each column's groups, and the cells."""
        return [*filter(None, [self.classes]), *self.groups.values(), *self.cells.values()]

    def all_groups(self) -> list[Partition]:
        """Each column's groups, and then their intersections."""
        groups = list(self.groups.values())
        return [*groups, self.intersection] if self.intersection else groups


def partitions_of(examples: Examples, cross: bool = True) -> Partitions:
    """Every partition of a table of records."""
    return Partitions.of(examples.label, examples.classes if examples.task.has_classes else [], examples.groups, cross)


def _intersect(columns: dict[str, Column]) -> Partition | None:
    if len(columns) < 2:
        return None
    sizes = [len(column.names) for column in columns.values()]
    if math.prod(sizes) > MAX_GROUPS:
        notices.warn("too-many-intersections", combinations=math.prod(sizes), limit=MAX_GROUPS)
        return None
    codes = np.ravel_multi_index([column.codes for column in columns.values()], sizes)
    keys = [
        {"group": {title: column.names[i] for (title, column), i in zip(columns.items(), index, strict=True)}}
        for index in np.ndindex(*sizes)
    ]
    return Partition(np.asarray(codes), keys)
