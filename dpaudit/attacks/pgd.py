"""Projected gradient descent through torchattacks."""

import torch
import torchattacks
from torch import Tensor, nn

from dpaudit.attacks.search import Search, others_minus_own


class _Objective(nn.Module):
    """Poses as a two-class model whose cross-entropy has the gradient of the loss that we want to raise."""

    def __init__(self, search: Search, soft: bool, stop_early: bool) -> None:
        super().__init__()
        self.search, self.soft, self.stop_early = search, soft, stop_early
        self.anchor = nn.Parameter(search.start.new_zeros(1))  # torchattacks takes its device from a parameter.
        self.calls = 0

    def forward(self, unit: Tensor) -> Tensor:
        search = self.search
        self.calls += 1
        loss = unit[:, 0, 0, 0] * 0
        rows = (~search.broken).nonzero()[:, 0] if self.stop_early else torch.arange(len(unit), device=unit.device)
        if len(rows):
            points = unit.index_select(0, rows) if len(rows) < len(unit) else unit.view_as(unit)
            if points.requires_grad:
                values = points.detach()  # A hook that holds its own tensor is never freed.
                points.register_hook(lambda gradient: self._adjust(gradient, values, rows))
            loss = loss.index_add(0, rows, others_minus_own(search.logits(points, rows), search.y[rows], self.soft))
        return torch.stack([torch.zeros_like(loss), loss - loss.detach()], 1)

    def _adjust(self, gradient: Tensor, points: Tensor, rows: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0, 0, 0)
        if self.calls == 1 and not self.soft:
            self.search.flat[rows] = ~gradient.flatten(1).any(1)
        if self.search.threat.norm == "l2":
            # A step spent pushing against a wall of the box would be lost; and tiny gradients still count.
            gradient = gradient.masked_fill(((points <= 0) & (gradient < 0)) | ((points >= 1) & (gradient > 0)), 0)
            gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
        return gradient


def _descend(search: Search, steps: int, soft: bool, stop_early: bool, random_start: bool) -> None:
    objective = _Objective(search, soft, stop_early)
    radius = search.threat.box.unit_radius(search.threat.radius)
    attack = torchattacks.PGD if search.threat.norm == "linf" else torchattacks.PGDL2
    # Together the steps span 2.5 radii: enough to cross the ball from any start.
    run = attack(objective, eps=radius, alpha=2.5 * radius / steps, steps=steps, random_start=random_start)
    with torch.enable_grad():
        last = run(search.start, torch.zeros_like(search.y))
    with torch.no_grad():
        objective(last)


def cross_entropy_pass(search: Search, steps: int, stop_early: bool) -> None:
    """The usual PGD, on a form of cross-entropy that cannot underflow."""
    # In many dimensions a random L2 start is all but orthogonal to the gradient, and only wastes radius.
    _descend(search, steps, True, stop_early, random_start=search.threat.norm == "linf")


def margin_pass(search: Search, steps: int, stop_early: bool = True) -> None:
    """From the record itself, so that it reaches a binary linear model's exact optimum."""
    search.flat[:] = True  # Until a gradient shows otherwise: a model may have none at all.
    _descend(search, max(4, steps // 4), False, True, random_start=False)
