"""Reading the script's tensors without disturbing it, and arithmetic on dicts of them."""

from __future__ import annotations

import math
from typing import Any, Dict, Mapping, NamedTuple

import torch
from torch import Tensor

Arrays = Dict[str, Tensor]  # Flat tensors by name. One that is left out is zero.

# Noise of this size changes no sum, yet can be told from any gradient wherever it is added.
FAINT = 2.0**-90
FAINTEST_SUM = 1e6 * FAINT

_functorch: Any = getattr(torch._C, "_functorch", None)
_HAS_TRANSFORMS = hasattr(_functorch, "is_functorch_wrapped_tensor")
_HASHED_COLUMNS = 2**16
_HASH = torch.randint(1, 2**30, (_HASHED_COLUMNS,), generator=torch.Generator().manual_seed(0)) * 2 + 1


class unseen:
    """What is computed in here escapes autograd, `torch.func`, any tracer of the script's, and our own patches."""

    depth = 0

    def __enter__(self) -> None:
        unseen.depth += 1
        self.guards = torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction(), torch.no_grad()
        for guard in self.guards:
            getattr(guard, "__enter__", int)()  # In torch 1, the first holds for as long as it lives.

    def __exit__(self, *error: Any) -> None:
        unseen.depth -= 1
        for guard in reversed(self.guards):
            if hasattr(guard, "__exit__"):
                guard.__exit__(*error)
        del self.guards


def is_in_transform() -> bool:
    """Whether this is within `vmap` or `grad`."""
    return bool(torch._C._are_functorch_transforms_active())


def is_wrapped(tensor: Tensor) -> bool:
    """Whether `vmap` or `grad` made it."""
    return _HAS_TRANSFORMS and _functorch.is_functorch_wrapped_tensor(tensor)


def unwrapped(tensor: Tensor) -> tuple[Tensor, int | None]:
    """The plain tensor, with any axis that vmap hides put first, and the level of that vmap."""
    level = axis = None
    while is_wrapped(tensor):
        if _functorch.is_batchedtensor(tensor):
            level, axis = _functorch.maybe_get_level(tensor), _functorch.maybe_get_bdim(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    with unseen():
        return (tensor if axis is None else tensor.movedim(axis, 0)).detach(), level


def leaves(value: Any) -> list[Tensor]:
    """The tensors within dicts, lists and tuples."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, (list, tuple)) else []


class Rows(NamedTuple):
    """The input of one call of a model. `keys` tell its rows apart by their contents, less any zeros at the end."""

    keys: list[int]
    width: int
    level: int | None  # Of the vmap that hides the rows.


def rows_of(arguments: Any) -> Rows | None:
    """Those of the call's largest tensors, since labels and masks alone tell no records apart."""
    tensors = [unwrapped(each) for each in leaves(arguments)]
    tensors = [
        (each, level) for each, level in tensors if each.ndim and each.device.type == "cpu" and not each.is_sparse
    ]
    if not tensors:
        return None
    largest, level = max(tensors, key=lambda pair: pair[0].numel())
    is_one_record = level is None and largest.ndim == 1 and largest.is_floating_point()
    count = 1 if is_one_record else len(largest)
    width = largest.numel() // max(1, count)
    with unseen():
        alike = [each.reshape(count, width) for each, _ in tensors if each.shape == largest.shape]
        bits = sum(each[:, :_HASHED_COLUMNS].float().contiguous().view(torch.int32).long() for each in alike)
        return Rows((bits * _HASH[:width]).sum(1).tolist(), width, level)


def by_row(factors: list[float], rows: Rows, output: Tensor) -> Tensor | None:
    """The factors in a shape that multiplies each row of this output, if it has such rows."""
    with unseen():
        scale = torch.tensor(factors, dtype=output.dtype)
    if rows.level is not None:
        return _functorch._add_batch_dim(scale, 0, rows.level)
    if len(factors) == 1:
        return scale[0]
    return scale.view(-1, *[1] * (output.ndim - 1)) if output.ndim and len(output) == len(factors) else None


def is_faint(value: Any) -> bool:
    """Whether it is a tensor of faint noise alone."""
    if type(value) is not Tensor or not value.is_floating_point() or not value.numel() or value.is_sparse:
        return False
    return not value.is_meta and not is_wrapped(value) and 0 < float(value.abs().max()) < FAINTEST_SUM


def restore_latents(arguments: Any) -> None:
    """Normal draws that go into a model are no noise. Left faint, they would make gradients that pass for it."""
    with unseen():
        for each in filter(is_faint, leaves(arguments)):
            each.data.copy_((each[0] if each.ndim > 1 else each).sign())


def flat(tensor: Tensor) -> Tensor:
    """A copy of its values, in float32 or better."""
    dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return tensor.detach().to_dense().to(dtype, copy=True).reshape(-1)


def length(arrays: Arrays) -> float:
    """Of all the tensors together."""
    return math.sqrt(sum(float(each.double().square().sum()) for each in arrays.values()))


def minus(first: Arrays, second: Arrays) -> Arrays:
    """Tensor by tensor."""
    difference = {name: each.double() for name, each in first.items()}
    for name, each in second.items():
        difference[name] = difference[name] - each if name in difference else -each.double()
    return difference


def times(arrays: Arrays, factor: float) -> Arrays:
    """Tensor by tensor."""
    return {name: each.double() * factor for name, each in arrays.items()}


def cosine(first: Arrays, second: Arrays) -> float:
    """Zero if either is."""
    product = sum(float(first[name].double() @ second[name].double()) for name in first.keys() & second.keys())
    return product / (length(first) * length(second) or 1)
