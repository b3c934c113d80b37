"""Privacy as a test of whether one record was used, in both directions.

A mechanism's (ε, δ) pairs bound what the best possible attack can do. A real attack's guesses bound ε from below.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from dpaudit.privacy.accounting import History, gaussian_mu, privacy_curve
from dpaudit.privacy.ledger import Entries, extra_delta, history_of

_LEAST_DELTA = 1e-10  # μ holds for every δ down to this.

Curve = Callable[[float], float]  # From a true-positive rate to the least false-positive rate that a claim allows.


class Risk(NamedTuple):
    """μ covers the Gaussian noise only. The odds also include every entry's own δ."""

    mu: float | None
    advantage: float
    true_positives: list[float]


def risk_of(ledger: Entries, false_positive_rates: Sequence[float]) -> Risk:
    """The risk of Gaussian entries."""
    pairs = privacy_curve(history_of(ledger), _LEAST_DELTA)
    mu = max(gaussian_mu(epsilon, min(delta, 1 - 1e-15)) for epsilon, delta in pairs if delta >= _LEAST_DELTA)
    extra = extra_delta(ledger)
    pairs = [(epsilon - math.log1p(-extra), delta + extra) for epsilon, delta in pairs]
    return Risk(mu, min(_advantage(*pair) for pair in pairs), best_true_positive_rates(pairs, false_positive_rates))


@lru_cache(maxsize=512)
def dominating_mu(history: History, tail: float) -> float:
    """A μ for which these steps are μ-Gaussian DP, but for a chance of `tail` that they give a record away.

    At every false-positive rate, no test then has more power than `tail` plus (1 - `tail`) times the Gaussian's.
    """
    unsampled = math.sqrt(sum(steps / z**2 for z, _, steps in history))
    growth, delta = _growth_and_delta(privacy_curve(history, tail / 2, dense_to=math.inf))
    # Rates are taken as normal quantiles, from one so low that the power there is within the tail.
    lowest = special.ndtri(tail / 4 / growth.max())
    if not lowest > -37:
        return unsampled
    quantiles = np.linspace(lowest, 0, 20_000)
    rates = special.ndtr(quantiles)
    power = (np.outer(rates, growth) + delta).min(1)
    # Both curves are symmetric, so the half up to their diagonal decides. Power rises with the rate, so it is enough
    # to hold the power at each rate to the Gaussian's at the rate before.
    is_in_half = (rates + power <= 1)[:-1]
    needed = special.ndtri(np.clip((power[1:] - tail) / (1 - tail), 0, 1)) - quantiles[:-1]
    return min(unsampled, float(needed[is_in_half].max(initial=0.0)))


def risk_of_pair(epsilon: float, delta: float, false_positive_rates: Sequence[float]) -> Risk:
    """What one (ε, δ) proves, where no more is known."""
    return Risk(None, _advantage(epsilon, delta), best_true_positive_rates([(epsilon, delta)], false_positive_rates))


def _advantage(epsilon: float, delta: float) -> float:
    return min(1.0, delta + (1 - delta) * math.tanh(epsilon / 2))


def best_true_positive_rates(
    pairs: Iterable[tuple[float, float]], false_positive_rates: Iterable[float]
) -> list[float]:
    """Upper bounds for any test of whether one record was used. More pairs give a tighter curve."""
    growth, delta = _growth_and_delta(pairs)
    return [
        float(min(1.0, (growth * rate + delta).min(), (1 - (1 - delta - rate) / growth).min()))
        for rate in false_positive_rates
    ]


def curve_of(pairs: Iterable[tuple[float, float]]) -> Curve:
    """The trade-off curve of a mechanism for which all of these (ε, δ) hold."""
    growth, delta = _growth_and_delta(pairs)
    return lambda rate: float(max(0.0, ((rate - delta) / growth).max(), (1 - delta - growth * (1 - rate)).max()))


def _gaussian_curve(mu: float) -> Curve:
    return lambda rate: float(special.ndtr(special.ndtri(rate) - mu))


def _growth_and_delta(pairs: Iterable[tuple[float, float]]) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's e^ε, short of overflow, and its δ."""
    epsilon, delta = np.array(list(pairs)).T
    return np.exp(np.minimum(epsilon, 700)), delta


def least_epsilon(delta_of: Callable[[float], float], delta: float, upper: float) -> float:
    """The least ε up to `upper` whose δ is small enough, rounded up."""
    if delta_of(0.0) <= delta:
        return 0.0
    return _bisect(lambda epsilon: not delta_of(epsilon) <= delta, upper, halvings=40)[1]


class LowerBound(NamedTuple):
    """A lower bound on ε, and the guesses behind it."""

    epsilon: float
    guesses: int
    right: int
    strategies: int


def best_bound(scores: np.ndarray, included: np.ndarray, delta: float, significance: float = 0.05) -> LowerBound:
    """The best bound from `tally_guesses`, with the significance shared among its ways (Bonferroni)."""
    tallies = tally_guesses(scores, included)
    bounds = [epsilon_lower_bound(len(scores), *tally, delta, significance / len(tallies)) for tally in tallies]
    return max(LowerBound(bound, *tally, len(tallies)) for bound, tally in zip(bounds, tallies, strict=True))


def tally_guesses(scores: np.ndarray, included: np.ndarray) -> list[tuple[int, int]]:
    """The guesses and the right ones, for each of a few fixed ways to guess from the scores."""
    m = len(scores)
    ranked = included[np.argsort(-scores, kind="stable")]
    # How many of the highest scores to call in, and of the lowest to call out.
    shares = ((0.02, 0), (0.08, 0), (0.02, 0.02), (0.08, 0.08), (0.25, 0.25), (0.5, 0.5))
    strategies = sorted({(int(top * m), int(bottom * m)) for top, bottom in shares})
    return [(top + bottom, int(ranked[:top].sum() + (~ranked[m - bottom :]).sum())) for top, bottom in strategies]


def epsilon_lower_bound(canaries: int, guesses: int, right: int, delta: float, significance: float = 0.05) -> float:
    """The largest ε that these guesses rule out (Steinke, Nasr and Jagielski 2023).

    Each canary is included by a fair coin, and an auditor guesses some of the coins. 75 right guesses of 100 give
    ε ≥ 0.702 at 95% confidence.
    """

    def is_ruled_out(epsilon: float) -> bool:
        return _p_value(canaries, guesses, right, epsilon, delta) < significance

    return _bisect(is_ruled_out, upper=32.0, halvings=30)[0]


def _p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """A bound on the chance of this many right guesses, if training is (ε, δ)-private."""
    at_least = stats.binom.sf(np.arange(right, -1, -1) - 1, guesses, special.expit(epsilon))
    slack = ((at_least[1:] - at_least[0]) / np.arange(1, right + 1)).max(initial=0.0)
    return float(min(1.0, at_least[0] + 2 * canaries * delta * slack))


def mu_lower_bound(canaries: int, guesses: int, right: int, significance: float) -> float:
    """The largest μ that these guesses rule out. Of 100 canaries, 75 right of 100 give μ ≥ 0.404 at 95% confidence.

    That bounds μ and not ε: a mechanism whose curve is not Gaussian can have a large μ at a small ε.
    """

    def is_ruled_out(mu: float) -> bool:
        return refutes(_gaussian_curve(mu), canaries, guesses, right, significance)

    return _bisect(is_ruled_out, upper=16.0, halvings=24)[0]


def refutes(curve: Curve, canaries: int, guesses: int, right: int, significance: float) -> bool:
    """Whether a mechanism on this curve would give so many right guesses with a chance below `significance`.

    It tests the whole trade-off curve with one training run (Mahloujifar, Melis and Chaudhuri 2024).
    """
    hits, misses = significance * right / canaries, significance * (guesses - right) / canaries
    for count in range(right - 1, -1, -1):
        needed = curve(hits)
        if needed <= misses:
            break  # Nothing changes from here on.
        hits, misses = min(1.0, hits + (needed - misses) * count / (guesses - count)), needed
        if hits + misses > guesses / canaries:
            return True
    return hits + misses > guesses / canaries


def _bisect(holds: Callable[[float], bool], upper: float, halvings: int) -> tuple[float, float]:
    """Both sides of the point up to which `holds` does. SciPy's root could be on either, and a bound needs one."""
    low, high = 0.0, upper
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low, high
