"""One parameter's per-example gradients, held in whichever form is cheapest.

A layer that maps input rows A to output rows with gradients G has the weight gradient GᵀA, so its norm
and its scaled sum can come from A and G without it being formed (Bu et al. 2023, "Book-Keeping").
"""

from typing import Protocol

import torch
from torch import Tensor


class Piece(Protocol):
    def norms(self) -> Tensor:
        """Each record's gradient norm."""
        ...

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        """Add the records' gradients, each times its factor, to `total`."""
        ...

    def explicit(self) -> Tensor:
        """The gradients themselves, shaped (records, *parameter.shape)."""
        ...


class Explicit:
    """The gradients, shaped (records, *parameter.shape), in any dense memory order."""

    def __init__(self, gradients: Tensor) -> None:
        self.order = sorted(range(1, gradients.ndim), key=gradients.stride, reverse=True)
        self.gradients = gradients
        self.flat = gradients.permute(0, *self.order).reshape(len(gradients), -1)

    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.flat, dim=1)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total = total.permute([axis - 1 for axis in self.order])
        total += (factors[None] @ self.flat).view(total.shape)

    def explicit(self) -> Tensor:
        return self.gradients


class Factored:
    """GᵀA, from inputs (records, positions, in) and output gradients (records, positions, out)."""

    def __init__(self, inputs: Tensor, gradients: Tensor) -> None:
        self.inputs, self.gradients = inputs, gradients

    def norms(self) -> Tensor:
        a, g = self.inputs, self.gradients
        if a.shape[1] == 1:
            return torch.linalg.vector_norm(a, dim=(1, 2)) * torch.linalg.vector_norm(g, dim=(1, 2))
        return norms_from_grams(gram(a), gram(g))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        a, g = self.inputs, self.gradients
        if a.shape[2] < g.shape[2]:
            a = a * factors[:, None, None]
        else:
            g = g * factors[:, None, None]
        total.addmm_(g.flatten(0, 1).T, a.flatten(0, 1))

    def explicit(self) -> Tensor:
        return torch.bmm(self.gradients.mT, self.inputs)


def gram(rows: Tensor) -> Tensor:
    return torch.bmm(rows, rows.mT)


def norms_from_grams(inputs: Tensor, gradients: Tensor) -> Tensor:
    """‖GᵀA‖ from AAᵀ and GGᵀ.

    Where positions cancel each other, rounding could leave the sum far below the truth, and the record
    would be clipped too little. So the result is kept above the rounding error of its diagonal terms.
    """
    products = inputs.mul_(gradients)
    floor = products.diagonal(dim1=1, dim2=2).sum(1) * (1000 * torch.finfo(products.dtype).eps)
    return torch.maximum(products.sum((1, 2)), floor).sqrt()
