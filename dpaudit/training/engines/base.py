"""What all engines share."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

# From each record's gradient norm to the factor that its gradient is multiplied by.
Scale = Callable[[Tensor], Tensor]

# For a parameter with frozen output units: 1 for each unit that still trains, and 0 for the rest.
Masks = dict[nn.Parameter, Tensor]

# The label of a row that only pads a chunk. Its loss and gradient are exactly zero.
IGNORED = -100


class Unsupported(Exception):
    """This engine cannot clip this model correctly. The message says why."""


class Engine(Protocol):
    """Sums a chunk's gradients, each record's scaled by a function of its norm."""

    def add(self, x: Tensor, y: Tensor, scale: Scale, views: int = 1, masks: Masks | None = None) -> Tensor:
        """Add the records' scaled gradients to each parameter's `.grad`, and return their norms.

        A record is `views` consecutive rows, whose gradients are averaged. Masked units count for nothing.
        """
        ...

    def close(self) -> None:
        """Leave the model as it was found."""
        ...


def trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that are not frozen, in order."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def attach_gradient(model: nn.Module) -> Tensor:
    """One flat tensor that every `.grad` is a view of, so that zeroing or noising all is one operation."""
    parameters = trainable_parameters(model)
    flat = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.as_strided(parameter.shape, torch.empty_like(parameter).stride())
    return flat


def summed_loss(logits: Tensor, y: Tensor, views: int = 1) -> Tensor:
    """Cross-entropy, summed and unweighted: any mean over the batch would couple its records."""
    loss = functional.cross_entropy(logits, y, reduction="sum", ignore_index=IGNORED)
    return loss / views if views > 1 else loss


class PlainEngine:
    """Ordinary gradients, for training without privacy."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def add(self, x: Tensor, y: Tensor, scale: Scale, views: int = 1, masks: Masks | None = None) -> Tensor:
        loss = summed_loss(self.model(x), y, views)
        loss.backward()
        return loss.detach()[None]

    def close(self) -> None:
        pass
