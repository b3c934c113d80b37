"""Leave-one-out distinguishability under Gaussian-process regression (Ye et al. 2024, arXiv 2309.17310).

One inverse of the kernel matrix gives every record's effect on the prediction at any query.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# From the inner products between two sets of inputs, and each side's own, to covariances.
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
_WEIGHT_VARIANCE = 2.0


def _relu(cross: Tensor, left: Tensor, right: Tensor) -> Tensor:
    norm = (left * right).clamp_min(1e-300).sqrt()
    angle = (cross / norm).clamp(-1 + 1e-12, 1 - 1e-12).arccos()
    return norm * (angle.sin() + (math.pi - angle) * angle.cos()) / (2 * math.pi)


def _erf(cross: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return 2 / math.pi * (2 * cross / ((1 + 2 * left) * (1 + 2 * right)).sqrt()).arcsin()


def make_kernel(name: str, activation: str = "relu", depth: int = 2) -> Kernel:
    """`nngp` is an infinitely wide network with `depth` hidden layers."""
    if name == "rbf":
        return lambda cross, left, right: (cross - (left + right) / 2).exp()
    if name == "linear":
        return lambda cross, left, right: cross
    expect = {"relu": _relu, "erf": _erf}[activation]

    def nngp(cross: Tensor, left: Tensor, right: Tensor) -> Tensor:
        cross, left, right = (_WEIGHT_VARIANCE * each for each in (cross, left, right))
        for _ in range(depth):
            moments = expect(cross, left, right), expect(left, left, left), expect(right, right, right)
            cross, left, right = (_WEIGHT_VARIANCE * each for each in moments)
        return cross

    return nngp


class LeaveOneOut:
    """Gaussian-process regression on `x`, ready to have any one record left out."""

    def __init__(self, x: Tensor, targets: Tensor, kernel: Kernel, ridge: float) -> None:
        self.x, self.kernel, self.ridge, self.outputs = x, kernel, ridge, targets.shape[1]
        matrix = torch.cat([self._covariances(part) for part in x.split(256)])
        matrix.diagonal().add_(ridge)
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix))
        self.precision = self.inverse.diagonal()
        # How wrong the prediction for each record would be without it, squared.
        self.residual = (self.inverse @ targets / self.precision[:, None]).square().sum(1)

    def _covariances(self, queries: Tensor) -> Tensor:
        return self.kernel(queries @ self.x.T, queries.square().sum(1)[:, None], self.x.square().sum(1)[None])

    def scores(self) -> tuple[Tensor, Tensor]:
        """At each record itself: half the squared change in the mean, and KL(without ‖ with)."""
        s, v = self.ridge, (1 / self.precision - self.ridge).clamp_min(0)
        kl = self.outputs * (v / s - (v / s).log1p()) + self.residual * v / (s * (v + s))
        return self.residual * (v / (v + s)) ** 2 / 2, kl / 2

    def kl_at(self, query: Tensor, record: int) -> Tensor:
        """KL(without ‖ with) of the predictions at any query."""
        k, own = self._covariances(query[None])[0], query.square().sum()
        weights = self.inverse @ k
        variance = (self.kernel(own, own, own) - k @ weights).clamp_min(1e-12)
        growth = weights[record] ** 2 / self.precision[record] / variance
        return (self.outputs * (growth - growth.log1p()) + self.residual[record] * weights[record] ** 2 / variance) / 2
