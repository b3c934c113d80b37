"""Reading a model's tensors, also inside `torch.func.vmap` and `grad`, where they are wrapped."""

import hashlib
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.utils import _pytree

outside_transforms = torch._C._DisableFuncTorch


def unwrapped(tensor: Tensor) -> tuple[Tensor, int | None]:
    """The plain tensor, with any axis that vmap hides put first, and the level of that vmap."""
    level = axis = None
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            level, axis = _functorch.maybe_get_level(tensor), _functorch.maybe_get_bdim(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    with outside_transforms():
        return (tensor if axis is None else tensor.movedim(axis, 0)).detach(), level


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """The weights that a call would use now. A functional call puts its own in the module's place."""
    return {name: unwrapped(each)[0] for name, each in module.named_parameters() if not nn.parameter.is_lazy(each)}


class Rows(NamedTuple):
    """The records of one call. `keys` tell them apart by their contents, so a second pass finds them again."""

    values: Tensor
    keys: list[bytes]
    level: int | None


def rows_of(arguments: Any) -> Rows | None:
    """The rows of a call's tensors, side by side."""
    tensors = [unwrapped(each) for each in _pytree.tree_leaves(arguments) if isinstance(each, Tensor)]
    tensors = [(each, level) for each, level in tensors if each.ndim]
    if not tensors:
        return None
    first, level = tensors[0]
    with outside_transforms():
        if level is None and first.ndim == 1 and first.is_floating_point():  # One record, without a batch axis.
            values = first[None].float()
        else:
            same = [each for each, _ in tensors if len(each) == len(first)]
            values = torch.cat([each.reshape(len(first), each.shape[1:].numel()).float() for each in same], 1)
        digests = [hashlib.blake2b(row.tobytes(), digest_size=12).digest() for row in values.numpy()]
    seen: Counter[bytes] = Counter()
    keys = []
    for digest in digests:  # Equal rows in one call are still different records.
        seen[digest] += 1
        keys.append(digest + str(seen[digest]).encode())
    return Rows(values, keys, level)


def with_scaled_gradient(output: Tensor, rows: Rows, factors: list[float]) -> Tensor:
    """The same values, whose gradient for each record is multiplied by its factor."""
    with outside_transforms():
        scale = torch.tensor(factors, dtype=output.dtype)
    if rows.level is not None:
        scale = _functorch._add_batch_dim(scale, 0, rows.level)
    elif len(factors) == 1:
        scale = scale[0]
    elif output.ndim and len(output) == len(factors):
        scale = scale.view(-1, *[1] * (output.ndim - 1))
    else:
        return output
    return output.detach() + scale * (output - output.detach())
