"""ε for DP-SGD on shuffled batches of a fixed size (Chua et al. 2024). Neighbours replace one record by nothing.

With z = 0.7 and 1,000 batches, one epoch costs between 6.53 and 6.65. Poisson sampling would cost 0.61.
"""

import math

import numpy as np
from scipy import special

from dpaudit.privacy.gaussian import gaussian_epsilon


def upper_epsilon(noise_multiplier: float, epochs: int, delta: float) -> float:
    """A valid bound: each record is used once an epoch, and nothing is gained from the shuffle."""
    return gaussian_epsilon(math.sqrt(epochs) / noise_multiplier, delta)


def lower_epsilon(noise_multiplier: float, batches: int, delta: float) -> float:
    """No analysis can give less, even for one epoch. An attacker tests whether any step's sum passed a threshold."""
    z = noise_multiplier
    thresholds = np.linspace(-z, 2 + 12 * z, 20_000)
    others = (batches - 1) * special.log_ndtr(thresholds / z)
    with_record, without = (-np.expm1(special.log_ndtr((thresholds - mean) / z) + others) for mean in (2, 1))
    is_usable = (with_record > delta) & (without > 0)
    ratios = (with_record[is_usable] - delta) / without[is_usable]
    return float(np.log(ratios.max(initial=1.0)))
