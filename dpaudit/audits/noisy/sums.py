"""Noisy sums over each slice's rows, and intervals that allow for both the noise and the choice of rows.

    sums = noisy_sums(query, codes, slices, {"right": Term(is_right, weight=0.7)})
    accuracy = share(sums, sums.form("right"), sums.form(ROWS))

A figure is a ratio of two linear forms in the sums. The noise on those is Gaussian, and its covariance is known.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dpaudit import stats
from dpaudit.evaluation.estimates import Estimates
from dpaudit.privacy.ledger import Query

ROWS = "rows"  # The sum that counts them.
TOO_FEW = "too few rows beside the noise"
_VISIBLE = 3.0  # In deviations of its noise. A smaller count is no denominator.


class Term(NamedTuple):
    """A number for each row, which is cut off at `reach` from `centre`. Those two may differ between slices.

    `weight` is its part of the query.
    """

    values: np.ndarray
    weight: float
    centre: Any = 0.5
    reach: Any = 0.5


@dataclass(frozen=True)
class Sums:
    """For each slice, each term's noisy total."""

    names: tuple[str, ...]
    totals: np.ndarray  # (slices, terms)
    covariance: np.ndarray  # (slices, terms, terms), of the noise.

    def form(self, name: str) -> np.ndarray:
        """The linear form that picks one term. Forms can be added and scaled, and may differ between slices."""
        return np.eye(len(self.names))[self.names.index(name)]

    def total(self, form: np.ndarray) -> np.ndarray:
        """The form's noisy value in each slice."""
        return (self.totals * form).sum(1)

    def noise(self, form: np.ndarray, other: np.ndarray | None = None) -> np.ndarray:
        """The variance of the noise on that, or its covariance with the noise on another form."""
        other = form if other is None else other
        return (form[..., :, None] * self.covariance * other[..., None, :]).sum((1, 2))

    @property
    def rows(self) -> np.ndarray:
        """Each slice's noisy size."""
        return self.total(self.form(ROWS))

    @property
    def rows_deviation(self) -> np.ndarray:
        """The deviation of the noise on that."""
        return np.sqrt(self.noise(self.form(ROWS)))

    def take(self, slices: np.ndarray) -> "Sums":
        """These slices only."""
        return Sums(self.names, self.totals[slices], self.covariance[slices])

    def combined(self, forms: Mapping[str, np.ndarray]) -> "Sums":
        """With these forms as its terms."""
        matrix = np.stack([np.broadcast_to(form, self.totals.shape) for form in forms.values()], 1)
        totals = np.einsum("sij,sj->si", matrix, self.totals)
        return Sums(tuple(forms), totals, matrix @ self.covariance @ matrix.transpose(0, 2, 1))

    def with_repeat(self, other: "Sums") -> "Sums":
        """The least noisy blend with an independent answer for the same sums."""
        gain = np.linalg.solve(self.covariance + other.covariance, self.covariance).transpose(0, 2, 1)
        totals = self.totals + np.einsum("sij,sj->si", gain, other.totals - self.totals)
        return Sums(self.names, totals, gain @ other.covariance)

    def merged(self, into: np.ndarray) -> "Sums":
        """With slice i added to the larger slice `into[i]`."""
        size = into.max() + 1
        totals, covariance = np.zeros((size, *self.totals.shape[1:])), np.zeros((size, *self.covariance.shape[1:]))
        np.add.at(totals, into, self.totals)
        np.add.at(covariance, into, self.covariance)
        return Sums(self.names, totals, covariance)


class Tally(NamedTuple):
    """Sums that the caller has made, as (slices, names). A row adds a length of at most 1 to them."""

    names: list[str]
    totals: np.ndarray
    weight: float


def noisy_sums(
    query: Query,
    codes: np.ndarray,
    size: int,
    terms: Mapping[str, Term],
    tallies: Sequence[Tally] = (),
    rows_weight: float | None = None,
) -> Sums:
    """One answer of the query. Row i is in the slice `codes[i]`, of `size` slices.

    A row adds at most the root of each weight to its own slice's sums. Unless it is given a weight, the count of the
    rows gets what the others leave of 1, so that the length of it all is at most 1.
    """
    if rows_weight is None:
        rows_weight = 1 - sum(term.weight for term in terms.values()) - sum(tally.weight for tally in tallies)
    names = (ROWS, *terms, *(name for tally in tallies for name in tally.names))
    weights = [rows_weight, *(term.weight for term in terms.values())]
    roots = np.sqrt([*weights, *(tally.weight for tally in tallies for _ in tally.names)])
    scaled = [np.bincount(codes, minlength=size).astype(float)]
    # Each total is a multiple of its own answer, plus one of the count's.
    own, of_rows = np.ones((size, len(names))), np.zeros((size, len(names)))
    for index, term in enumerate(terms.values(), 1):
        of_rows[:, index], own[:, index] = term.centre, term.reach
        distances = (term.values - of_rows[codes, index]) / own[codes, index]
        scaled.append(np.bincount(codes, distances.clip(-1, 1), size))
    exact = np.column_stack([*scaled, *(tally.totals for tally in tallies)])
    answers = query.sum((exact * roots).ravel()).reshape(size, -1) / roots
    totals = own * answers + of_rows * answers[:, :1]
    of_rows[:, 0], own[:, 0] = 1, 0
    deviations = query.deviation / roots
    shared = of_rows * deviations[0]
    covariance = shared[:, :, None] * shared[:, None, :] + (own * deviations)[:, None] ** 2 * np.eye(len(names))
    return Sums(names, totals, covariance)


def estimates(
    is_known: np.ndarray, values: np.ndarray, limits: Any, least: float = 0.0, most: float = 1.0
) -> Estimates:
    """Noisy figures in the form that gaps and slices are made from. `limits` takes a tail probability."""
    return Estimates(is_known.astype(int), values[None], limits, least, most, False, TOO_FEW)


def share(sums: Sums, part: np.ndarray, whole: np.ndarray, dispersion: Any = 1.0) -> Estimates:
    """The mean of a number from 0 to 1, whose sum is `part`, over the rows that `whole` counts.

    Its variance is `dispersion` times that of a coin with the same mean. The interval holds each mean p for which
    part - p × whole is near enough to zero. That is Wilson's interval with Fieller's allowance for the noise.
    """
    rows = np.maximum(sums.total(whole), 1.0)
    hits = sums.total(part).clip(0, rows)

    def lowest(hits: np.ndarray, form: np.ndarray, z: float) -> np.ndarray:
        # Counts come in steps, which makes Wilson's interval too short. Noise halves what that calls for.
        hits = np.maximum(hits - 0.25 * np.minimum(dispersion, 1) * (1 + 1 / (1 + sums.noise(form))), 0)
        a = rows**2 + z**2 * (dispersion * rows - sums.noise(whole))
        b = hits * rows + z**2 * (dispersion * rows / 2 - sums.noise(form, whole))
        c = np.maximum(hits**2 - z**2 * sums.noise(form), 0)
        return c / np.maximum(b + np.sqrt(np.maximum(b**2 - a * c, 0)), 1e-300)

    def limits(tail: float) -> stats.Limits:
        z = -special.ndtri(tail)
        return lowest(hits, part, z), 1 - lowest(rows - hits, whole - part, z)

    is_known = sums.total(whole) > np.maximum(_VISIBLE * np.sqrt(sums.noise(whole)), 0.5)
    return estimates(is_known, hits / rows, limits)


def quotient(top: Estimates, bottom: Estimates) -> Estimates:
    """One figure of zero or more over another, by Donner and Zou's rule. It is cautious if they move together."""
    a, b = top.values, bottom.values

    def limits(tail: float) -> stats.Limits:
        (a_low, a_high), (b_low, b_high) = top.limits(tail), bottom.limits(tail)
        with np.errstate(divide="ignore", invalid="ignore"):
            return _least_quotient(a, a_low, b, b_high), 1 / _least_quotient(b, b_low, a, a_high)

    is_known = (top.n > 0) & (bottom.n > 0) & np.isfinite(limits(stats.TAIL)[1])
    return estimates(is_known, a / np.where(is_known, b, 1), limits, most=np.inf)


def _least_quotient(a: np.ndarray, a_low: np.ndarray, b: np.ndarray, b_high: np.ndarray) -> np.ndarray:
    above, below = a_low * (2 * a - a_low), b_high * (2 * b - b_high)
    return np.where(a_low > 0, above / (a * b + np.sqrt(np.maximum((a * b) ** 2 - above * below, 0))), 0)


def mapped(found: Estimates, change: Any, least: float, most: float) -> Estimates:
    """A rising or falling function of each figure."""

    def limits(tail: float) -> stats.Limits:
        ends = [change(each) for each in found.limits(tail)]
        return np.minimum(*ends), np.maximum(*ends)

    return replace(found, by_run=change(found.values)[None], limits_for_rows=limits, least=least, most=most)
