"""The KL privacy loss of noisy gradient descent, estimated from gradient differences on a real network."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.config import Settings
from dpaudit.data.assemble import load_dataset
from dpaudit.data.dataset import Layout, Rows
from dpaudit.models.classifier import ModelSpec, build_classifier
from dpaudit.models.initialisation import initialise
from dpaudit.privacy.initial_kl import SCHEMES
from dpaudit.privacy.plan import Plan
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.clipping import FlatClipping
from dpaudit.training.devices import torch_seeded
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Trainer
from dpaudit.training.recipe import Recipe
from dpaudit.training.run import compute_of

_RUNS = 3


class _Unclipped(FlatClipping):
    """Leaves every gradient whole, and notes its norm."""

    def __init__(self) -> None:
        super().__init__(1.0)
        self.norms: list[Tensor] = []

    def __call__(self, norms: Tensor) -> Tensor:
        self.norms.append(norms)
        return torch.ones_like(norms)


class _Langevin(Trainer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.clipping = self.watcher = _Unclipped()

    def sample(self) -> np.ndarray:
        return np.arange(len(self.inputs))

    def running_bound(self) -> None:
        return None


def _prepared(settings: Settings) -> tuple[Rows, Layout]:
    dataset = load_dataset(settings)
    chosen = np.random.default_rng(settings.split_seed).permutation(len(dataset.train))[: settings.records or 1000]
    encoder = build_classifier(ModelSpec(arch="linear", layout=dataset.layout))
    x = encoder.prepare(torch.from_numpy(dataset.train.x[chosen])).flatten(1)
    x = math.sqrt(x.shape[1]) * nn.functional.normalize(x, dim=1)  # As the bound assumes.
    return Rows(x.numpy(), dataset.train.y[chosen]), Layout(
        kind="array", shape=x.shape[1:], classes=dataset.layout.classes
    )


def estimate_kl(
    settings: Settings, width: int, depth: int, lr: float, steps: int, sigma: float
) -> tuple[tuple[int, int, int], dict[str, float]]:
    """(inputs, outputs, records), and for each scheme Σ lr² E‖gradient difference‖² / 2ν², worst over the records."""
    rows, layout = _prepared(settings)
    n, compute, nu = len(rows), compute_of(settings), sigma * math.sqrt(2 * lr)
    recipe = Recipe(steps=steps, batch_size=n, lr=lr, momentum=0, optimizer="sgd")
    # With nothing clipped, this plan only sets the noise: ν on each weight.
    plan = Plan(records=n, sample_rate=1, steps=steps, noise_multiplier=nu * n / lr, max_grad_norm=1, delta=0.5)
    sizes = [layout.shape[0], *[width] * (depth - 1), len(layout.classes)]
    estimates = {}
    for scheme in SCHEMES:
        squares = torch.zeros(n)
        for run in range(_RUNS):
            randomness = Randomness(settings.audit_seed * 1000 + run)
            with torch_seeded(randomness.torch_seed):
                layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair, bias=False), nn.ReLU())]
                initialise(net := nn.Sequential(*layers[:-1]), scheme)
            model = build_classifier(ModelSpec(arch="custom", layout=layout), net)
            trainer = _Langevin(model, Inputs(model, rows, compute.device), recipe, plan, randomness, compute)
            trainer.run(f"Descending from {scheme}")
            squares += torch.cat(trainer.watcher.norms).cpu().view(steps, n).square().sum(0) / _RUNS
        estimates[scheme] = float(squares.max()) * (lr / n) ** 2 / (2 * nu**2)
    return (sizes[0], sizes[-1], n), estimates
