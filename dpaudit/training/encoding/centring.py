"""A noisy mean and spread of the features that the first trained layer sees.

A histogram of the rows' lengths gives a radius to clip them to. Their clipped sum gives the mean, and a second
histogram gives their distance from it. Each unit adds 1 to one bin, or at most the radius to the sum.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.privacy.looks import Allowance, Look

_EDGES = 2.0 ** np.arange(-20, 30, 0.25)
_MOST_SHARE = 0.04  # Of μ², for the mean. The two histograms together take at most as much again.
# The length of the mean's error, as a share of a row's: what is aimed for, and what is too much to be of use.
_AIMED_ERROR, _USELESS_ERROR = 0.03, 0.6
_ROWS_PER_DEVIATION, _LEAST_ROWS_PER_DEVIATION = 60, 14

_EXACT = Look()

Batches = Callable[[], Iterator[np.ndarray]]  # Each call goes through the features once, a row for each unit.


@dataclass(frozen=True)
class CentringLooks:
    """The noise on each histogram, and on the sum in radii. By default there is none."""

    lengths: Look = _EXACT
    total: Look = _EXACT


def allow_centring(allowance: Allowance, units: int, width: int) -> CentringLooks | None:
    """The looks, which are entered in the allowance's ledger. None if the rows are too few for so many features."""
    mu = allowance.budget.mu
    least = 1 / (mu * math.sqrt(_MOST_SHARE))
    on_total = max(least, _AIMED_ERROR * units / math.sqrt(width))
    on_lengths = max(2 * least, units / _ROWS_PER_DEVIATION)
    if on_total * math.sqrt(width) > _USELESS_ERROR * units or on_lengths * _LEAST_ROWS_PER_DEVIATION > units:
        return None
    lengths = allowance.look("feature lengths", 2 / (on_lengths * mu) ** 2, times=2)
    return CentringLooks(lengths, allowance.look("feature mean", 1 / (on_total * mu) ** 2))


def learn_centring(batches: Batches, units: int, looks: CentringLooks) -> tuple[list[float], float]:
    """The mean, and the scale that leaves each feature a variance of about 1."""
    radius = _length_at(0.75, batches, np.zeros(1), looks.lengths)
    if radius is None:
        return [0.0], 1.0
    total = sum(_clipped(rows, radius).sum(0) for rows in batches())
    mean = looks.total(np.asarray(total) / radius) * radius / units
    distance = _length_at(0.5, batches, mean, looks.lengths) or radius
    return mean.astype(np.float32).tolist(), distance / math.sqrt(len(mean))


def _clipped(rows: np.ndarray, radius: float) -> np.ndarray:
    rows = np.nan_to_num(rows.astype(float), posinf=0, neginf=0)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows * (radius / np.maximum(lengths, radius))


def _length_at(quantile: float, batches: Batches, origin: np.ndarray, look: Look) -> float | None:
    """A quantile of the rows' distances from `origin`, or None if the noise hides every bin."""
    origin = origin.astype(np.float32)
    lengths = np.concatenate([np.linalg.norm(rows - origin, axis=1) for rows in batches()])
    counts = look(np.histogram(lengths, _EDGES)[0])
    cumulative = np.cumsum(np.where(counts > 4 * look.deviation, counts, 0))
    if not cumulative[-1]:
        return None
    index = int(np.searchsorted(cumulative, quantile * cumulative[-1]))
    return float(_EDGES[index + 1])
