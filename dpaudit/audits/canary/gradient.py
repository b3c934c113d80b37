"""Gradient canaries: records whose whole gradient falls on one extra weight each.

They pass through the real sampler, engine, clipping rule and noise. Each gradient is far longer than the
clip norm, so correct clipping brings it to exactly that norm.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.audits.canary.mechanism import WithCanaries
from dpaudit.data.dataset import Rows
from dpaudit.errors import InputError
from dpaudit.models.classifier import Classifier
from dpaudit.training.fit import fit
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Loop
from dpaudit.training.plan import FitSpec

_LENGTH = 1000  # In clip norms.


class _Probed(nn.Module):
    """The network, beside one weight for each canary.

    `canaries` holds the canary of each row that is yet to pass, or -1 for a real one. An engine may pass a chunk's
    rows together or one by one.
    """

    def __init__(self, network: nn.Module, count: int, length: float) -> None:
        super().__init__()
        self.probe = nn.Embedding(count, 1, dtype=next(network.parameters()).dtype)
        nn.init.zeros_(self.probe.weight)
        self.network, self.length = network, length
        self.canaries: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        logits = self.network(x)
        if self.canaries is None:
            return logits
        classes = logits.shape[1]
        canaries, self.canaries = self.canaries[: len(x)], self.canaries[len(x) :]
        out = self.probe(canaries.clamp_min(0)) * (self.length * classes)
        # The value is always zero, so the gradient stays the same however the weight moves. It lowers the logit of
        # class 1, the canaries' label, which even a loss on a single output sees.
        probed = nn.functional.pad(out.detach() - out, (1, classes - 2))
        return torch.where((canaries >= 0)[:, None], probed, logits)


class _CanaryInputs(Inputs):
    """The real rows, followed by the canaries that were included."""

    def __init__(self, model: Classifier, rows: Rows, device: torch.device, included: np.ndarray, clip: float) -> None:
        super().__init__(model, rows, device)
        self.canary_of = np.concatenate([np.full(len(rows), -1), np.flatnonzero(included)])
        self.probed = _Probed(model.trainable(), len(included), _LENGTH * clip).to(device)

    def __len__(self) -> int:
        return len(self.canary_of)

    def varied_sample(self) -> tuple[Tensor, Tensor]:
        return Inputs(self.model, self.rows, self.device).varied_sample()

    def get(self, indices: np.ndarray, views: int = 1, augment: list[str] | None = None) -> tuple[Tensor, Tensor]:
        canaries = self.canary_of[indices]
        x, y = super().get(np.where(canaries < 0, indices, 0), views, augment)
        self.probed.canaries = torch.from_numpy(canaries).to(y.device).repeat_interleave(views)
        return x, y.masked_fill(self.probed.canaries >= 0, 1)


@dataclass(frozen=True)
class _WithGradientCanaries(WithCanaries):
    included: np.ndarray = field(kw_only=True)

    def inputs(self, model: Classifier, rows: Rows, device: torch.device) -> Inputs:
        assert self.noise is not None
        return _CanaryInputs(model, rows, device, self.included, self.noise.clip)

    def network(self, inputs: Inputs) -> nn.Module:
        assert isinstance(inputs, _CanaryInputs)
        return inputs.probed


def gradient_canary_scores(plan: FitSpec, included: np.ndarray) -> np.ndarray:
    """Train, watching every noised step. Each score is the log-likelihood ratio of being included."""
    noise = plan.mechanism.noise
    if noise is None:
        raise InputError("Gradient canaries need a private recipe. With --no-privacy, pass --canary-kind input.")
    recipe = plan.recipe.replace(balance=False)  # It comes after the last step, where these canaries see nothing.
    mechanism = _WithGradientCanaries(recipe, plan.mechanism.units, noise, len(included) // 2, included=included)
    rate, scores = mechanism.sample_rate, np.zeros(len(included))

    def watch(loop: Loop) -> None:
        gradient = loop.network.get_parameter("probe.weight").grad
        assert gradient is not None
        seen = gradient[:, 0].double().cpu().numpy() * mechanism.batch_size / noise.clip
        if_sampled = np.log(rate) + (2 * seen - 1) / (2 * noise.multiplier**2)
        scores[:] += if_sampled if rate == 1 else np.logaddexp(np.log1p(-rate), if_sampled)

    # Without their entries, nothing is calibrated after the last step either.
    fit(replace(plan, mechanism=mechanism, preprocessing=()), "Training with canaries", watch=watch)
    return scores
