"""Gradient canaries: records whose whole gradient falls on one extra weight each.

They pass through the real sampler, engine, clipping rule and noise. Each gradient is far longer than the
clip norm, so correct clipping brings it to exactly that norm.
"""

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.data.dataset import Rows
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.plan import Plan
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Compute, Trainer
from dpaudit.training.recipe import Recipe

_LENGTH = 1000  # In clip norms.


class _Probed(nn.Module):
    """The network, beside one weight for each canary. `canaries` holds each row's canary, or -1 for a real one."""

    def __init__(self, network: nn.Module, count: int, length: float) -> None:
        super().__init__()
        self.probe = nn.Linear(count, 1, bias=False)
        nn.init.zeros_(self.probe.weight)
        self.network, self.length = network, length
        self.canaries: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        logits = self.network(x)
        if self.canaries is None:
            return logits
        is_canary = (self.canaries >= 0)[:, None]
        marks = logits.new_zeros(len(x), self.probe.in_features)
        marks.scatter_(
            1, self.canaries.clamp_min(0)[:, None], is_canary.to(marks.dtype) * self.length * logits.shape[1]
        )
        out = self.probe(marks)
        # The value is always zero, so the gradient stays the same however the weight moves.
        return torch.where(is_canary, nn.functional.pad(out - out.detach(), (0, logits.shape[1] - 1)), logits)


class _CanaryInputs(Inputs):
    """The real rows, followed by the canaries that were included."""

    included: np.ndarray
    probed: _Probed

    def __len__(self) -> int:
        return len(self.rows) + len(self.included)

    def get(self, indices: np.ndarray, views: int = 1, augment: list[str] | None = None) -> tuple[Tensor, Tensor]:
        real = indices < len(self.rows)
        x, y = super().get(np.where(real, indices, 0), views, augment)
        canaries = np.concatenate([[-1], self.included])[np.where(real, 0, indices - len(self.rows) + 1)]
        self.probed.canaries = torch.from_numpy(canaries).to(y.device).repeat_interleave(views)
        return x, y.masked_fill(self.probed.canaries >= 0, 1)


class _CanaryTrainer(Trainer):
    def build_network(self) -> nn.Module:
        assert isinstance(self.inputs, _CanaryInputs)
        return self.inputs.probed


def gradient_canary_scores(
    model: Classifier,
    rows: Rows,
    included: np.ndarray,
    recipe: Recipe,
    plan: Plan,
    randomness: Randomness,
    compute: Compute,
) -> np.ndarray:
    """Train, watching every noised step. Each score is the log-likelihood ratio of being included."""
    inputs = _CanaryInputs(model.to(compute.device), rows, compute.device)
    inputs.included = np.flatnonzero(included)
    inputs.probed = _Probed(model.trainable(), len(included), _LENGTH * plan.max_grad_norm).to(compute.device)
    scores, q, z = np.zeros(len(included)), plan.sample_rate, plan.noise_multiplier

    def watch() -> None:
        gradient = inputs.probed.probe.weight.grad
        assert gradient is not None
        seen = gradient[0].double().cpu().numpy() * plan.batch_size / plan.max_grad_norm
        sampled = np.log(q) + (2 * seen - 1) / (2 * z * z)
        scores[:] += sampled if q == 1 else np.logaddexp(np.log1p(-q), sampled)

    _CanaryTrainer(model, inputs, recipe, plan, randomness, compute).run("Training with canaries", watch)
    return scores
