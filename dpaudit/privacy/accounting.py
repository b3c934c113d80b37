"""ε for DP-SGD with Poisson sampling, between data sets that differ by one added or removed record.

`spent(((1.0, 0.01, 1000),), 1e-5)` gives ε = 1.84 by PRV. Every figure here is an upper bound.
"""

import math
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dpaudit.errors import InputError
from dpaudit.privacy.gaussian import gaussian_epsilon

# Stretches of training, each as (noise multiplier, sample rate, steps).
History = tuple[tuple[float, float, int], ...]

# Opacus's own orders stop at 63, which cannot show an ε below 0.1.
ORDERS = np.array([1.05, 1.1, 1.25, 1.5, 1.75, 2.5, 3.5, 4.5, *range(2, 33), 40, 48, 64, 96, 128, 256, 512, 1024])
MAX_GRID = 2**21
NOISE_RANGE = (0.05, 1e6)


class Spent(NamedTuple):
    """An ε, and the name of the bound that gave it."""

    epsilon: float
    accountant: str


@lru_cache(maxsize=512)
def spent(history: History, delta: float) -> Spent:
    """The least of the valid bounds: PRV, Rényi DP, and the exact figure for full batches."""
    history = tuple(stretch for stretch in history if stretch[2] > 0)
    # Sampling only adds privacy, so the full-batch figure always holds.
    mu = math.sqrt(sum(steps / z / z for z, _, steps in history))
    if not mu < 1e100:
        raise InputError("The noise is too small for any finite ε. Raise --sigma, or use --no-privacy.")
    best = Spent(gaussian_epsilon(mu, delta), "gaussian")
    if best.epsilon == 0 or all(q == 1 for _, q, _ in history):
        return best
    rdp = sum(_step_rdp(z, q) * steps for z, q, steps in history)
    best = min(best, Spent(rdp_epsilon(np.asarray(rdp), delta), "rdp"))
    prv = _prv_epsilon(history, delta, best.epsilon, rdp_epsilon(np.asarray(rdp), delta / 4000))
    return best if prv is None else min(best, Spent(prv, "prv"))


@lru_cache(maxsize=512)
def _step_rdp(z: float, q: float) -> np.ndarray:
    from opacus.accountants.analysis.rdp import compute_rdp

    unsampled = ORDERS / (2 * z * z)
    if not 0.01 <= z <= 1e4:  # Opacus's series overflows or cancels out here.
        return unsampled
    # Its series for fractional orders converges very slowly at large z, where they never give the least ε.
    usable = (ORDERS % 1 == 0) | (z < 20)
    rdp = unsampled.copy()
    rdp[usable] = compute_rdp(q=q, noise_multiplier=z, steps=1, orders=ORDERS[usable].tolist())
    return np.where(np.isfinite(rdp), np.maximum(rdp, 0), unsampled)


def rdp_epsilon(rdp: np.ndarray, delta: float, orders: np.ndarray = ORDERS) -> float:
    """Convert Rényi DP at several orders to ε (Balle et al. 2020)."""
    epsilons = rdp + np.log1p(-1 / orders) - (math.log(delta) + np.log(orders)) / (orders - 1)
    return max(0.0, float(epsilons.min()))


def _prv_epsilon(history: History, delta: float, rough: float, reach: float) -> float | None:
    """None where PRV does not apply: its grid would be too coarse to help, or δ is too small for it."""
    from opacus.accountants import PRVAccountant

    steps = sum(stretch[2] for stretch in history)
    # PRV adds its error allowance to ε, and its grid grows as the allowance shrinks.
    points_times_error = 2 * (reach + 3) * math.sqrt(steps * math.log(12_000 / delta) / 2)
    error = max(0.004 * rough, min(0.005, 0.01 * rough), points_times_error / MAX_GRID)
    if error > 0.2 * rough or reach > 600:  # Beyond that, exp(ε) overflows inside PRV.
        return None
    accountant = PRVAccountant()
    accountant.history = list(history)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            epsilon = float(accountant.get_epsilon(delta, eps_error=error))
    except (ValueError, RuntimeError, OverflowError):
        return None
    return max(0.0, epsilon) if math.isfinite(epsilon) else None


@lru_cache(maxsize=128)
def calibrate(target: float, sample_rate: float, steps: int, delta: float, before: History = ()) -> float:
    """A noise multiplier whose ε, with that of `before`, is at most `target` and within 0.5% of it."""
    if before and (already := spent(before, delta).epsilon) >= target:
        raise InputError(f"Earlier training has spent ε = {already:.3g} on these rows already. Raise --epsilon.")
    guess = math.hypot(0.7, sample_rate * math.sqrt(steps * math.log(1 / delta)) / target)
    return solve_noise(lambda z: spent((*before, (z, sample_rate, steps)), delta).epsilon, target, guess)


def solve_noise(epsilon_of: Callable[[float], float], target: float, guess: float) -> float:
    """A noise multiplier whose ε is at most `target`, and close to it."""
    z = _solve(lambda z: math.log(max(epsilon_of(z), 1e-12) / target), min(guess, NOISE_RANGE[1]))
    if z is None:
        raise InputError(f"No amount of noise reaches ε = {target:g}. Raise --epsilon or --delta.")
    return z


def _solve(excess: Callable[[float], float], z: float) -> float | None:
    """Find z with -0.005 <= excess(z) <= 0, where excess falls as z grows. Errs toward more noise."""
    too_little: tuple[float, float] | None = None
    enough: tuple[float, float] | None = None
    for _ in range(40):
        value = excess(z)
        if -0.005 <= value <= 0 or (value < 0 and z <= NOISE_RANGE[0]):
            return z
        if value > 0 and z >= NOISE_RANGE[1]:
            return None
        point = (math.log(z), value + 0.002)
        too_little, enough = (point, enough) if value > 0 else (too_little, point)
        if too_little and enough:
            if enough[0] - too_little[0] < 1e-6:
                break
            share = too_little[1] / (too_little[1] - enough[1])
            log_z = too_little[0] + min(0.95, max(0.05, share)) * (enough[0] - too_little[0])
        else:
            log_z = point[0] + max(-0.5, min(1.5, point[1] * (1.0 if z > 1.5 else 0.5)))
        z = min(NOISE_RANGE[1], max(NOISE_RANGE[0], math.exp(log_z)))
    return math.exp(enough[0]) * (1 + 1e-9) if enough else None


def running_bound(history: History, delta: float) -> Callable[[int], float]:
    """A bound on ε after each step of the last stretch that is cheap enough for a progress bar."""
    final = spent(history, delta).epsilon
    per_step = _step_rdp(*history[-1][:2])
    before = sum(_step_rdp(z, q) * steps for z, q, steps in history[:-1])
    return lambda step: min(final, rdp_epsilon(before + per_step * step, delta))
