"""The ways to divide rows: by class, by group, by intersection, and by class × group."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.data.column import Column
from dpaudit.data.groups import MAX_GROUPS

MAX_CELLS = 20_000


@dataclass(frozen=True)
class Partition:
    """Row i is in the slice `keys[codes[i]]`. A key holds `class_name`, `group` or both."""

    codes: np.ndarray
    keys: list[dict[str, Any]]

    def count(self, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.codes, weights, minlength=len(self.keys))

    def members(self) -> list[np.ndarray]:
        return Column(self.codes, ("",) * len(self.keys)).members()

    def names(self) -> list[str]:
        return [slice_name(key.get("class_name"), key.get("group")) for key in self.keys]


def slice_name(class_name: str | None, group: dict[str, str] | None) -> str:
    return " × ".join([*([] if class_name is None else [class_name]), *(group or {}).values()])


@dataclass(frozen=True)
class Partitions:
    classes: Partition
    groups: dict[str, Partition]
    intersection: Partition | None
    cells: dict[str, Partition]
    warnings: list[str]

    @classmethod
    def of(cls, label: np.ndarray, classes: list[str], columns: dict[str, Column]) -> "Partitions":
        warnings: list[str] = []
        groups = {
            title: Partition(column.codes, [{"group": {title: name}} for name in column.names])
            for title, column in columns.items()
        }
        cells = {}
        for title, group in groups.items():
            if len(classes) * len(group.keys) > MAX_CELLS:
                warnings.append(f"Class × {title!r} has over {MAX_CELLS:,} cells, the limit, and was left out.")
            else:
                keys = [{"class_name": name, **key} for name in classes for key in group.keys]
                cells[title] = Partition(label * len(group.keys) + group.codes, keys)
        by_class = Partition(label, [{"class_name": name} for name in classes])
        return cls(by_class, groups, _intersect(columns, warnings), cells, warnings)

    def all_groups(self) -> list[Partition]:
        return [*self.groups.values(), *([self.intersection] if self.intersection else [])]


def _intersect(columns: dict[str, Column], warnings: list[str]) -> Partition | None:
    if len(columns) < 2:
        return None
    sizes = [len(column.names) for column in columns.values()]
    if math.prod(sizes) > MAX_GROUPS:
        warnings.append(
            f"The group columns have {math.prod(sizes):,} combinations, over the limit of {MAX_GROUPS:,}, "
            "so intersections were left out. Name fewer columns, or bin them."
        )
        return None
    codes = np.ravel_multi_index([column.codes for column in columns.values()], sizes)
    keys = [
        {"group": {title: column.names[i] for (title, column), i in zip(columns.items(), index, strict=True)}}
        for index in np.ndindex(*sizes)
    ]
    return Partition(np.asarray(codes), keys)
