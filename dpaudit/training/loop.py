"""The one training loop: sample, sum the clipped gradients, add noise, step."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from dpaudit import progress
from dpaudit.errors import DivergedError, InputError
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.accounting import running_bound
from dpaudit.privacy.plan import Plan
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.clipping import CLIPPING_RULES
from dpaudit.training.devices import torch_seeded
from dpaudit.training.engines.base import IGNORED, Engine, Masks, PlainEngine, attach_gradient, trainable_parameters
from dpaudit.training.engines.choice import ENGINES, choose_chunk, choose_engine, has_batch_norm
from dpaudit.training.freezing import Freezer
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
    """Trains `model` in place. With a plan this is DP-SGD; without, the same steps unclipped and unnoised.

    A subclass may change what is sampled (`units`, `sample`) and how it is summed (`sum_gradients`).
    """

    def __init__(
        self,
        model: Classifier,
        inputs: Inputs,
        recipe: Recipe,
        plan: Plan | None,
        randomness: Randomness,
        compute: Compute,
    ) -> None:
        self.model, self.inputs, self.recipe, self.plan = model.to(compute.device), inputs, recipe, plan
        self.randomness = randomness
        self.notes: list[str] = []
        self.network = self.build_network()
        if not trainable_parameters(self.network):
            raise InputError("The model has no trainable weights. Check --arch.")
        # A private run takes all of these from the plan, which is also what the accountant reads.
        self.steps = plan.steps if plan else recipe.steps
        self.sample_rate = plan.sample_rate if plan else min(1.0, recipe.batch_size / self.units())
        self.batch_size = plan.batch_size if plan else self.sample_rate * self.units()
        self.clipping = CLIPPING_RULES[recipe.clipping](plan.max_grad_norm if plan else 1.0)
        self.freezer = Freezer(self.network, recipe, self.steps) if recipe.freeze else None
        self.masks: Masks = self.freezer.masks if self.freezer else {}
        self._choose_engine(compute)
        self.gradient = attach_gradient(self.network)
        self.noise = np.empty(len(self.gradient) if plan else 0, np.float32)
        self.optimizer = Optimizer(trainable_parameters(self.network), self.gradient, recipe)
        self.engine: Engine = ENGINES[self.engine_name](self.network) if plan else PlainEngine(self.network)

    def _choose_engine(self, compute: Compute) -> None:
        x, y = self.inputs.sample()
        self.model.eval()
        with torch_seeded(0):
            fitting = choose_chunk(self.network, torch.zeros_like(x))
            self.network.train()
            self.engine_name = choose_engine(compute.engine, self.network, x, y, self.notes) if self.plan else "plain"
            if self.engine_name == "opacus":
                fitting = choose_chunk(self.network, torch.zeros_like(x), holds_gradients=True)
        self.whole_batches = has_batch_norm(self.network)
        self.chunk = (
            len(self.inputs) if self.whole_batches else compute.chunk_size or max(1, fitting // self.recipe.views)
        )
        # Convolutions are compiled for each new shape, so Poisson batches are padded to a few sizes.
        convolves = any(isinstance(layer, nn.Conv1d | nn.Conv2d) for layer in self.network.modules())
        useful = min(16, int(self.batch_size) // 32, self.chunk // 4)
        self.size_multiple = max(1, useful) if convolves and not self.whole_batches else 1

    def units(self) -> int:
        return len(self.inputs)

    def build_network(self) -> nn.Module:
        return self.model.trainable()

    def running_bound(self) -> Callable[[int], float] | None:
        return running_bound(self.plan) if self.plan else None

    def run(self, title: str = "Training", after_step: Callable[[], None] | None = None) -> float:
        """Take the steps that remain, and return the seconds that took."""
        bound = self.running_bound()
        if not self.recipe.augment:
            self.inputs.warm()
        start = time.perf_counter()
        try:
            with torch_seeded(self.randomness.torch_seed), progress.task(title, self.steps) as update:
                for step in range(self.optimizer.steps + 1, self.steps + 1):
                    self.step()
                    if step % 10 == 0 or step == self.steps or after_step:
                        self._require_finite(step)
                    if step % 10 == 0 or self.steps < 100:
                        update(step, f"ε ≤ {bound(step):.2f}" if bound else "")
                    if after_step:
                        after_step()
            self.optimizer.finish()
        finally:
            self.close()
        return time.perf_counter() - start

    def step(self) -> None:
        """An empty batch is a step like any other: it gets noise, and it is accounted."""
        self.sum_gradients(self.sample())
        if self.plan:
            self.add_noise(self.plan.noise_multiplier * self.plan.max_grad_norm)
            self.clipping.end_step(self.plan, self.recipe, self.randomness)
        self.gradient /= self.batch_size
        self.optimizer.step()
        if self.freezer and self.freezer.after_step(self.optimizer.steps):
            self.optimizer.freeze(self.masks)

    def sample(self) -> np.ndarray:
        return self.randomness.poisson_batch(self.units(), self.sample_rate)

    def sum_gradients(self, batch: np.ndarray) -> None:
        self.gradient.zero_()
        if self.whole_batches and len(batch) < 2:  # BatchNorm cannot take one record.
            return
        views = self.recipe.views
        for chunk, padding in split_evenly(batch, self.chunk, self.size_multiple):
            x, y = self.inputs.get(chunk, views, self.recipe.augment)
            if padding:
                y[-padding * views :] = 0 if y.is_floating_point() else IGNORED  # Soft labels, or classes.
            self.engine.add(x, y, self.clipping, views, self.masks)

    def add_noise(self, std: float) -> None:
        self.randomness.fill_normal(self.noise)
        self.gradient.add_(torch.from_numpy(self.noise).to(self.gradient.device), alpha=std)

    def _require_finite(self, step: int) -> None:
        if not self.optimizer.weights.abs().max() < 1e12:
            raise DivergedError(
                f"Training diverged by step {step}: the weights are huge or not numbers. "
                "Lower --lr, and check the scale of the inputs."
            )

    def state(self) -> dict[str, Any]:
        masks = [self.masks.get(parameter) for parameter in self.optimizer.parameters]
        return {"optimizer": self.optimizer.state(), "clipping": self.clipping.state, "masks": masks}

    def restore(self, state: dict[str, Any]) -> None:
        self.optimizer.restore(state["optimizer"])
        self.clipping.state = state["clipping"]
        for parameter, mask in zip(self.optimizer.parameters, state["masks"], strict=True):
            if mask is not None:
                self.masks[parameter] = mask.to(parameter.device)
        self.optimizer.freeze(self.masks)

    def close(self) -> None:
        """Remove the hooks and the last gradient, so that neither reaches an attack or a file."""
        self.engine.close()
        self.optimizer.release()
        self.model.eval()
