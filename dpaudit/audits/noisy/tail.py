"""How far some sizes reach, from one noisy histogram: where to cap them, and what a cap cuts off.

The noise on a sum grows with the cap, and the bias falls with it. A cap that about as many rows pass as the noise has
deviations balances the two. So few rows cannot be seen, so the tail is carried on from where they can, as Weibull's.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpaudit.errors import InputError
from dpaudit.privacy.ledger import Query

_EXPONENTS = np.arange(-60, 90)  # Each bin reaches twice as far as the one before.
_NEAR = 14  # So many bins above the fullest, less evidence will do.
_SLOPES = (0.6, 2.0)  # Of ln size against ln(-ln share beyond it): from a normal tail's to a log-normal one's.
_USUAL_SLOPE = 0.75
# Of a light tail: the slope, and the size that 2% of the rows pass over the one that 15% do. Laplace's are 1 and 2.1.
_LIGHT_SLOPE, _LIGHT_RATIO = 1.05, 2.3
_LEAST_ROWS = 65  # In deviations of the noise. With fewer, a light tail cannot be told from a heavy one.
CENTRES = {1: 0.4, 2: 0.25}  # By the power of size / cap. Near the usual mean, they shorten the way to the cap.
# The shares of the rows beyond each size of the made-up sample.
_BEYOND = np.concatenate([np.linspace(1, 0.05, 96), np.geomspace(0.05, 1e-7, 130)[1:]])
_WEIGHTS, _PLACES = -np.diff(_BEYOND), np.sqrt(_BEYOND[:-1] * _BEYOND[1:])
_LEAST_DISPERSION = 0.3  # About that of normal errors. One slice may be wilder than all rows are.


class Capped(NamedTuple):
    """At rising means of (size / cap) ** power, as `kept` has them: what else then holds."""

    means: np.ndarray
    ratios: np.ndarray  # Of the mean without a cap to that.
    highest_ratios: np.ndarray  # The same, if the tail is heavier than it looks.
    dispersion: np.ndarray  # The variance, over that of a coin with the same mean.


def staying(relative: np.ndarray) -> np.ndarray:
    """How much of a row stays in the capped sums, given its size in caps. The rest of its length is counted beyond."""
    return np.sqrt(1 - ((relative**2 - 1) / 3).clip(0, 1) ** 2)


def kept(relative: np.ndarray, power: int) -> np.ndarray:
    """What a size counts for, in caps to this power. From the cap to twice that, it fades to the term's centre."""
    return CENTRES[power] + staying(relative) * (np.minimum(relative, 1) ** power - CENTRES[power])


@dataclass(frozen=True)
class Tail:
    """A made-up sample of rising sizes, which stands for all rows."""

    sizes: np.ndarray
    heavier: np.ndarray  # The same, with more beyond where the rows could be seen.
    is_light: bool  # Whether it was seen to be no heavier than Laplace's.

    def passed_by(self, share: np.ndarray) -> np.ndarray:
        """The size that this share of the rows pass."""
        return np.exp(np.interp(-np.log(share), -np.log(_PLACES), np.log(self.sizes)))

    def mean_of(self, values: np.ndarray) -> np.ndarray:
        """The mean of a value for each size, along the last axis."""
        return values @ _WEIGHTS

    def capped(self, power: int) -> Capped:
        """What each cap does to sizes of this shape, whatever their scale."""
        caps = np.geomspace(self.heavier[-1] * 4, self.passed_by(np.array(0.3)), 200)[:, None]

        def means_of(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            means = self.mean_of(kept(sizes / caps, power))
            return np.maximum.accumulate(means), np.maximum(self.mean_of((sizes / caps) ** power) / means, 1)

        means, ratios = means_of(self.sizes)
        highest = np.maximum(ratios, np.interp(means, *means_of(self.heavier)))
        variance = self.mean_of(kept(self.sizes / caps, power) ** 2) - means**2
        return Capped(means, ratios, highest, (variance / (means * (1 - means))).clip(_LEAST_DISPERSION, 1))


def ask_middle(sizes: np.ndarray, query: Query) -> float:
    """A size that many are near, to within a factor of two. One answer of the query."""
    counts = _histogram(sizes, query)
    return float(2.0 ** (_EXPONENTS[np.convolve(counts, [1, 2, 2, 1], "same").argmax()] - 1))


def _histogram(sizes: np.ndarray, query: Query) -> np.ndarray:
    return query.histogram(np.searchsorted(2.0 ** _EXPONENTS[:-1], sizes), len(_EXPONENTS))


def ask_tail(sizes: np.ndarray, rows: int, query: Query) -> Tail:
    """One answer of the query. `rows` is the noisy number of sizes."""
    counts = _histogram(sizes, query)
    top = max(1, _top_bin(counts, query.deviation))
    # From the top down: the rows that pass each bin's lower edge, and the noise on that count.
    beyond = np.maximum.accumulate(counts[top:0:-1].cumsum())
    noise = query.deviation * np.sqrt(np.arange(1, top + 1))
    shares = beyond / max(rows, 1)
    is_seen = (beyond > np.maximum(2 * noise, 2)) & (shares < 0.85)
    is_seen &= np.arange(top) < is_seen.argmax() + _NEAR  # Further down, the sum of the noise has drifted too far.
    is_seen[1:] &= np.diff(beyond) > 0
    logs = np.log(2.0) * _EXPONENTS[:top][::-1]
    is_clear = rows > _LEAST_ROWS * query.deviation
    if not is_seen.any():  # Nearly all the rows are in a bin or two.
        return _through(
            np.array([0.3]), np.log(2.0) * _EXPONENTS[top : top + 1] - np.log(1.5), np.array([1.0]), is_clear
        )
    return _through(
        shares[is_seen][::-1], logs[is_seen][::-1], (noise / np.maximum(beyond, 1))[is_seen][::-1], is_clear
    )


def _top_bin(counts: np.ndarray, deviation: float) -> int:
    """The highest bin that seems to be filled. A false one far above the rest would make every interval useless."""
    threes = np.convolve(counts, np.ones(3), "same") / np.sqrt(3)
    evidence = np.maximum(counts, threes) / deviation
    if evidence.max() < 4:
        raise InputError("The test rows are too few to show the size of their errors. Raise --report-epsilon.")
    is_near = np.arange(len(counts)) <= evidence.argmax() + _NEAR
    top = int(np.flatnonzero(evidence >= np.minimum(np.where(is_near, 4, 5), evidence.max())).max())
    while top > 0 and counts[top] < deviation:  # A neighbour's rows made it stand out.
        top -= 1
    while top + 1 < len(counts) and counts[top + 1] > deviation:
        top += 1
    return top


def _through(shares: np.ndarray, logs: np.ndarray, errors: np.ndarray, is_clear: bool) -> Tail:
    """The tail in which these falling shares pass these rising ln sizes. `errors` are those of ln share."""
    depths, places = np.log(-np.log(shares)), np.log(-np.log(_PLACES))
    slope = _USUAL_SLOPE
    if len(shares) > 1:  # The last two points' slope counts for as much as their noise allows.
        first = max(0, len(shares) - 3) if depths[-1] - depths[-2] < 0.25 else len(shares) - 2
        run = depths[-1] - depths[first]
        trust = 1 / (1 + (errors[-1] / -np.log(shares[-1]) / run / 0.3) ** 2)
        slope += trust * (np.clip((logs[-1] - logs[first]) / run, *_SLOPES) - slope)
    found = np.interp(places, depths, logs)
    found += np.minimum(places - depths[0], 0)
    unseen = np.maximum(places - depths[-1], 0)
    slope += 0.25 * (slope - 1)  # Further out, a light tail grows lighter and a heavy one heavier.
    sizes = np.exp(found + slope * unseen)
    far, near = np.interp(np.log(-np.log([0.02, 0.15])), places, sizes)
    is_light = bool(is_clear and slope < _LIGHT_SLOPE and far < _LIGHT_RATIO * near)
    steeper = max(slope + max(0.0, slope - _SLOPES[0]), 0 if is_light else _SLOPES[1])
    return Tail(sizes, np.exp(found + steeper * unseen), is_light)
