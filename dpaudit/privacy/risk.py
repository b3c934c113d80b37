"""A ledger as μ, and as an attacker's best odds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dpaudit.privacy.accounting import privacy_curve
from dpaudit.privacy.gaussian import gaussian_mu
from dpaudit.privacy.ledger import Ledger, extra_delta, history_of
from dpaudit.privacy.tradeoff import best_true_positive_rates

_LEAST_DELTA = 1e-10  # μ holds for every δ down to this.


class Risk(NamedTuple):
    """μ covers the Gaussian noise only. The odds also include every entry's own δ."""

    mu: float | None
    advantage: float
    true_positives: list[float]


def risk_of(ledger: Ledger, false_positive_rates: Sequence[float]) -> Risk:
    """The risk of Gaussian entries."""
    pairs = privacy_curve(history_of(ledger), _LEAST_DELTA)
    mu = max(gaussian_mu(epsilon, min(delta, 1 - 1e-15)) for epsilon, delta in pairs if delta >= _LEAST_DELTA)
    extra = extra_delta(ledger)
    pairs = [(epsilon - math.log1p(-extra), delta + extra) for epsilon, delta in pairs]
    return Risk(mu, min(_advantage(*pair) for pair in pairs), best_true_positive_rates(pairs, false_positive_rates))


def risk_of_pair(epsilon: float, delta: float, false_positive_rates: Sequence[float]) -> Risk:
    """What one (ε, δ) proves, where no more is known."""
    return Risk(None, _advantage(epsilon, delta), best_true_positive_rates([(epsilon, delta)], false_positive_rates))


def _advantage(epsilon: float, delta: float) -> float:
    return min(1.0, delta + (1 - delta) * math.tanh(epsilon / 2))
