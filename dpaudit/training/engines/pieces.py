"""One parameter's per-example gradients, held in whichever form is cheapest.

A layer that maps input rows A to output rows with gradients G has the weight gradient GᵀA, so its norm
and its scaled sum can come from A and G without it being formed (Bu et al. 2023, "Book-Keeping").
"""

from typing import Protocol

import torch
from torch import Tensor


class Piece(Protocol):
    """What the fast engine needs of one parameter's per-example gradients."""

    def norms(self) -> Tensor:
        """Each record's gradient norm."""
        ...

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        """Add the records' gradients, each times its factor, to `total`."""
        ...

    def explicit(self) -> Tensor:
        """The gradients themselves, shaped (records, *parameter.shape)."""
        ...

    def merged(self, views: int) -> "Piece":
        """The same, with each run of `views` records summed into one."""
        ...


class Explicit:
    """The gradients, shaped (records, *parameter.shape), in any dense memory order."""

    def __init__(self, gradients: Tensor) -> None:
        self.gradients = self.flat = gradients
        if gradients.ndim > 2:
            self.order = sorted(range(1, gradients.ndim), key=gradients.stride, reverse=True)
            self.flat = gradients.permute(0, *self.order).reshape(gradients.shape[0], -1)

    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.flat, dim=1)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        if total.ndim == 1:
            total.addmv_(self.flat.T, factors)
        else:
            total = total.permute([axis - 1 for axis in self.order])
            total += (factors @ self.flat).view(total.shape)

    def explicit(self) -> Tensor:
        return self.gradients

    def merged(self, views: int) -> Piece:
        return Explicit(self.gradients.unflatten(0, (-1, views)).sum(1))


class Outer:
    """The outer product of one input row and one output gradient for each record."""

    def __init__(self, inputs: Tensor, gradients: Tensor) -> None:
        self.inputs, self.gradients = inputs, gradients

    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.inputs, dim=1).mul_(torch.linalg.vector_norm(self.gradients, dim=1))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.addmm_(self.gradients.T * factors, self.inputs)

    def explicit(self) -> Tensor:
        return self.gradients[:, :, None] * self.inputs[:, None]

    def merged(self, views: int) -> Piece:
        return Factored(self.inputs[:, None], self.gradients[:, None]).merged(views)


class Factored:
    """GᵀA, from inputs (records, positions, in) and output gradients (records, positions, out)."""

    def __init__(self, inputs: Tensor, gradients: Tensor) -> None:
        self.inputs, self.gradients = inputs, gradients

    def norms(self) -> Tensor:
        """‖GᵀA‖² is the sum of AAᵀ ⊙ GGᵀ.

        Where positions cancel each other, rounding could leave that sum far below the truth, and the record
        would be clipped too little. So it is kept above the rounding error of its largest term.
        """
        a, g = self.inputs, self.gradients
        terms = torch.bmm(a, a.mT).mul_(torch.bmm(g, g.mT)).flatten(1)
        floor = terms.amax(1).mul_(1000 * a.shape[1] * torch.finfo(a.dtype).eps)
        return terms.sum(1).clamp_min_(floor).sqrt_()

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.addmm_((self.gradients * factors.view(-1, 1, 1)).flatten(0, 1).T, self.inputs.flatten(0, 1))

    def explicit(self) -> Tensor:
        return torch.bmm(self.gradients.mT, self.inputs)

    def merged(self, views: int) -> Piece:
        self.inputs, self.gradients = (
            t.reshape(len(t) // views, -1, t.shape[2]) for t in (self.inputs, self.gradients)
        )
        return self.cheapest()

    def cheapest(self) -> Piece:
        """This form or the explicit one, whichever costs less."""
        _, positions, ins = self.inputs.shape
        return self if is_cheaper_factored(positions, ins, self.gradients.shape[2]) else Explicit(self.explicit())


class Scattered:
    """An embedding's gradient: for each record, (positions, width) rows that add to the table's rows `ids`."""

    def __init__(self, ids: Tensor, gradients: Tensor, size: int) -> None:
        self.ids, self.gradients, self.size = ids, gradients, size

    def norms(self) -> Tensor:
        records, positions = self.ids.shape
        if positions == 1:
            return torch.linalg.vector_norm(self.gradients[:, 0], dim=1)
        # An id that a record repeats has one row, so its gradients are first added up at its first position.
        ordered, order = self.ids.sort(1)
        first = order.gather(1, torch.searchsorted(ordered, self.ids.contiguous()))
        first += positions * torch.arange(records, device=first.device)[:, None]
        rows = self.gradients.flatten(0, 1)
        added = torch.zeros_like(rows).index_add_(0, first.flatten(), rows)
        return torch.linalg.vector_norm(added.view(records, -1), dim=1)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.index_add_(0, self.ids.flatten(), (self.gradients * factors.view(-1, 1, 1)).flatten(0, 1))

    def explicit(self) -> Tensor:
        whole = self.gradients.new_zeros(len(self.ids), self.size, self.gradients.shape[2])
        return whole.scatter_add_(1, self.ids[..., None].expand_as(self.gradients), self.gradients)

    def merged(self, views: int) -> Piece:
        records = len(self.ids) // views
        return Scattered(
            self.ids.reshape(records, -1), self.gradients.reshape(records, -1, self.gradients.shape[2]), self.size
        )


def is_cheaper_factored(positions: int, ins: int, outs: int) -> bool:
    """Whether two Gram matrices cost less than writing out each record's gradient and reading it twice."""
    return positions == 1 or positions * (ins + outs) < 0.65 * ins * outs
