"""What every mechanism is: one frozen object that both drives the loop and says what the loop spent."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.data.dataset import Rows
from dpaudit.errors import InputError
from dpaudit.models.classifier import Classifier, ModelSpec
from dpaudit.notices import Notice
from dpaudit.privacy.accounting import calibrate
from dpaudit.privacy.ledger import Entry, Ledger, history_of, left_for_noise
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.clipping import CLIPPING_RULES, FlatClipping, Noise
from dpaudit.training.defaults import DEFAULT_EPSILON, clip_for, complete_recipe, delta_for, private_learning_rate
from dpaudit.training.engines.base import Engine, Masks, PlainEngine
from dpaudit.training.inputs import Inputs
from dpaudit.training.losses import Loss
from dpaudit.training.recipe import Recipe
from dpaudit.training.spec import PrivacyTarget, TrainingSpec


@dataclass
class Workbench:
    """The tools that the loop lends a mechanism to sum a batch with."""

    inputs: Inputs
    network: nn.Module
    engine: Engine
    clipping: FlatClipping
    masks: Masks
    randomness: Randomness
    chunk: int  # The rows to compute at once.
    size_multiple: int  # Chunks are padded to a multiple of this.
    needs_pairs: bool  # BatchNorm cannot take one record.


@dataclass(frozen=True)
class Mechanism(ABC):
    """Noisy gradient descent on Poisson samples of `units`. Without `noise`, the same steps unclipped and unnoised.

    The sampler, the noise and the ledger entry all read these three fields, so they cannot disagree.
    """

    recipe: Recipe
    units: int  # The number of records or users as it may be released: noisy, declared or public.
    noise: Noise | None = None

    unit: ClassVar[str] = "record"  # What ε protects.
    batches: ClassVar[str]  # As a recipe names it.
    replaces: ClassVar[bool] = False  # Whether a neighbour swaps one unit for another.
    has_heads: ClassVar[bool] = False
    may_be_saved_midway: ClassVar[bool] = True

    # Planning.

    @classmethod
    def check(cls, asked: TrainingSpec) -> None:
        """Refuse the options that this mechanism does not allow."""

    @classmethod
    def adapt_model(cls, model: ModelSpec, asked: TrainingSpec) -> ModelSpec:
        """The model in the form that this mechanism trains."""
        return model

    @classmethod
    def count_units(cls, rows: Rows) -> int:
        """How many units these rows hold."""
        return len(rows)

    @classmethod
    def scheduled(cls, asked: TrainingSpec, model: ModelSpec, rows: Rows, units: int | None = None) -> Self:
        """The mechanism with its batches and steps, but no noise yet. Without `units`, they are counted exactly."""
        units = units or cls.count_units(rows)
        recipe = complete_recipe(asked.recipe, model, units, cls.unit)
        return cls(recipe.replace(batches=cls.batches), units)

    def with_noise(self, target: PrivacyTarget, model: ModelSpec, earlier: Ledger) -> Self:
        """The mechanism made private. `earlier` is what has been spent on the same units already."""
        noise = self._noise_for(target, clip_for(target.clip, model), earlier)
        lr = self.recipe.lr or private_learning_rate(self.recipe, model, noise.multiplier, noise.clip)
        return replace(self, noise=noise, recipe=self.recipe.replace(lr=lr))

    def _noise_for(self, target: PrivacyTarget, clip: float, earlier: Ledger) -> Noise:
        delta = delta_for(target.delta, self.units)
        left, trifle = left_for_noise(earlier, delta)
        epsilon = (target.epsilon or DEFAULT_EPSILON) - 2 * trifle
        sigma = target.sigma or calibrate(epsilon, self.sample_rate, self.recipe.steps, left, history_of(earlier))
        count_multiplier = CLIPPING_RULES[self.recipe.clipping].count_multiplier(sigma)
        if count_multiplier and target.sigma is None:
            # The calibrated noise is that of the gradient and the count together.
            sigma = (sigma**-2 - count_multiplier**-2) ** -0.5 * (1 + 1e-9)
        if not 1e-15 < clip < 1e15 or not 1e-25 < clip * sigma < 1e25:
            raise InputError("--clip or --sigma is beyond what 32-bit floats hold exactly. Use a moderate value.")
        return Noise(multiplier=sigma, clip=clip, delta=delta, count_multiplier=count_multiplier)

    def with_recipe(self, **changes: Any) -> Self:
        """A copy with these fields of its recipe changed."""
        return replace(self, recipe=self.recipe.replace(**changes))

    def steps_on(self, units: int) -> int:
        """The steps that make as many passes over each of fewer units."""
        return max(1, round(self.recipe.steps * units / self.units))

    def plain_rate(self) -> float | None:
        """The learning rate without privacy. None means that it is searched for."""
        return None

    def without_privacy(self) -> "Mechanism":
        """The mechanism of the twin."""
        return replace(self, noise=None)

    # What it spends.

    @property
    def neighbours(self) -> str:
        """How the two data sets that ε compares differ."""
        return f"add or remove one {self.unit}"

    @property
    def sample_rate(self) -> float:
        """Each unit's chance of being in a batch."""
        return min(1.0, self.recipe.batch_size / self.units)

    @property
    def batch_size(self) -> float:
        """The expected batch. Sums are divided by this, since the real size is private."""
        return self.sample_rate * self.units

    def entry(self) -> Entry:
        """What a whole run spends."""
        assert self.noise is not None
        name = "gradients and clipping counts" if self.noise.count_multiplier else "gradients"
        z = self.noise.joint_multiplier
        return Entry(name=name, noise_multiplier=z, sample_rate=self.sample_rate, steps=self.recipe.steps)

    def caveats(self) -> list[Notice]:
        """The limits of this mechanism's guarantee."""
        return []

    # Running.

    def inputs(self, model: Classifier, rows: Rows, device: torch.device) -> Inputs:
        """What feeds the rows to the network."""
        return Inputs(model, rows, device)

    def network(self, inputs: Inputs) -> nn.Module:
        """What takes prepared inputs, and holds the weights to train."""
        return inputs.model.trainable()

    def clipping_rule(self) -> FlatClipping:
        """A fresh rule, for one run."""
        return CLIPPING_RULES[self.recipe.clipping](self.noise.clip if self.noise else 1.0)

    def plain_engine(self, network: nn.Module, loss: Loss) -> Engine:
        """What sums the gradients when there is no noise."""
        return PlainEngine(network, loss)

    @abstractmethod
    def draw_batches(self, inputs: Inputs, randomness: Randomness) -> Iterator[Any]:
        """One batch for each step, without end."""

    @abstractmethod
    def add_gradients(self, bench: Workbench, batch: Any) -> None:
        """Add each unit's clipped gradient to the parameters' `.grad`."""

    def add_noise(self, gradient: Tensor, buffer: np.ndarray, randomness: Randomness) -> None:
        """Add the noise to the flat clipped sum, by way of a `buffer` of its size."""
        assert self.noise is not None
        randomness.fill_normal(buffer)
        gradient.add_(torch.from_numpy(buffer).to(gradient.device), alpha=self.noise.multiplier * self.noise.clip)

    def finish(self, inputs: Inputs) -> None:
        """Complete the model after the last step."""
