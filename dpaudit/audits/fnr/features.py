"""Estimating the norm of a slice's feature from its records."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from dpaudit.data.column import Column
from dpaudit.record import Interval
from dpaudit.stats import TAIL

Vectors = Callable[[np.ndarray], np.ndarray]  # From row indices to one flat vector for each.
SAMPLE = 256  # Spreads and clip factors need only this many rows of a slice.


@dataclass(frozen=True)
class Summary:
    """A slice's mean, and how uncertain it is."""

    n: int
    mean: np.ndarray
    bias: float  # trace(Σ) / n: what sampling noise adds to any squared distance from `mean`.
    sample: np.ndarray  # Row indices.
    draws: Vectors  # The independent vectors whose mean it is: rows, or users.
    drawn: np.ndarray  # A sample of their indices.


def summarise(vectors: Vectors, rows: np.ndarray, users: np.ndarray | None = None) -> Summary:
    """Needs two or more rows, and as many users. `users` has an entry for every row of the data."""
    by_rows = _summary(vectors, rows)
    if users is None:
        return by_rows
    _, owner = np.unique(users[rows], return_inverse=True)
    owned = Column(owner, ("",) * (owner.max() + 1)).members()
    mean, weight = by_rows.mean.astype(np.float32), len(owned) / len(rows)

    def of_users(indices: np.ndarray) -> np.ndarray:
        # The mean of these is the rows' mean, and their spread gives its variance.
        return np.stack([mean + weight * (vectors(rows[owned[index]]) - mean).sum(0) for index in indices])

    return replace(_summary(of_users, np.arange(len(owned))), sample=by_rows.sample)


def _summary(vectors: Vectors, rows: np.ndarray) -> Summary:
    n, shift = len(rows), vectors(rows[:1])[0]
    total, squares = np.zeros(len(shift)), 0.0
    for start in range(0, n, 1024):
        centred = vectors(rows[start : start + 1024]) - shift
        total += centred.sum(0, dtype=float)
        squares += float(np.einsum("ij,ij->i", centred, centred).sum(dtype=float))
    trace = max(0.0, squares - float(total @ total) / n) / (n - 1)
    sample = rows[np.unique(np.linspace(0, n - 1, SAMPLE).astype(int))]
    return Summary(n, shift + total / n, trace / n, sample, vectors, sample)


def distance(own: Summary, other: Summary | None) -> tuple[float, Interval]:
    """How far the slice's true mean is from another's, or from zero, with a 95% interval.

    A sample mean lies further from anything than the true mean does, which would flatter small slices.
    """
    sides = [own] if other is None else [own, other]
    difference = own.mean if other is None else own.mean - other.mean
    squared = difference @ difference - sum(side.bias for side in sides)
    linear = quadratic = 0.0
    for side in sides:
        centred = side.draws(side.drawn) - side.mean.astype(np.float32)
        linear += 4 * np.var(centred @ difference.astype(np.float32), ddof=1, dtype=float) / side.n
        # The product of two independent rows has the variance trace(Σ²).
        products = np.einsum("ij,ij->i", centred[1:], centred[:-1]).astype(float)
        quadratic += np.sqrt(2 * np.mean(products**2)) / (side.n - 1)
    half = special.stdtrit(min(side.n for side in sides) - 1, 1 - TAIL) * np.sqrt(linear + quadratic**2)
    low, value, high = np.sqrt(np.maximum([squared - half, squared, max(squared, 0) + half], 0)).tolist()
    return value, (low, high)


class Rivals:
    """Finds the other class whose mean is nearest to a slice's."""

    def __init__(self, classes: dict[int, Summary]) -> None:
        self.labels, self.summaries = np.array(list(classes)), list(classes.values())
        self.means = np.array([summary.mean for summary in self.summaries])
        self.offsets = np.array([summary.mean @ summary.mean - summary.bias for summary in self.summaries])

    def nearest(self, own: Summary, label: int) -> Summary | None:
        """The nearest class other than `label`, if there is one."""
        if not (self.labels != label).any():
            return None
        scores = np.where(self.labels == label, np.inf, self.offsets - 2 * self.means @ own.mean)
        return self.summaries[int(scores.argmin())]
