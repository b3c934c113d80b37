"""From a mechanism's (ε, δ) pairs to what the best possible attack can do."""

from collections.abc import Callable, Iterable

import numpy as np


def best_true_positive_rates(
    pairs: Iterable[tuple[float, float]], false_positive_rates: Iterable[float]
) -> list[float]:
    """Upper bounds for any test of whether one record was used. More pairs give a tighter curve."""
    epsilon, delta = np.array(list(pairs)).T
    growth = np.exp(np.minimum(epsilon, 700))
    return [
        float(min(1.0, (growth * rate + delta).min(), (1 - (1 - delta - rate) / growth).min()))
        for rate in false_positive_rates
    ]


def least_epsilon(delta_of: Callable[[float], float], delta: float, upper: float) -> float:
    """The least ε up to `upper` whose δ is small enough, rounded up."""
    low, high = 0.0, upper
    if delta_of(0.0) <= delta:
        return 0.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if delta_of(middle) <= delta else (middle, high)
    return high
