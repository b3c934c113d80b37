"""Finding out whether a network takes token ids or category codes. They must be neither scaled nor attacked.

The network is shown made-up records alone.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.data.dataset import Layout, NetworkInput
from dpaudit.data.kinds import kind_of
from dpaudit.errors import InputError, ModelError, listing
from dpaudit.models.calling import Caller, parameters_of, tensors_in

_MOST_PROBED = 4096  # Columns.


@torch.no_grad()
def layout_with_ids(net: nn.Module, layout: Layout, x: np.ndarray | None = None) -> Layout | None:
    """The layout with the network's inputs and the columns that hold codes. None if it takes one float tensor.

    Records `x` rule out the columns that hold fractions. Training gives none, or one row could decide its release.
    """
    if layout.inputs:
        return _with_accepted_types(net, layout)
    needed = [name for name, is_needed in parameters_of(net).items() if is_needed]
    if len(needed) > 1:
        return _as_numbers_and_codes(net, layout, needed)
    if kind_of(layout).is_picture:
        return None
    is_whole = np.ones(math.prod(layout.shape), bool) if x is None else (x.reshape(len(x), -1) % 1 == 0).all(0)
    if not is_whole.any():
        return None
    columns = list(range(len(is_whole)))
    as_integers = [NetworkInput(name="x", shape=layout.shape, type="integer", columns=columns)]
    takes_floats = _accepts(net, layout, None)
    codes = _codes(net, layout, np.flatnonzero(is_whole).tolist()) if takes_floats else []
    if is_whole.all() and (not takes_floats or codes == columns) and _accepts(net, layout, as_integers):
        return layout.replace(inputs=as_integers, held=columns)
    return layout.replace(held=sorted({*codes, *(layout.held or ())})) if codes else None


def _accepts(net: nn.Module, layout: Layout, inputs: list[NetworkInput] | None) -> bool:
    caller = Caller(net, inputs, None)
    try:
        caller.call(_ones(net, layout, caller.fixed_batch or 2))
    except ModelError:
        return False
    return True


def _ones(net: nn.Module, layout: Layout, count: int) -> Tensor:
    return torch.ones(count, *layout.shape, dtype=next((each.dtype for each in net.parameters()), torch.float32))


def _with_accepted_types(net: nn.Module, layout: Layout) -> Layout:
    """Inputs go in as they are stored. Failing that, one of the integer ones may be features for a float layer."""
    stored = layout.inputs or []
    tried = [stored]
    for index, each in enumerate(stored):
        if each.type != "float":
            tried.append([*stored[:index], each.replace(type="float"), *stored[index + 1 :]])
    inputs = next((each for each in tried if _accepts(net, layout, each)), stored)
    codes = {column for each in inputs if each.type != "float" for column in each.columns}
    return layout.replace(inputs=inputs, held=sorted(codes | set(layout.held or ())))


def _as_numbers_and_codes(net: nn.Module, layout: Layout, needed: list[str]) -> Layout:
    """A table's --categorical columns are the second of two inputs, or else the first."""
    codes = layout.held or []
    numbers = [column for column in range(math.prod(layout.shape)) if column not in codes]
    if len(needed) != 2 or not codes or not numbers:
        raise InputError(
            f"The model takes {listing(needed)}, but the data has one input. Save an array for each in an .npz file, "
            "and name them with --input; in Python, pass x as a tuple or a dict."
        )
    inputs = [
        NetworkInput(name="numbers", shape=(len(numbers),), type="float", columns=numbers),
        NetworkInput(name="codes", shape=(len(codes),), type="integer", columns=codes),
    ]
    is_reversed = not _accepts(net, layout, inputs) and _accepts(net, layout, inputs[::-1])
    return layout.replace(inputs=inputs[::-1] if is_reversed else inputs)


def _codes(net: nn.Module, layout: Layout, whole: list[int]) -> list[int]:
    """The columns that it cuts to whole numbers: 0.2 is 0.3 to it, and 1.2 is 1.3, but the two pairs differ."""
    if len(whole) > _MOST_PROBED:
        return []
    try:
        zero, near_zero, one, near_one = (_outputs(net, layout, whole, value) for value in (0.2, 0.3, 1.2, 1.3))
    except ModelError:
        return []
    is_cut = ((zero == near_zero) & (one == near_one)).all(1)
    if not (is_cut & (zero != one).any(1)).any():
        return []
    return [column for column, cut in zip(whole, is_cut.tolist(), strict=True) if cut]


def _outputs(net: nn.Module, layout: Layout, columns: list[int], value: float) -> Tensor:
    """A row for each column: all that the network returns for a record of ones with `value` in that column."""
    caller = Caller(net, None, None)
    size = caller.fixed_batch or 64
    rows = []
    for start in range(0, len(columns), size):
        part = columns[start : start + size]
        x = _ones(net, layout, size)
        x.view(size, -1)[range(len(part)), part] = value
        tensors = [each for _, each in tensors_in(caller.call(x)) if each.numel() % size == 0]
        # The tensor that is narrowest is the likeliest to be scores, and not the inputs handed back.
        rows.append(min(tensors, key=Tensor.numel, default=x).reshape(size, -1)[: len(part)])
    return torch.cat(rows)
