"""The one training loop: sample, sum the clipped gradients, add noise, step."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from dpaudit import progress
from dpaudit.errors import DivergedError, InputError
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.accounting import running_bound
from dpaudit.privacy.plan import Plan
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.clipping import FlatClipping
from dpaudit.training.devices import torch_seeded
from dpaudit.training.engines.base import IGNORED, PlainEngine, attach_gradient, trainable_parameters
from dpaudit.training.engines.choice import ENGINES, choose_chunk, choose_engine, has_batch_norm
from dpaudit.training.inputs import Inputs, split_evenly
from dpaudit.training.optimizer import Optimizer
from dpaudit.training.recipe import Recipe


@dataclass(frozen=True)
class Compute:
    """Choices that change speed and memory, and nothing else."""

    device: torch.device
    engine: str = "auto"
    chunk_size: int | None = None


class Trainer:
    """Trains `model` in place. With a plan this is DP-SGD; without, the same steps unclipped and unnoised."""

    def __init__(
        self,
        model: Classifier,
        inputs: Inputs,
        recipe: Recipe,
        plan: Plan | None,
        randomness: Randomness,
        compute: Compute,
    ) -> None:
        self.model, self.inputs, self.recipe, self.plan, self.randomness = (
            model,
            inputs,
            recipe,
            plan,
            randomness,
        )
        self.notes: list[str] = []
        self.network = model.to(compute.device).trainable()
        if not trainable_parameters(self.network):
            raise InputError("The model has no trainable weights. Check --arch.")
        # A private run takes all of these from the plan, which is also what the accountant reads.
        self.steps = plan.steps if plan else recipe.steps
        self.sample_rate = plan.sample_rate if plan else min(1.0, recipe.batch_size / len(inputs))
        self.batch_size = plan.batch_size if plan else self.sample_rate * len(inputs)
        self.clipping = FlatClipping(plan.max_grad_norm if plan else 1.0)
        x, y = inputs.sample()
        with torch_seeded(0):
            fitting = choose_chunk(self.network.eval(), x, holds_gradients=False)
            self.network.train()
            self.engine_name = choose_engine(compute.engine, self.network, x, y, self.notes) if plan else "plain"
            if self.engine_name == "opacus":
                fitting = choose_chunk(self.network, x, holds_gradients=True)
        self.whole_batches = has_batch_norm(self.network)
        self.chunk = len(inputs) if self.whole_batches else compute.chunk_size or fitting
        convolves = any(isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d) for layer in self.network.modules())
        self.size_multiple = max(1, min(16, int(self.batch_size) // 32)) if convolves and not self.whole_batches else 1
        self.gradient = attach_gradient(self.network)
        self.noise = np.empty(len(self.gradient) if plan else 0, np.float32)
        self.optimizer = Optimizer(trainable_parameters(self.network), self.gradient, recipe)
        self.engine = ENGINES[self.engine_name](self.network) if plan else PlainEngine(self.network)

    def run(self, title: str = "Training") -> float:
        """Take every step, and return the seconds that took."""
        bound = running_bound(self.plan) if self.plan else None
        self.inputs.warm()
        start = time.perf_counter()
        try:
            with torch_seeded(self.randomness.torch_seed), progress.task(title, self.steps) as update:
                for step in range(1, self.steps + 1):
                    self.step()
                    if step % 10 == 0 or step == self.steps:
                        self._require_finite(step)
                        update(step, f"ε ≤ {bound(step):.2f}" if bound else "")
            self.optimizer.finish()
        finally:
            self.close()
        return time.perf_counter() - start

    def step(self) -> None:
        """An empty batch is a step like any other: it gets noise, and it is accounted."""
        self.sum_gradients(self.randomness.poisson_batch(len(self.inputs), self.sample_rate))
        if self.plan:
            self.add_noise(self.plan.noise_multiplier * self.plan.max_grad_norm)
        self.gradient /= self.batch_size
        self.optimizer.step()

    def sum_gradients(self, batch: np.ndarray) -> None:
        self.gradient.zero_()
        if self.whole_batches and len(batch) < 2:  # BatchNorm cannot take one record.
            return
        # Convolutions are compiled for each new shape, so Poisson batches are padded to a few sizes.
        for chunk, padding in split_evenly(batch, self.chunk, self.size_multiple):
            x, y = self.inputs.get(chunk)
            if padding:
                y[-padding:] = IGNORED
            self.engine.add(x, y, self.clipping)

    def add_noise(self, std: float) -> None:
        self.randomness.fill_normal(self.noise)
        self.gradient.add_(torch.from_numpy(self.noise).to(self.gradient.device), alpha=std)

    def _require_finite(self, step: int) -> None:
        if not self.optimizer.weights.abs().max() < 1e12:
            raise DivergedError(
                f"Training diverged by step {step}: the weights are huge or not numbers. "
                "Lower --lr, and check the scale of the inputs."
            )

    def close(self) -> None:
        """Remove the hooks and the last gradient, so that neither reaches an attack or a file."""
        self.engine.close()
        self.optimizer.release()
        self.model.eval()
