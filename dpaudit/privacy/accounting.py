"""ε for DP-SGD with Poisson sampling, between data sets that differ by one added or removed record.

`spent(((1.0, 0.01, 1000),), 1e-5)` gives ε = 1.83. Every figure here is an upper bound.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dpaudit.errors import InputError

# Phases of training, each as (noise multiplier, sample rate, steps).
History = tuple[tuple[float, float, int], ...]

_NOISE_RANGE = (0.05, 1e6)
_CLOSE_ENOUGH = 0.005  # Calibration may stop this share below its target.
# A longer noise schedule is rounded to this many phases, and to fewer for the rough Rényi bound.
_PHASES, _ROUGH_PHASES = 48, 6
# Of Rényi DP. The high orders are needed to show an ε below 0.1.
_ORDERS = np.array([1.05, 1.1, 1.25, 1.5, 1.75, 2.5, 3.5, 4.5, *range(2, 33), 40, 48, 64, 96, 128, 256, 512, 1024])

# Limits of the privacy loss distribution.
_MOST_STEPS = 10**7
_MOST_POINTS = 2**17  # In one step's distribution.
_LARGEST_EPSILON = 600  # Beyond this, exp(-loss) underflows.
_ROUNDINGS_PER_STEP = 10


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


@lru_cache(maxsize=32)
def privacy_curve(history: History, delta: float, dense_to: float = 15) -> Sequence[tuple[float, float]]:
    """(ε, δ) pairs that all hold, from ε = 0 to the one at this δ. They lie close together up to `dense_to`."""
    epsilon = spent(history, delta).epsilon
    if distribution := _distribution(history, delta):
        close_together = np.linspace(0, min(epsilon, dense_to), 100)
        return [(each, distribution.delta(each)) for each in close_together] + [(epsilon, delta)]
    if _is_full_batch(history):
        return [(each, gaussian_delta(_full_batch_mu(history), each)) for each in np.linspace(0, epsilon + 1, 2000)]
    return [(_rough_bound(history, each).epsilon, each) for each in np.geomspace(delta, 0.6, 40)]


def running_bound(history: History, delta: float) -> Callable[[int], float]:
    """A bound on ε after each step of the last phase that is cheap enough for a progress bar."""
    final = spent(history, delta).epsilon
    z, rate, _ = history[-1]
    before, per_step = _total_rdp(_coarsened(history[:-1], _ROUGH_PHASES)), _total_rdp(((z, rate, 1),))
    return lambda step: min(final, rdp_epsilon(before + per_step * step, delta))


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


def _rough_bound(history: History, delta: float) -> Spent:
    mu = _full_batch_mu(history)
    if not mu < 1e100:
        raise InputError("The noise is too small for any finite ε. Raise --sigma, or use --no-privacy.")
    # Sampling only adds privacy, so the full-batch figure always holds.
    full_batch = Spent(gaussian_epsilon(mu, delta), "gaussian")
    if full_batch.epsilon == 0 or _is_full_batch(history):
        return full_batch
    return min(full_batch, Spent(rdp_epsilon(_total_rdp(_coarsened(history, _ROUGH_PHASES)), delta), "rdp"))


def _coarsened(history: History, most: int) -> History:
    """At most so many phases, at no lower ε: similar ones are joined under their least noise and highest rate."""
    phases = [phase for phase in history if phase[2] > 0]
    whole = [phase for phase in phases if phase[1] == 1]
    if len(whole) > 1:  # Gaussian steps on all the rows compose exactly into one.
        noise = sum(steps / z**2 for z, _, steps in whole) ** -0.5
        phases = [(noise, 1.0, 1), *(phase for phase in phases if phase[1] != 1)]
    width = 1e-9  # Of a bucket, in the logarithms of both.
    while len(buckets := _bucketed(phases, width)) > most:
        width = max(1e-4, 1.25 * width)
    return tuple(buckets)


def _bucketed(phases: list[tuple[float, float, int]], width: float) -> list[tuple[float, float, int]]:
    buckets: dict[tuple[float, float], tuple[float, float, int]] = {}
    for z, rate, steps in phases:
        key = math.log(z) // width, math.log(rate) // width
        least_noise, highest_rate, total = buckets.get(key, (z, rate, 0))
        buckets[key] = min(least_noise, z), max(highest_rate, rate), total + steps
    return list(buckets.values())


# Full batches: the exact curve of a Gaussian mechanism.


def gaussian_delta(mu: float, epsilon: float) -> float:
    """The least δ of a Gaussian mechanism at this ε."""
    first = special.log_ndtr(mu / 2 - epsilon / mu)
    if first < -745:  # It underflows.
        return 0.0
    second = epsilon + special.log_ndtr(-mu / 2 - epsilon / mu)
    return math.exp(first) * -math.expm1(min(second - first, 0.0))


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The least ε of a Gaussian mechanism at this δ, rounded up. With μ = 1, δ = 1e-5 gives ε = 4.37718."""
    from scipy import optimize  # Slow to import, and results that only hold an ε do not need it.

    if mu == 0 or gaussian_delta(mu, 0.0) <= delta:
        return 0.0
    upper = mu * (mu / 2 - special.ndtri(delta))
    if gaussian_delta(mu, upper) >= delta:  # The two terms no longer differ in floating point.
        return float(upper)
    return optimize.brentq(lambda e: gaussian_delta(mu, e) - delta, 0.0, upper, xtol=1e-12) * (1 + 1e-9) + 1e-11


def gaussian_mu(epsilon: float, delta: float) -> float:
    """The μ whose curve passes through (ε, δ)."""
    from scipy import optimize

    upper = 20 + 2 * math.sqrt(epsilon)
    return math.exp(optimize.brentq(lambda log: gaussian_delta(math.exp(log), epsilon) - delta, -60, math.log(upper)))


def _is_full_batch(history: History) -> bool:
    return all(rate == 1 or not steps for _, rate, steps in history)


def _full_batch_mu(history: History) -> float:
    return math.sqrt(sum(steps / z / z for z, _, steps in history))


# Rényi DP: quick and always computable, but looser than the privacy loss distribution.


def rdp_epsilon(rdp: np.ndarray, delta: float, orders: np.ndarray = _ORDERS) -> float:
    """Convert Rényi DP at several orders to ε (Balle et al. 2020)."""
    epsilons = rdp + np.log1p(-1 / orders) - (math.log(delta) + np.log(orders)) / (orders - 1)
    return max(0.0, float(epsilons.min()))


def _total_rdp(history: History) -> np.ndarray:
    """The Rényi divergence of a whole run, at each of `_ORDERS`."""
    total = np.zeros(len(_ORDERS))
    for z, rate, steps in history:
        total += _step_rdp(z, rate) * steps
    return total


@lru_cache(maxsize=512)
def _step_rdp(z: float, rate: float) -> np.ndarray:
    import dp_accounting  # It takes a second to import, and a stored ε needs none of it.

    unsampled = _ORDERS / (2 * z * z)  # Sampling only lowers this.
    if not 0.01 <= z <= 1e4:  # The series overflow or cancel out here.
        return unsampled
    # The series for fractional orders are slow, and matter only where there is little noise.
    is_wanted = (_ORDERS % 1 == 0) | (z < 1)
    # So are those for high orders. Once the series' last term alone is large, a lower order gives a better ε.
    is_wanted &= (_ORDERS < 64) | (unsampled + math.log(rate) < 1)
    accountant = dp_accounting.rdp.RdpAccountant(_ORDERS[is_wanted].tolist())
    # It logs each order whose series does not converge. That order comes back as infinite, which is all we need.
    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z)))
    finally:
        logger.disabled = was_disabled
    rdp = unsampled.copy()
    # The sum is taken near 1, so it can be low by a rounding error, which many steps would multiply.
    rdp[is_wanted] = np.fmin(unsampled[is_wanted], np.maximum(accountant.rdp, 0) + 1e-15)
    return rdp


# The privacy loss distribution: the tightest bound, where it can be computed.


@dataclass(frozen=True)
class _LossDistribution:
    """The privacy loss distribution of a run, from dp-accounting, with an allowance for its rounding errors.

    Composing by Fourier transform misplaces a little probability at every step. At a tiny δ that is enough to make ε
    too low, so it is charged to δ, and long doubles are used where doubles would lose too much.
    """

    pmfs: tuple[Any, ...]  # For removing and for adding a record.
    allowance: float  # The probability that may be misplaced.

    def epsilon(self, delta: float) -> float:
        """The least ε at this δ."""
        return float(max(pmf.get_epsilon_for_delta(delta - self.allowance) for pmf in self.pmfs))

    def delta(self, epsilon: float) -> float:
        """The least δ at this ε."""
        return float(max(pmf.get_delta_for_epsilon(float(epsilon)) for pmf in self.pmfs)) + self.allowance


@lru_cache(maxsize=2)
def _distribution(history: History, delta: float) -> _LossDistribution | None:
    rough = _rough_bound(history, delta).epsilon
    if rough == 0 or _is_full_batch(history):
        return None
    return _compose(_coarsened(history, _PHASES), delta, rough)


def _compose(history: History, delta: float, rough_epsilon: float) -> _LossDistribution | None:
    """The distribution, on a grid that suits an ε of about `rough_epsilon`. None where it cannot be relied on."""
    steps = sum(phase[2] for phase in history)
    precision = _precision(steps, delta)
    if precision is None or steps > _MOST_STEPS or rough_epsilon > _LARGEST_EPSILON:
        return None
    from dp_accounting.pld import privacy_loss_mechanism as mechanisms

    directions = (mechanisms.AdjacencyType.REMOVE, mechanisms.AdjacencyType.ADD)
    # The far tails are cut off, and their probability counts toward δ. All steps together cut a millionth of it.
    tail = 1e-6 * delta / steps
    losses = [
        [
            mechanisms.GaussianPrivacyLoss(
                z, sampling_prob=rate, adjacency_type=direction, log_mass_truncation_bound=math.log(tail)
            )
            for z, rate, _ in history
        ]
        for direction in directions
    ]
    interval = _interval([loss for row in losses for loss in row], steps, rough_epsilon)
    allowance = _allowance(steps, precision)
    pmfs = []
    for row in losses:
        total = None
        for loss, (_, _, count) in zip(row, history, strict=True):
            pmf = _one_step(loss, interval, precision).self_compose(count, tail_mass_truncation=allowance / 100)
            total = pmf if total is None else total.compose(pmf, tail_mass_truncation=allowance / 100)
        pmfs.append(total)
    return _LossDistribution(tuple(pmfs), allowance)


def _allowance(steps: int, precision: type[np.floating]) -> float:
    return _ROUNDINGS_PER_STEP * (steps + 100) * float(np.finfo(precision).eps)


def _precision(steps: int, delta: float) -> type[np.floating] | None:
    if _allowance(steps, np.float64) < delta / 1000:
        return np.float64
    return np.longdouble if _allowance(steps, np.longdouble) < delta / 2 else None


def _interval(losses: list[Any], steps: int, rough_epsilon: float) -> float:
    """The grid's spacing. Rounding to it adds variance at each step, so more steps need a finer grid."""
    fine = rough_epsilon / (300 * math.sqrt(min(max(steps, 25), 10**5)))
    bounds = [loss.connect_dots_bounds() for loss in losses]
    widest = max(each.epsilon_upper - each.epsilon_lower for each in bounds)
    return max(fine, widest / _MOST_POINTS)


def _one_step(loss: Any, interval: float, precision: type[np.floating]) -> Any:
    """As dp-accounting's own `from_gaussian_mechanism` builds it, but in the precision asked for."""
    from dp_accounting.pld import pld_pmf

    bounds = loss.connect_dots_bounds()
    lowest, highest = math.floor(bounds.epsilon_lower / interval), math.ceil(bounds.epsilon_upper / interval)
    deltas = loss.get_delta_for_epsilon(np.arange(lowest, highest + 1) * interval)
    pmf = pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(interval, lowest, highest, deltas).to_dense_pmf()
    # dp-accounting builds in doubles, and has no public way to change that. Composing keeps the type it is given.
    return pld_pmf.DensePLDPmf(interval, pmf._lower_loss, pmf._probs.astype(precision), pmf._infinity_mass, True)
