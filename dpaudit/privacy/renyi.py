"""Rényi DP: quick and always computable, but looser than the privacy loss distribution."""

import logging
import math
from functools import lru_cache

import numpy as np

from dpaudit.privacy.history import History

# The high orders are needed to show an ε below 0.1.
ORDERS = np.array([1.05, 1.1, 1.25, 1.5, 1.75, 2.5, 3.5, 4.5, *range(2, 33), 40, 48, 64, 96, 128, 256, 512, 1024])


def total_rdp(history: History) -> np.ndarray:
    """The Rényi divergence of a whole run, at each of `ORDERS`."""
    total = np.zeros(len(ORDERS))
    for z, rate, steps in history:
        total += _step_rdp(z, rate) * steps
    return total


def rdp_epsilon(rdp: np.ndarray, delta: float, orders: np.ndarray = ORDERS) -> float:
    """Convert Rényi DP at several orders to ε (Balle et al. 2020)."""
    epsilons = rdp + np.log1p(-1 / orders) - (math.log(delta) + np.log(orders)) / (orders - 1)
    return max(0.0, float(epsilons.min()))


@lru_cache(maxsize=512)
def _step_rdp(z: float, rate: float) -> np.ndarray:
    import dp_accounting  # It takes a second to import, and a stored ε needs none of it.

    unsampled = ORDERS / (2 * z * z)  # Sampling only lowers this.
    if not 0.01 <= z <= 1e4:  # The series overflow or cancel out here.
        return unsampled
    # The series for fractional orders are slow, and matter only where there is little noise.
    is_wanted = (ORDERS % 1 == 0) | (z < 1)
    accountant = dp_accounting.rdp.RdpAccountant(ORDERS[is_wanted].tolist())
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
