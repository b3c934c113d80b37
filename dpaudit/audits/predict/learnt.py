"""What a stored model knows of a column. A release holds all of it, and so agrees with its checkpoint."""

import math
from dataclasses import dataclass

import numpy as np

from dpaudit.data.dataset import FIXED_KNOTS, Feature
from dpaudit.privacy.statement import Privacy

_DEVIATIONS = 3  # On each side of the center, for a model without knots.
_LONGEST_TAIL = 4  # In widths of the range.
_SHRUNK = 10
_NEAR_ZERO = 1 / 20  # Of the range's other end.
_ONLY_ZEROS = [-1.0, 0.0, 1.0]  # The knots of a column whose other values the noise hid.


@dataclass(frozen=True)
class Range:
    """Nearly all training values lay from `low` to `high`."""

    low: float
    middle: float
    high: float
    size: float  # About half of them were at least so far from zero.
    end_shares: tuple[float, float] = (0.0, 0.0)  # At most so many lay beyond each end.

    def beyond(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which values are far below, and which far above: by the range's width, and by more on a long tail's side."""
        down, up = self.middle - self.low, self.high - self.middle
        floor, ceiling = self.low - _margin(down, up), self.high + _margin(up, down)
        # A smaller unit moves values toward zero, which is less than a width away from most ranges.
        if self.low > 0:
            floor = max(floor, self.low / _SHRUNK)
        if self.high < 0:
            ceiling = min(ceiling, self.high / _SHRUNK)
        # A count whose knots begin at 1 may well have been 0 now and then.
        near, far = sorted((abs(self.low), abs(self.high)))
        is_judged = (values != 0) | (near > far * _NEAR_ZERO)
        return (values < floor) & is_judged, (values > ceiling) & is_judged


def _margin(side: float, other: float) -> float:
    return (side + other) * (float(np.clip(side / other, 1, _LONGEST_TAIL)) if other else _LONGEST_TAIL)


def share_noise(privacy: Privacy, columns: int) -> float:
    """About the standard deviation of each of the stored `shares`, or 0 if the ledger does not tell."""
    look = next((each for each in privacy.ledger or () if each.name == "centring"), None)
    if look is None or not privacy.batch_size or not privacy.sample_rate:
        return 0.0
    return look.noise_multiplier * math.sqrt(columns) / (privacy.batch_size / privacy.sample_rate)


def range_of(feature: Feature) -> Range | None:
    """None if nothing was learnt of the column, and nothing declared."""
    if feature.knots in (FIXED_KNOTS, _ONLY_ZEROS):
        return None
    if feature.knots:
        knots, shares = np.array(feature.knots), np.array((feature.shares or [])[:-1])
        if not shares.any():
            return Range(knots[0], (knots[0] + knots[-1]) / 2, knots[-1], 0.0)
        middle, size = (np.quantile(each, 0.5, weights=shares, method="inverted_cdf") for each in (knots, abs(knots)))
        return Range(knots[0], float(middle), knots[-1], float(size), (shares[0], shares[-1]))
    if feature.declared:
        return Range(feature.low, (feature.low + feature.high) / 2, feature.high, 0.0)
    if (feature.center, feature.scale) == (0, 1):
        return None
    center, reach = feature.center, _DEVIATIONS * feature.scale
    return Range(center - reach, center, center + reach, max(0.0, abs(center) - feature.scale))
