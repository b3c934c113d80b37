"""Noisy looks at the rows, beside the training steps. An allowance hands them out, and enters each in its ledger."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from dpaudit.privacy.gaussian import gaussian_mu
from dpaudit.privacy.ledger import Entry, Ledger, extra_delta, spent_by
from dpaudit.privacy.randomness import Randomness, keyed


@dataclass(frozen=True)
class Look:
    """Counts with Gaussian noise. Without `randomness` they are exact, and `deviation` only says what counts as few."""

    deviation: float = 1.0
    randomness: Randomness | None = None
    threshold: float = math.inf  # What a name's noisy count must pass.

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        if self.randomness is None:
            return counts.astype(float)
        noise = np.empty(len(counts))
        self.randomness.fill_normal(noise)
        return counts + self.deviation * noise

    def common(self, counts: Mapping[str, float]) -> dict[str, float]:
        """The names that pass the threshold, with their noisy counts."""
        # A name that no row holds must have no chance, or it would show that a row elsewhere does.
        names = sorted(name for name, count in counts.items() if count > 0)
        noisy = self(np.array([counts[name] for name in names]))
        return {name: float(count) for name, count in zip(names, noisy, strict=True) if count > self.threshold}


@dataclass(frozen=True)
class Budget:
    """A run's ε and δ, of which the looks take a part."""

    epsilon: float
    delta: float
    replaces: bool = False  # Whether a neighbour swaps one record for another.
    spent: Ledger = ()  # What earlier stages have taken of it.

    @property
    def whole_mu(self) -> float:
        """The budget as Gaussian differential privacy, in which the squares of the parts add up."""
        if self.replaces:  # A hidden-state ε is added to that of the looks in full, so less is taken.
            return gaussian_mu(0.55 * self.epsilon, self.delta / 2)
        return gaussian_mu(self.epsilon, self.delta)

    @property
    def mu(self) -> float:
        """What the earlier stages have left of it."""
        before = spent_by(self.spent, self.delta).epsilon if self.spent else 0.0
        taken = gaussian_mu(before, self.delta) if before else 0.0
        return math.sqrt(max(0.0, self.whole_mu**2 - taken**2))

    def after(self, ledger: Ledger) -> "Budget":
        """The budget once these entries are spent too."""
        return replace(self, spent=(*self.spent, *ledger))


class Allowance:
    """Looks that are paid for out of `budget`. `seed` keys their noise; without it the operating system does."""

    def __init__(self, budget: Budget, seed: int | None) -> None:
        self.budget, self.seed = budget, seed
        self.ledger: Ledger = ()

    def share_for(self, deviation: float, histograms: int, least: float, most: float) -> float:
        """The share of μ² that gives so many histograms this much noise, kept from `least` to `most`."""
        return min(most, max(least, histograms / (deviation * self.budget.mu) ** 2))

    def look(
        self,
        name: str,
        share: float,
        histograms: int = 1,
        times: int = 1,
        delta_share: float = 0.0,
        names_each: int = 1,
    ) -> Look:
        """A look for `share` of μ², to take so many `times`. One unit moves each histogram by a length of at most 1.

        With a share of δ, it can tell which names are common: that is the chance of naming what one unit alone has.
        A unit can add to `names_each` names of a histogram, and each has its chance.
        """
        multiplier = math.sqrt(times / share) / self.budget.mu
        delta = delta_share * (self.budget.delta - extra_delta(self.budget.spent))
        entry = Entry(name=name, noise_multiplier=multiplier, sample_rate=1, steps=times, is_preprocessing=True)
        self.ledger += (entry.with_known(delta=delta or None),)
        reach = math.sqrt(2 * histograms if self.budget.replaces else histograms)  # One bin falls as another rises.
        deviation = multiplier * reach
        threshold = 1 - deviation * float(special.ndtri(delta / histograms / names_each)) if delta else math.inf
        return Look(deviation, Randomness(keyed(self.seed, len(self.ledger), name, deviation)), threshold)
