"""Catching a forward pass that writes to its model. Whatever it wrote would be released without noise."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dpaudit.errors import InputError


class Snapshot:
    """A model's parameters and buffers as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        with torch.no_grad():
            self._before = {name: (tensor._version, tensor.clone()) for name, tensor in _state(model).items()}

    def written(self) -> str | None:
        """The name of a tensor that has been written to since, if any.

        The version shows a write that changed nothing this time, and the values show one made through `.data`.
        """
        now = _state(self._model)
        for name in now | self._before:
            if name not in now or name not in self._before:
                return name
            version, values = self._before[name]
            if now[name]._version != version or not _same(now[name], values):
                return name
        return None


def _state(model: nn.Module) -> dict[str, Tensor]:
    """In one walk over the layers, since this runs twice in every step."""
    return {
        f"{path}.{name}" if path else name: tensor
        for path, layer in model.named_modules()
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items())
        if tensor is not None
    }


def _same(now: Tensor, before: Tensor) -> bool:
    if torch.equal(now, before):
        return True
    # NaN differs from itself. Divergence has a message of its own.
    return now.shape == before.shape and bool(((now == before) | (now.isnan() & before.isnan())).all())


@contextmanager
def unwritten(model: nn.Module) -> Iterator[None]:
    """Raise if the block writes to the model's parameters or buffers."""
    snapshot = Snapshot(model)
    yield
    if name := snapshot.written():
        raise InputError(
            f"The model's forward pass wrote to {name!r}, which thus learns from the data without noise, so no ε "
            "would hold. Nothing was saved. Remove the write, such as an Embedding's max_norm or a running statistic."
        )
