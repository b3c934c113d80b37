"""Where a column's values lie, from three noisy histograms. The first has fixed bins, so it needs no range."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dpaudit.training.encoding.allowance import Look, Looks

# Each bin is eight times as wide as the one before. The middle one holds zero.
_POSITIVE = 8.0 ** np.arange(-8, 16)
_FIRST_EDGES = np.concatenate([-_POSITIVE[::-1], _POSITIVE])
_TINY = _POSITIVE[0]


@dataclass(frozen=True)
class Histogram:
    """Bins from `lows` to `highs`, in order, with their noisy counts. The bin of zero has no width."""

    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray
    deviation: float

    def quantiles(self, parts: int) -> np.ndarray:
        """The ends of so many equal parts of the values other than zero, and zero if it is common."""
        is_wide = self.highs > self.lows
        points = [self.lows[~is_wide]]
        if is_wide.any():
            lows, highs, counts = self.lows[is_wide], self.highs[is_wide], self.counts[is_wide]
            total = np.cumsum(counts)
            ranks = np.linspace(0, total[-1], parts + 1)
            bins = np.minimum(np.searchsorted(total, ranks), len(total) - 1)
            # Whole bins' ends, since many quantiles in one bin would only split a single common value.
            points += [lows[:1], highs[bins[1:]]]
        return np.unique(np.concatenate(points))

    def mean_and_spread(self) -> tuple[float, float]:
        """As if the values were even within each bin. The outer 3% on each side, where false bins lie, is left out."""
        middles, widths = (self.lows + self.highs) / 2, self.highs - self.lows
        weights = np.diff((np.cumsum([0, *self.counts]) / self.counts.sum()).clip(0.03, 0.97))
        mean = np.average(middles, weights=weights)
        variance = np.average((middles - mean) ** 2 + widths**2 / 12, weights=weights)
        return float(mean), float(np.sqrt(variance))


def measure(values: np.ndarray, looks: Looks, weight: float = 1.0) -> Histogram | None:
    """The histogram of values that each count for `weight`. None if the noise hides all of it."""
    ordered = np.sort(values[~np.isnan(values)].astype(float))
    ordered = ordered.clip(_FIRST_EDGES[0], np.nextafter(_FIRST_EDGES[-1], 0))

    def count(lows: np.ndarray, highs: np.ndarray, look: Look) -> np.ndarray:
        return look(weight * (np.searchsorted(ordered, highs) - np.searchsorted(ordered, lows)))

    lows, highs = _FIRST_EDGES[:-1], _FIRST_EDGES[1:]
    counts = count(lows, highs, looks.first)
    # A false bin far from the rest would stretch the range. Less evidence will do for the fullest bin, for the bin
    # of zero, and next to one that is surely filled.
    is_kept = counts > 4.5 * looks.first.deviation
    is_kept |= ((counts == counts.max()) | (lows == -_TINY)) & (counts > 3.3 * looks.first.deviation)
    is_kept |= np.convolve(is_kept, [1, 0, 1], "same").astype(bool) & (counts > 2 * looks.first.deviation)
    if not is_kept.any():
        return None
    lows, highs, counts = lows[is_kept], highs[is_kept], counts[is_kept]
    deviation = looks.finer.deviation
    for most_parts in (32, 64):
        parts = np.clip(counts // (3 * deviation), 1, most_parts).astype(int)
        parts[(lows < 0) & (highs > 0)] = 1
        finer_lows, finer_highs = _split(lows, highs, parts)
        seen = count(finer_lows, finer_highs, looks.finer)
        # A bin that was not split is already known to be filled, and has now been counted twice.
        is_whole = np.repeat(parts == 1, parts)
        seen = np.where(is_whole, np.maximum((np.repeat(counts, parts) + seen) / 2, deviation), seen)
        is_kept = is_whole | (seen > 1.5 * deviation)
        if is_kept.any():
            lows, highs, counts = finer_lows[is_kept], finer_highs[is_kept], seen[is_kept]
    is_zero = (lows == -_TINY) & (highs == _TINY)
    return Histogram(np.where(is_zero, 0, lows), np.where(is_zero, 0, highs), counts, deviation)


def _split(lows: np.ndarray, highs: np.ndarray, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Into parts of equal ratio, which suits amounts. The bin of zero is never split."""
    bins = zip(lows, highs, parts, strict=True)
    cuts = (np.geomspace(low, high, number + 1) if number > 1 else (low, high) for low, high, number in bins)
    ends = np.array([pair for edges in cuts for pair in pairwise(edges)])
    return ends[:, 0], ends[:, 1]
