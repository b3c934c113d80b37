"""Testing a whole trade-off curve with one training run (Mahloujifar, Melis and Chaudhuri 2024).

Of 100 canaries, 75 right guesses out of 100 give μ ≥ 0.404 at 95% confidence. That bounds μ and not ε: a
mechanism whose curve is not Gaussian can have a large μ at a small ε. So a claim is judged by its own curve.
"""

from collections.abc import Callable, Iterable

import numpy as np
from scipy import special

Curve = Callable[[float], float]  # From a true-positive rate to the least false-positive rate that a claim allows.


def refutes(curve: Curve, canaries: int, guesses: int, right: int, risk: float) -> bool:
    """Whether a mechanism on this curve would give so many right guesses with a chance below `risk`."""
    hits, misses = risk * right / canaries, risk * (guesses - right) / canaries
    for count in range(right - 1, -1, -1):
        needed = curve(hits)
        if needed <= misses:
            break  # Nothing changes from here on.
        hits, misses = min(1.0, hits + (needed - misses) * count / (guesses - count)), needed
        if hits + misses > guesses / canaries:
            return True
    return hits + misses > guesses / canaries


def gaussian_curve(mu: float) -> Curve:
    """That of μ-Gaussian privacy."""
    return lambda rate: float(special.ndtr(special.ndtri(rate) - mu))


def curve_of(pairs: Iterable[tuple[float, float]]) -> Curve:
    """That of a mechanism for which all of these (ε, δ) hold."""
    epsilon, delta = np.array(list(pairs)).T
    growth = np.exp(np.minimum(epsilon, 700))
    return lambda rate: float(max(0.0, ((rate - delta) / growth).max(), (1 - delta - growth * (1 - rate)).max()))


def mu_lower_bound(canaries: int, guesses: int, right: int, risk: float) -> float:
    """The largest μ that these guesses rule out."""
    low, high = 0.0, 16.0
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if refutes(gaussian_curve(middle), canaries, guesses, right, risk) else (low, middle)
    return low
