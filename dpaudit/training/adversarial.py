"""--adversarial: each record is trained on at its own adversarial example, found in one signed step.

An example depends on its record, the noised weights, and ranges that were declared or learnt with noise. So it
is part of that record's gradient, which is clipped as ever, and ε is unchanged.
"""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from dpaudit.data.kinds import kind_of
from dpaudit.errors import InputError
from dpaudit.models.classifier import Classifier
from dpaudit.models.stems import fast_stems
from dpaudit.training.engines.base import Engine
from dpaudit.training.losses import cross_entropy

_RAMP = 0.3  # The share of the run over which the radius grows from nothing.
_STEP = 1.25  # In radii, from a random start (Wong, Rice and Kolter 2020).


class Adversary:
    """Moves records within an L∞ radius, in the units that `attack` uses."""

    def __init__(
        self, model: Classifier, engine: Engine | None, radius: float, device: torch.device, steps: int = 1
    ) -> None:
        self.model, self.engine, self.full_radius, self.steps = model, engine, radius, steps
        self.radius = radius
        layout = model.spec.layout
        units, self.bounds = kind_of(layout).public_reach(layout)
        if not np.any(units):
            raise InputError("--adversarial has nothing to move: no numeric input has a known range. Leave it out.")
        self.units = torch.tensor(units, device=device).view(layout.shape if len(units) > 1 else (1,))

    def advance(self, progress: float) -> None:
        """Set the radius for this share of the run. A network cannot start learning at the full one."""
        self.radius = self.full_radius * min(1.0, progress / _RAMP)

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        reach = (self.radius * self.units).to(x.dtype)
        change = (2 * torch.rand_like(x) - 1) * reach
        length = _STEP * min(1, 2 / self.steps) * reach
        for _ in range(self.steps):
            with torch.enable_grad(), self.engine.paused() if self.engine else nullcontext(), fast_stems(self.model):
                start = self._inside(x + change).requires_grad_()
                (gradient,) = torch.autograd.grad(cross_entropy(self.model(start), y), start, materialize_grads=True)
            change = (change + length * gradient.nan_to_num(0).sign()).clamp(-reach, reach)
        return self._inside(x + change)

    def _inside(self, x: Tensor) -> Tensor:
        return x.clamp(*self.bounds) if self.bounds else x
