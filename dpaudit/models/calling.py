"""Calling someone else's network: its inputs unpacked from one tensor, and its scores picked from what it returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dpaudit.data.dataset import NetworkInput
from dpaudit.errors import ModelError, brief
from dpaudit.models.signatures import keywords_for, named_parameters_of

_MOST_DEPTH = 3


class Caller(nn.Module):
    """Takes one tensor with a row for each record, and returns one with a row of scores for each."""

    def __init__(self, net: nn.Module, inputs: list[NetworkInput] | None, logits: str | None) -> None:
        super().__init__()
        self.net, self.inputs, self.logits = net, inputs, logits
        self.fixed_batch = _exported_batch_size(net)
        self.keywords = keywords_for(net, [each.name for each in inputs]) if inputs else [None]
        self.columns = [_as_index(each.columns) for each in inputs or ()]

    def arguments(self, x: Tensor) -> list[Tensor]:
        """What the network takes for these records."""
        if not self.inputs:
            return [x]
        floats = next((each.dtype for each in self.net.parameters() if each.is_floating_point()), torch.float32)
        types = {"float": floats, "integer": torch.int64, "boolean": torch.bool}
        return [
            x.flatten(1)[:, columns].reshape(len(x), *each.shape).to(types[each.type]).contiguous()
            for each, columns in zip(self.inputs, self.columns, strict=True)
        ]

    def call(self, x: Tensor) -> Any:
        """Whatever the network returns."""
        arguments = self.arguments(x)
        pairs = list(zip(self.keywords, arguments, strict=True))
        try:
            return self.net(*(each for key, each in pairs if not key), **{key: each for key, each in pairs if key})
        except Exception as error:  # The user's code can raise anything.
            given = " and ".join(f"{str(each.dtype)[6:]} of shape {tuple(each.shape)}" for each in arguments)
            raise ModelError(f"Given {given}, the model fails with {type(error).__name__}: {brief(error)}.") from error

    def forward(self, x: Tensor) -> Tensor:
        if self.fixed_batch in (None, len(x)):
            return self._scores(x)
        padded = torch.cat([x, x[-1:].expand(-len(x) % self.fixed_batch, *x.shape[1:])])
        return torch.cat([self._scores(part) for part in padded.split(self.fixed_batch)])[: len(x)]

    def _scores(self, x: Tensor) -> Tensor:
        scores = self.call(x)
        if not isinstance(scores, Tensor):
            found = dict(tensors_in(scores))
            # Files from before `logits` was recorded took the first item, or the one of that name.
            scores = found[self.logits or ("logits" if "logits" in found else next(iter(found)))]
        if scores.dtype in (torch.float16, torch.bfloat16):
            scores = scores.float()
        return scores if scores.ndim == 2 else scores.reshape(len(x), -1)  # A .squeeze() drops a batch of one.


def _as_index(columns: list[int]) -> slice | list[int]:
    is_run = columns == list(range(columns[0], columns[-1] + 1))
    return slice(columns[0], columns[-1] + 1) if is_run else columns


def parameters_of(net: nn.Module) -> dict[str, bool]:
    """The names that `forward` takes, each with whether it must be given."""
    return {each.name: each.default is each.empty for each in named_parameters_of(net)}


def _exported_batch_size(net: nn.Module) -> int | None:
    """torch.export fixes the batch size unless it is told not to."""
    if not isinstance(net, torch.fx.GraphModule):
        return None
    example = next((node.meta.get("val") for node in net.graph.nodes if node.op == "placeholder"), None)
    return example.shape[0] if isinstance(example, Tensor) and isinstance(example.shape[0], int) else None


def tensors_in(output: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a tuple, mapping or object, under a name such as `1`, `logits` or `aux.0`."""
    if isinstance(output, Tensor):
        yield path, output
    elif path.count(".") < _MOST_DEPTH:
        for key, item in _items(output):
            yield from tensors_in(item, f"{path}.{key}" if path else str(key))


def _items(output: Any) -> list[tuple[Any, Any]]:
    if isinstance(output, Mapping):
        return list(output.items())
    if isinstance(output, tuple | list):
        return list(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    if dataclasses.is_dataclass(output):
        return [(each.name, getattr(output, each.name)) for each in dataclasses.fields(output)]
    if isinstance(output, torch.distributions.Categorical | torch.distributions.Bernoulli):
        return [("logits", output.logits)]
    return list(getattr(output, "__dict__", {}).items())
