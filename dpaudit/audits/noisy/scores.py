"""AUC, the Brier score and calibration of two classes, from noisy sums.

AUC comes from each class's counts in a few bins of the probability. The order within a bin is unknown, so the
interval runs from the worst order to the best.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dpaudit import stats
from dpaudit.audits.noisy.sums import ROWS, Sums, Tally, Term, estimates, noisy_sums, quotient, share
from dpaudit.audits.noisy.tables import Axis, Key, Tables, Titles, cells_of
from dpaudit.evaluation.estimates import Estimates
from dpaudit.privacy.ledger import Ledger, Query
from dpaudit.tasks.classification import CALIBRATION_BINS, calibration_bins
from dpaudit.tasks.decisions import RARE

_LOGITS = np.linspace(-12, 12, 49)  # The edges of the first histogram.
_FILLED = 2.7  # In deviations of the noise.
_FEWEST_BINS, _MOST_BINS = 3, 60
_MOST_COUNTS = 20_000  # Bins in all of a table's slices, which keeps its covariances small.
_LEAST_SLICED = 60  # In rows for each deviation of the noise. With fewer, only all rows together are scored.
_LEAST_CLASS = 4.0  # For an AUC, in deviations of the noise on a class's count.
_MOST_CALIBRATION_NOISE = 0.03  # What the noise alone may add to a calibration error that is given.
_MOST_BRIER_NOISE = 0.05
_CALIBRATION_WEIGHT = 0.25
_ABSOLUTE = math.sqrt(2 / math.pi)  # The mean size of a standard normal draw.


class Bins(NamedTuple):
    """Roughly, the share of the rows in each bin of the logits."""

    shares: np.ndarray

    @property
    def rarer(self) -> float:
        """The share of the rarer class, as the probabilities have it."""
        mean = float(self.shares @ _middles())
        return min(mean, 1 - mean)

    @property
    def is_rare(self) -> bool:
        """Whether accuracy says little."""
        return self.rarer < RARE

    def edges(self, bins: int) -> np.ndarray:
        """Probabilities that cut the rows into even parts, if each class weighs the same."""
        positives, negatives = self.shares * _middles(), self.shares * (1 - _middles())
        below = np.cumsum([0, *(positives / positives.sum() + negatives / negatives.sum())]) / 2
        return special.expit(np.interp(np.arange(1, bins) / bins, below, _LOGITS))


def _middles() -> np.ndarray:
    return special.expit((_LOGITS[:-1] + _LOGITS[1:]) / 2)


def ask_bins(probability: np.ndarray, query: Query) -> Bins:
    """Where the probabilities lie. A poor answer widens the intervals, and cannot make them wrong."""
    counts = query.histogram(np.searchsorted(special.expit(_LOGITS[1:-1]), probability), len(_LOGITS) - 1)
    usual = query.deviation * np.diff(special.expit(_LOGITS))  # It stands in where the noise hides all.
    counts = np.where(counts > _FILLED * query.deviation, counts, 0) + usual
    return Bins(counts / counts.sum())


@dataclass(frozen=True)
class Scores:
    """What the noisy answers say of the probabilities, in all rows and perhaps in each group."""

    tables: Tables

    def figures(self, keys: Sequence[Key], observed: Estimates, is_positive: np.ndarray) -> dict[str, Estimates]:
        """`observed` is the share of each slice's class in its group, and `is_positive` says which class that is."""
        if not self.tables.covers(keys[0]):
            return {}
        sums = self._own(keys)
        rows, expected = sums.form(ROWS), sums.form("probability")
        # The rows' luck is all counted in what was observed, since that varies more than what was expected.
        expected_share = share(sums, np.where(is_positive[:, None], expected, rows - expected), rows, dispersion=0)
        found = {"observed_over_expected": quotient(observed, expected_share)}
        if "class_name" in keys[0]:
            return found
        brier = share(sums, sums.form("brier"), rows)
        is_clear = np.sqrt(sums.noise(sums.form("brier"))) < _MOST_BRIER_NOISE * sums.rows
        found |= {"auc": _auc(sums), "brier": replace(brier, n=brier.n * is_clear)}
        if "excess 0" in sums.names:
            found["calibration_error"] = _calibration_error(sums, found["brier"].limits()[1])
        return found

    def _own(self, keys: Sequence[Key]) -> Sums:
        """Each table has bins of its own, so none is summed to give another's slices."""
        titles = tuple(keys[0].get("group", ()))
        return Tables(self.tables.names, {titles: self.tables.sums[titles]}).of(keys)


def ask_scores(
    probability: np.ndarray,
    happened: np.ndarray,
    bins: Bins,
    axes: Mapping[Any, Axis],
    rows: int,
    ledger: Ledger,
    budget: float,
) -> Scores:
    """Spend this share of the ledger's `budget`: half on all rows together, and half on the group columns."""
    each = budget / 2 / max(1, len(axes))
    usual: dict[Titles, float] = {(title,): float(axis.sizes.mean()) for title, axis in axes.items() if len(axis.sizes)}
    largest: dict[Titles, float] = {(title,): axis.sizes.max(initial=0) for title, axis in axes.items()}
    shares: dict[Titles, float] = {
        titles: each for titles, size in largest.items() if size * ledger.budget.mu * each**0.5 > _LEAST_SLICED
    }
    shares[()] = budget - sum(shares.values())

    def measure(query: Query, titles: Titles) -> Sums:
        size = max(1.0, usual.get(titles, rows))
        # More bins leave less unknown within each, and add more noise.
        count = int(np.clip((1.5 * size * bins.rarer / query.deviation) ** 0.6, _FEWEST_BINS, _MOST_BINS))
        noise = (
            CALIBRATION_BINS * _ABSOLUTE * query.deviation / math.sqrt(_CALIBRATION_WEIGHT) / largest.get(titles, rows)
        )
        codes, cells = cells_of(axes, titles, len(probability))
        count = min(count, max(_FEWEST_BINS, _MOST_COUNTS // cells))
        return _ask(probability, happened, bins.edges(count), codes, cells, query, noise < _MOST_CALIBRATION_NOISE)

    return Scores(Tables.ask(axes, shares, ledger, "scores", measure))


def _ask(
    probability: np.ndarray,
    happened: np.ndarray,
    edges: np.ndarray,
    codes: np.ndarray,
    cells: int,
    query: Query,
    has_calibration: bool,
) -> Sums:
    bins, residual = len(edges) + 1, happened - probability

    def tally(names: list[str], index: np.ndarray, values: np.ndarray | None, weight: float) -> Tally:
        totals = np.bincount(codes * len(names) + index, values, cells * len(names))
        return Tally(names, totals.reshape(cells, -1), weight)

    counted = [f"{side} {index}" for side in ("negative", "positive") for index in range(bins)]
    weight = 0.75 - _CALIBRATION_WEIGHT * has_calibration
    tallies = [tally(counted, happened * bins + np.searchsorted(edges, probability), None, weight)]
    if has_calibration:
        names = [f"excess {index}" for index in range(CALIBRATION_BINS)]
        tallies.append(tally(names, calibration_bins(probability), residual.clip(-1, 1), _CALIBRATION_WEIGHT))
    terms = {"probability": Term(probability, 0.1), "brier": Term(residual**2, 0.06)}
    return noisy_sums(query, codes, cells, terms, tallies)


def _terms(sums: Sums, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    """The totals whose names begin so, and each slice's variance of the noise on one of them."""
    own = [index for index, name in enumerate(sums.names) if name.startswith(f"{prefix} ")]
    return sums.totals[:, own], sums.covariance[:, own[:1], own[:1]]


def _auc(sums: Sums) -> Estimates:
    """By the delta method, in which a count varies by its own size and by the noise."""
    (positives, noise), (negatives, _) = _terms(sums, "positive"), _terms(sums, "negative")
    sizes = [np.maximum(each.sum(1, keepdims=True), 1) for each in (positives, negatives)]
    fewer, size_noise = np.minimum(*sizes)[:, 0], noise[:, 0] * positives.shape[1]

    def with_ties(won: float) -> tuple[np.ndarray, np.ndarray]:
        """If a positive row wins this share of the pairs within its bin: the AUC, and its standard error."""
        beaten = (negatives.cumsum(1) - (1 - won) * negatives) / sizes[1]
        beating = 1 - (positives.cumsum(1) - won * positives) / sizes[0]
        value = (positives * beaten).sum(1, keepdims=True) / sizes[0]
        variance = (np.maximum(positives, 0) + noise) * ((beaten - value) / sizes[0]) ** 2
        variance += (np.maximum(negatives, 0) + noise) * ((beating - value) / sizes[1]) ** 2
        # One more row of the worst kind, so that a small sample without errors is not called certain.
        return value[:, 0], np.sqrt(variance.sum(1) + 1 / (fewer + 1) ** 2)

    (worst, below), (best, above) = with_ties(0), with_ties(1)
    value, error = with_ties(0.5)
    value = value.clip(0, 1)

    def limits(tail: float) -> stats.Limits:
        z = -special.ndtri(tail)
        low = np.minimum(worst - z * below, value - z * error)
        high = np.maximum(best + z * above, value + z * error)
        return low.clip(0, 1), high.clip(0, 1)

    return estimates(fewer > np.maximum(_LEAST_CLASS * np.sqrt(size_noise), 1), value, limits)


def _calibration_error(sums: Sums, brier: np.ndarray) -> Estimates:
    """Noise and luck only add to the sizes of the bins' excesses, on average. So the lower end allows for that."""
    excess, noise = _terms(sums, "excess")
    rows = np.maximum(sums.rows, 1)
    seen = abs(excess).sum(1) / rows
    error = np.sqrt(CALIBRATION_BINS * noise[:, 0] + rows * brier + (seen * sums.rows_deviation) ** 2) / rows
    value = (np.sqrt(np.maximum(excess**2 - noise, 0)).sum(1) / rows).clip(0, 1)

    def limits(tail: float) -> stats.Limits:
        z = -special.ndtri(tail)
        low = seen - (_ABSOLUTE * math.sqrt(CALIBRATION_BINS) + z) * error
        return low.clip(0, value), (seen + z * error).clip(0, 1)

    is_known = CALIBRATION_BINS * _ABSOLUTE * np.sqrt(noise[:, 0]) / rows < _MOST_CALIBRATION_NOISE
    return estimates(is_known, value, limits)
