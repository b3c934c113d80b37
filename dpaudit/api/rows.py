"""Rows that a Python caller passes as tensors or arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dpaudit.data.arrays import array_part, array_source, as_array
from dpaudit.data.dataset import Part, Source
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError


@dataclass(frozen=True)
class GivenRows:
    """`first` is (x, y, groups). `other` is the split that `train=` or `test=` gave, if any."""

    first: Sequence[Any]
    other: Sequence[Any] | None
    first_are_training: bool
    needs_test_rows: bool

    NAME: ClassVar[str] = "the arrays given"

    def source(self, spec: DataSpec) -> Source:
        """The rows, as if they had been read from a file."""
        first = _part(self.first, spec)
        other = None if self.other is None else _part(self.other, spec)
        if not self.first_are_training:
            return array_source(other or first.emptied(), first, like=first)
        if other is None and not self.needs_test_rows:
            other = first.take(np.arange(1))  # A token test split, so that no row is held out.
        return array_source(first, other)


def _part(rows: Sequence[Any], spec: DataSpec) -> Part:
    if len(rows) not in (2, 3):
        raise InputError("Rows are given as (x, y) or (x, y, groups).")
    x, y, groups = (*rows, None)[:3]
    named = {str(name): as_array(values) for name, values in _by_name(groups).items()}
    return array_part(as_array(x), as_array(y), named, spec, GivenRows.NAME)


def _by_name(groups: Any) -> Mapping[Any, Any]:
    """Groups come as a mapping, a data frame, or one value for each row."""
    if groups is None:
        return {}
    if isinstance(groups, Mapping) or hasattr(groups, "columns"):
        return dict(groups.items())
    return {getattr(groups, "name", None) or "group": groups}
