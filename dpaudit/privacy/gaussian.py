"""The exact (ε, δ) curve of a Gaussian mechanism. With μ = 1, δ = 1e-5 gives ε = 4.37718."""

import math

from scipy import special


def gaussian_delta(mu: float, epsilon: float) -> float:
    """The least δ at this ε."""
    first = special.log_ndtr(mu / 2 - epsilon / mu)
    if first < -745:  # It underflows.
        return 0.0
    second = epsilon + special.log_ndtr(-mu / 2 - epsilon / mu)
    return math.exp(first) * -math.expm1(min(second - first, 0.0))


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The least ε at this δ, rounded up."""
    from scipy import optimize  # Slow to import, and results that only hold an ε do not need it.

    if mu == 0 or gaussian_delta(mu, 0.0) <= delta:
        return 0.0
    upper = mu * (mu / 2 - special.ndtri(delta))
    if gaussian_delta(mu, upper) >= delta:  # The two terms no longer differ in floating point.
        return float(upper)
    return optimize.brentq(lambda e: gaussian_delta(mu, e) - delta, 0.0, upper, xtol=1e-12) * (1 + 1e-9) + 1e-11


def gaussian_mu(epsilon: float, delta: float) -> float:
    """The μ whose curve passes through (ε, δ)."""
    from scipy import optimize

    upper = 20 + 2 * math.sqrt(epsilon)
    return math.exp(optimize.brentq(lambda log: gaussian_delta(math.exp(log), epsilon) - delta, -60, math.log(upper)))
