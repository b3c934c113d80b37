"""The privacy loss distribution of a run, from dp-accounting, with an allowance for its rounding errors.

Composing by Fourier transform misplaces a little probability at every step. At a tiny δ that is enough to make
ε too low, so it is charged to δ, and long doubles are used where doubles would lose too much.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.privacy.history import History

_MOST_STEPS = 10**7
_MOST_POINTS = 2**17  # In one step's distribution.
_LARGEST_EPSILON = 600  # Beyond this, exp(-loss) underflows.
_ROUNDINGS_PER_STEP = 10


@dataclass(frozen=True)
class LossDistribution:
    """`pmfs` are those for removing and for adding a record. `allowance` is the probability that may be misplaced."""

    pmfs: tuple[Any, ...]
    allowance: float

    def epsilon(self, delta: float) -> float:
        """The least ε at this δ."""
        return float(max(pmf.get_epsilon_for_delta(delta - self.allowance) for pmf in self.pmfs))

    def delta(self, epsilon: float) -> float:
        """The least δ at this ε."""
        return float(max(pmf.get_delta_for_epsilon(float(epsilon)) for pmf in self.pmfs)) + self.allowance


def compose(history: History, delta: float, rough_epsilon: float) -> LossDistribution | None:
    """The distribution, on a grid that suits an ε of about `rough_epsilon`. None where it cannot be relied on."""
    steps = sum(stretch[2] for stretch in history)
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
    return LossDistribution(tuple(pmfs), allowance)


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
