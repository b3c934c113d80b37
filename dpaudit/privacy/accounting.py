"""ε for DP-SGD with Poisson sampling, between data sets that differ by one added or removed record.

`spent(((1.0, 0.01, 1000),), 1e-5)` gives ε = 1.83. Every figure here is an upper bound.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dpaudit.errors import InputError
from dpaudit.privacy.gaussian import gaussian_delta, gaussian_epsilon
from dpaudit.privacy.history import History, coarsened
from dpaudit.privacy.loss_distribution import LossDistribution, compose
from dpaudit.privacy.renyi import rdp_epsilon, total_rdp

_NOISE_RANGE = (0.05, 1e6)
_CLOSE_ENOUGH = 0.005  # Calibration may stop this share below its target.
# A longer noise schedule is rounded to this many stretches, and to fewer for the rough Rényi bound.
_STRETCHES, _ROUGH_STRETCHES = 48, 6


class Spent(NamedTuple):
    """An ε, and the name of the bound that gave it."""

    epsilon: float
    accountant: str


@lru_cache(maxsize=512)
def spent(history: History, delta: float) -> Spent:
    """The least of the valid bounds: the privacy loss distribution's, Rényi DP, and the exact one for full batches."""
    rough = _rough_bound(history, delta)
    distribution = _distribution(history, delta)
    return rough if distribution is None else min(rough, Spent(distribution.epsilon(delta), "pld"))


def privacy_curve(history: History, delta: float) -> list[tuple[float, float]]:
    """(ε, δ) pairs that all hold, from ε = 0 to the one at this δ."""
    epsilon = spent(history, delta).epsilon
    if distribution := _distribution(history, delta):
        return [(each, distribution.delta(each)) for each in np.linspace(0, min(epsilon, 15), 100)] + [(epsilon, delta)]
    if _is_full_batch(history):
        return [(each, gaussian_delta(_full_batch_mu(history), each)) for each in np.linspace(0, epsilon + 1, 2000)]
    return [(_rough_bound(history, each).epsilon, each) for each in np.geomspace(delta, 0.6, 40)]


def _full_batch_mu(history: History) -> float:
    return math.sqrt(sum(steps / z / z for z, _, steps in history))


def _is_full_batch(history: History) -> bool:
    return all(rate == 1 or not steps for _, rate, steps in history)


def _rough_bound(history: History, delta: float) -> Spent:
    mu = _full_batch_mu(history)
    if not mu < 1e100:
        raise InputError("The noise is too small for any finite ε. Raise --sigma, or use --no-privacy.")
    # Sampling only adds privacy, so the full-batch figure always holds.
    full_batch = Spent(gaussian_epsilon(mu, delta), "gaussian")
    if full_batch.epsilon == 0 or _is_full_batch(history):
        return full_batch
    return min(full_batch, Spent(rdp_epsilon(total_rdp(coarsened(history, _ROUGH_STRETCHES)), delta), "rdp"))


@lru_cache(maxsize=2)
def _distribution(history: History, delta: float) -> LossDistribution | None:
    rough = _rough_bound(history, delta).epsilon
    if rough == 0 or _is_full_batch(history):
        return None
    return compose(coarsened(history, _STRETCHES), delta, rough)


@lru_cache(maxsize=128)
def calibrate(target: float, sample_rate: float, steps: int, delta: float, before: History = ()) -> float:
    """A noise multiplier whose ε, with that of `before`, is at most `target` and within 0.5% of it."""
    if before and (already := spent(before, delta).epsilon) >= target:
        raise InputError(f"ε = {already:.3g} is spent on these rows already, before the first step. Raise --epsilon.")
    guess = math.hypot(0.7, sample_rate * math.sqrt(steps * math.log(1 / delta)) / target)
    return solve_noise(lambda z: spent((*before, (z, sample_rate, steps)), delta).epsilon, target, guess)


def solve_noise(epsilon_of: Callable[[float], float], target: float, guess: float) -> float:
    """A noise multiplier whose ε is at most `target`, and close to it."""
    from scipy import optimize

    tried: dict[float, float] = {}

    def excess(log_z: float) -> float:
        """Positive with too little noise, and negative with too much. Zero ends the search."""
        z = math.exp(log_z)
        if z not in tried:
            tried[z] = epsilon_of(z)
        if (1 - _CLOSE_ENOUGH) * target <= tried[z] <= target:
            return 0.0
        return math.log(max(tried[z], 1e-12) / target) + _CLOSE_ENOUGH / 2

    least, most = map(math.log, _NOISE_RANGE)
    low = high = min(most, math.log(guess))
    while excess(high) > 0 and high < most:
        low, high = high, min(most, high + 0.4)
    while excess(low) < 0 and low > least:
        low, high = max(least, low - 0.2), low
    if excess(low) > 0 > excess(high):
        optimize.brentq(excess, low, high, xtol=1e-6)
    # Only a multiplier whose own ε was seen to be within the target is ever returned.
    enough = [z for z, epsilon in tried.items() if epsilon <= target]
    if not enough:
        raise InputError(f"No amount of noise reaches ε = {target:g}. Raise --epsilon or --delta.")
    return min(enough)


def running_bound(history: History, delta: float) -> Callable[[int], float]:
    """A bound on ε after each step of the last stretch that is cheap enough for a progress bar."""
    final = spent(history, delta).epsilon
    z, rate, _ = history[-1]
    before, per_step = total_rdp(coarsened(history[:-1], _ROUGH_STRETCHES)), total_rdp(((z, rate, 1),))
    return lambda step: min(final, rdp_epsilon(before + per_step * step, delta))
