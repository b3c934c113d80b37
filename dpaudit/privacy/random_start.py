"""What a hidden random start adds to one step of DP-GD, for one named pair of data sets (Wang et al. 2023).

The pair differs by a record with the loss ½(θ - value)². Given the start θ, the step is μ-Gaussian DP with
μ = min(|value - θ|, clip) / noise, and δ(ε) is at most the mean of those curves over the start.
"""

from itertools import pairwise

from scipy import integrate, stats

from dpaudit.privacy.gaussian import gaussian_delta


def random_start_delta(epsilon: float, value: float, start_std: float, clip: float, noise: float) -> float:
    """δ at this ε, averaged over a start drawn from N(0, start_std²)."""

    def integrand(t: float) -> float:
        mu = min(abs(value - start_std * t), clip) / noise
        return stats.norm.pdf(t) * gaussian_delta(mu, epsilon) if mu > 1e-9 else 0.0

    # Outside these edges the gradient is clipped, or the start all but never falls.
    edges = [min(9.0, max(-9.0, (value + offset) / start_std)) for offset in (-clip, 0, clip)]
    parts = [integrate.quad(integrand, low, high, epsabs=0, epsrel=1e-9) for low, high in pairwise(edges)]
    outside = stats.norm.cdf(edges[0]) + stats.norm.sf(edges[2])
    return float(sum(area + error for area, error in parts) + outside * gaussian_delta(clip / noise, epsilon))
