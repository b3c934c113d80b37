"""Rows that a Python caller passes as tensors or arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from dpaudit.api.transformer import category_columns, transformed
from dpaudit.data.arrays import array_part, array_source, as_array, named_arrays
from dpaudit.data.dataset import Part, Source
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError
from dpaudit.notices import caveat


@dataclass(frozen=True)
class GivenRows:
    """`first` is (x, y, groups). `other` is the split that `train=` or `test=` gave, if any."""

    first: Sequence[Any]
    other: Sequence[Any] | None
    first_are_training: bool
    needs_test_rows: bool
    transformer: Any = None

    NAME: ClassVar[str] = "the arrays given"

    def source(self, spec: DataSpec) -> Source:
        """The rows, as if they had been read from a file."""
        source = self._source(spec)
        if self.transformer is None:
            return source
        held = tuple(category_columns(self.transformer, self.first[0]))
        return replace(source, held=held, caveats=(caveat("transformer-fitted"),))

    def _source(self, spec: DataSpec) -> Source:
        first = _part(self.first, spec, self.transformer)
        other = None if self.other is None else _part(self.other, spec, self.transformer)
        if not self.first_are_training:
            return array_source(other or first.emptied(), first, like=first)
        if other is None and not self.needs_test_rows:
            other = first.take(np.arange(1))  # A token test split, so that no row is held out.
        return array_source(first, other)


def _part(rows: Sequence[Any], spec: DataSpec, transformer: Any) -> Part:
    if len(rows) not in (2, 3):
        raise InputError("Rows are given as (x, y) or (x, y, groups).")
    x, y, groups = (*rows, None)[:3]
    named = {str(name): as_array(values) for name, values in _by_name(groups).items()}
    if transformer is not None:  # As a named input, it reaches the network as it is.
        x = {"features": transformed(transformer, x)}
    return array_part(named_arrays(x) or as_array(x), as_array(y), named, spec, GivenRows.NAME)


def _by_name(groups: Any) -> Mapping[Any, Any]:
    """Groups come as a mapping, a data frame, or one value for each row."""
    if groups is None:
        return {}
    if isinstance(groups, Mapping) or hasattr(groups, "columns"):
        return dict(groups.items())
    return {getattr(groups, "name", None) or "group": groups}
