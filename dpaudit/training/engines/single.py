"""Per-example gradients from autograd on one record at a time. It is slow, but right for any layer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dpaudit.training.devices import input_gradients
from dpaudit.training.engines.base import Masks, Scale, add_scaled, trainable_parameters
from dpaudit.training.losses import Loss, cross_entropy


class SingleEngine:
    """An `Engine` that never shows the model two records at once."""

    def __init__(self, model: nn.Module, loss: Loss = cross_entropy) -> None:
        self.model, self.loss, self.parameters = model, loss, trainable_parameters(model)

    def add(self, x: Tensor, y: Tensor, scale: Scale, views: int = 1, masks: Masks | None = None) -> Tensor:
        rows = []
        for record, label in zip(x.split(1), y.split(1), strict=True):
            loss = self.loss(self.model(record.clone()), label) / views
            rows.append(
                [each.to_dense() for each in torch.autograd.grad(loss, self.parameters, materialize_grads=True)]
            )
        samples = {
            each: torch.stack(column) for each, column in zip(self.parameters, zip(*rows, strict=True), strict=True)
        }
        return add_scaled(samples, scale, views, masks)

    def survey(self, x: Tensor) -> None:
        pass

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Such passes take a whole batch, so they run without training's random draws, in which records could meet."""
        modes = {layer: layer.training for layer in self.model.modules()}
        try:
            for layer in modes:
                layer.training = False
            with input_gradients(self.model):
                yield
        finally:
            for layer, mode in modes.items():
                layer.training = mode

    def close(self) -> None:
        pass
