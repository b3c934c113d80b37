"""What all engines share."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

# From each record's gradient norm to the factor that its gradient is multiplied by.
Scale = Callable[[Tensor], Tensor]

# The label of a row that only pads a chunk. Its loss and gradient are exactly zero.
IGNORED = -100


class Unsupported(Exception):
    """This engine cannot clip this model correctly. The message says why."""


class Engine(Protocol):
    def add(self, x: Tensor, y: Tensor, scale: Scale) -> Tensor:
        """Add the records' scaled gradients to each parameter's `.grad`, and return their norms."""
        ...

    def close(self) -> None:
        """Leave the model as it was found."""
        ...


def trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def attach_gradient(model: nn.Module) -> Tensor:
    """One flat tensor that every `.grad` is a view of, so that zeroing or noising all is one operation."""
    parameters = trainable_parameters(model)
    flat = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.as_strided(parameter.shape, torch.empty_like(parameter).stride())
    return flat


def summed_loss(logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy, summed and unweighted: any mean over the batch would couple its records."""
    return functional.cross_entropy(logits, y, reduction="sum", ignore_index=IGNORED)


class PlainEngine:
    """Ordinary gradients, for training without privacy."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def add(self, x: Tensor, y: Tensor, scale: Scale) -> Tensor:
        loss = summed_loss(self.model(x), y)
        loss.backward()
        return loss.detach()[None]

    def close(self) -> None:
        pass
