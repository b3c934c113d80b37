"""Finding data that was scaled by its own statistics before training, through which each record changes all others.

No replay reaches back that far, but the result shows it: a mean of exactly 0 and a deviation of exactly 1, or columns
that each just fill their range. Constants, and another data set's statistics, leave a sampling error instead.
"""

from __future__ import annotations

import gc
import math
import sys
import traceback
from typing import Any, Iterator

import torch
from torch import Tensor

from .tensors import is_wrapped, rows_of, unseen

_LEAST_RECORDS, _MOST_KEYS = 100, 20_000
_EXACT = 1e-3  # Of the sampling error. A column is this near by chance about twice in a million times.
_ROUNDING = 2e-6
_PIXEL_VALUES = 256  # A column with no more may be on a public scale, whose top one record happens to reach.


def self_scaled_rows() -> list[list[int]]:
    """The keys of the rows of each such array that the script holds."""
    with unseen():
        found = [each for each in _tables() if _is_standardised(each) or _fills_its_range(each)]
    return [rows.keys for rows in (rows_of(each[:_MOST_KEYS]) for each in found) if rows]


def _tables() -> Iterator[Tensor]:
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    for each in _held_objects():
        if type(each) is array and each.dtype in ("float32", "float64") and _has_records(each) and all(each.strides):
            yield torch.from_numpy(each.copy())
        elif type(each) is Tensor and _is_plain(each) and _has_records(each):
            yield each


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or is_wrapped(tensor))
    return is_dense and tensor.dtype in (torch.float32, torch.float64) and not tensor.requires_grad


def _has_records(table: Any) -> bool:
    return table.ndim > 1 and all(table.shape) and len(table) >= _LEAST_RECORDS


def _held_objects() -> list[Any]:
    """The collector tracks no NumPy array, nor a dict of arrays alone, so they are found through what holds them."""
    names = [each for frame, _ in traceback.walk_stack(sys._getframe()) for each in (frame.f_locals, frame.f_globals)]
    held = gc.get_referents(*gc.get_objects()) + [value for each in names for value in each.values()]
    held += gc.get_referents(*(each for each in held if type(each) in (dict, tuple) and not gc.is_tracked(each)))
    return list({id(each): each for each in held if type(each).__name__ in ("Tensor", "ndarray")}.values())


def _is_standardised(table: Tensor) -> bool:
    """In some of its columns or channels, or as a whole."""
    every = tuple(range(table.ndim))
    for axes in {(0,), (0, *every[2:]), every}:
        deviation, mean = torch.std_mean(table, axes, unbiased=False)
        count = table.numel() // mean.numel()
        tolerance = _EXACT / math.sqrt(count) + _ROUNDING
        unbiased = deviation * math.sqrt(count / (count - 1))
        is_unit = ((deviation - 1).abs() < tolerance) | ((unbiased - 1).abs() < tolerance)
        is_sign = table.amax(axes) == 1  # A balanced column of ±1 is standard as it is.
        if (is_unit & (mean.abs() < tolerance) & ~is_sign).sum() > mean.numel() // 100:
            return True
    return False


def _fills_its_range(table: Tensor) -> bool:
    """Whether single records lie at the very ends of 0 to 1, or of -1 to 1, in columns of many values."""
    columns = table.flatten(1)
    low, high = columns.amin(0), columns.amax(0)
    is_filled = ((high - 1).abs() < _ROUNDING) & (torch.minimum(low.abs(), (low + 1).abs()) < _ROUNDING)
    if not (is_filled | (low == high)).all():
        return False
    alone = columns[:, is_filled & ((columns == high).sum(0) == 1)].T
    return any(len(each.unique()) > min(_PIXEL_VALUES, len(each) / 2) for each in alone[:20])
