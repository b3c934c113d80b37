"""Finding where noise is added to a sum, in a replay.

The noise is faint there, so an addition with one faint operand shows both the sum and the size of its noise. The sum
can then be pinned to that of another replay. Whatever still differs between the two has gone round the noise.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import patching
from .patching import patch
from .steps import Addition
from .tensors import FAINT, FAINTEST_SUM, flat, is_faint, unseen
from .watch import Watcher

_METHODS = "__add__ __radd__ __iadd__ add add_ __sub__ __isub__ sub sub_"


def watch_additions(watcher: Watcher) -> None:
    """From now on they are noted in the watcher's step."""

    def add(original: Any, *arguments: Any, **keywords: Any) -> Any:
        if not watcher.normals or len(arguments) != 2 or not watcher.is_outside:
            return original(*arguments, **keywords)
        plan, index, place = watcher.plan, watcher.index, patching.place()
        assert plan is not None
        found = watcher.step.additions
        pins = plan.pins[index].get(place, []) if index < len(plan.pins) else []
        pin = pins[len(found.get(place, []))] if len(found.get(place, [])) < len(pins) else None
        loudness = max(plan.loud.values(), default=FAINT)
        with unseen():
            side = pin.side if pin and _may_be_noise(arguments[pin.side], bool(plan.loud)) else _faint_side(arguments)
            noise = None if side is None else arguments[side].detach().double() * keywords.get("alpha", 1) ** side
        result = original(*arguments, **keywords)
        if side is None or noise is None or not isinstance(result, Tensor) or result.grad_fn or result.is_sparse:
            return result
        with unseen():
            values = result.data
            values.masked_fill_(values.abs() < FAINTEST_SUM, 0)  # Or it would pass for noise further on.
            found.setdefault(place, []).append(
                Addition(flat(values), flat((noise / loudness).float().expand_as(values)), side)
            )
            if pin and pin.total.numel() == values.numel():
                values.copy_(pin.total.view(values.shape))
        return result

    for name in _METHODS.split():
        patch(Tensor, name, add)
    for name in ("add", "sub"):
        patch(torch, name, add)


def _may_be_noise(operand: Any, is_loud: bool) -> bool:
    """Where another replay had its noise. A sum of several faint draws may cancel."""
    return isinstance(operand, Tensor) and (is_loud or not operand.any())


def _faint_side(operands: tuple[Any, ...]) -> int | None:
    """A plain zero begins a sum of several noises, as in `sum(...)`."""
    sides = [side for side, each in enumerate(operands) if is_faint(each)]
    if len(sides) != 1:
        return None
    other = operands[1 - sides[0]]
    return None if type(other) is int and other == 0 else sides[0]
