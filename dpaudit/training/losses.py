"""What is minimised. A loss is summed over its rows, since any mean over a batch would couple its records."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from dpaudit.data.column import Column
from dpaudit.errors import InputError, suggest

Loss = Callable[[Tensor, Tensor], Tensor]  # From logits and labels.
# The label of a row that only pads a chunk. Its loss and gradient are exactly zero.
IGNORED = -100


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """The usual loss."""
    return functional.cross_entropy(logits, y, reduction="sum", ignore_index=IGNORED)


class WeightedCrossEntropy:
    """Each row's cross-entropy times its class's weight. A class that is not named has a weight of 1."""

    def __init__(self, weights: Mapping[str, float], classes: list[str]) -> None:
        self.weights = torch.ones(len(classes))
        for name, weight in weights.items():
            index = int(Column.of([name]).match(classes)[0])
            if index < 0:
                raise InputError(f"--class-weight names {name!r}, which is not a class. {suggest(name, classes)}")
            self.weights[index] = weight

    def __call__(self, logits: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(logits, y, self.weights.to(logits), reduction="sum", ignore_index=IGNORED)
