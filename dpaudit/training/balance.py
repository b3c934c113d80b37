"""--balance: after training, shift each class's logit against its share of the rows.

The shift is -τ ln(share). Bayes' rule gives τ = 1 for honest probabilities, but clipping can double what is needed.
So τ is searched for: it is where mistakes toward commoner classes stop outweighing those toward rarer ones, with
every class counting alike. A unit adds at most 1 to each figure that is looked at.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from dpaudit.privacy.looks import Allowance, Look

BALANCE = "class balance"
_COUNTS_SHARE, _SEARCH_SHARE = 0.015, 0.04  # Of μ².
LOOKS = 6
_TAUS = np.linspace(0, 4, 801)[:, None]
# Where τ is expected to be, and how far from there, if the probabilities are honest and if they are not.
HONEST, CLIPPED = (1.0, 0.25), (1.5, 0.6)
# The share of a class's rows that moving its logit by 1 takes across a boundary. A weak model's all lie close to it.
_ROWS_PER_LOGIT = np.geomspace(0.05, 10, 24)[None, :]
_SLOPE_ERROR = 0.3


def count_classes(labels: np.ndarray, weights: np.ndarray, classes: int, allowance: Allowance | None) -> np.ndarray:
    """Noisy counts, drawn toward their mean by as much as the noise explains of their spread."""
    look = allowance.look("class counts", _COUNTS_SHARE) if allowance else Look()
    counts = look(np.bincount(labels, weights, classes))
    kept = max(0.0, 1 - look.deviation**2 / max(counts.var(ddof=1), 1e-12))
    counts = counts.mean() + kept * (counts - counts.mean())
    return np.maximum(counts, look.deviation)


def allow_balance(allowance: Allowance) -> None:
    """Enter the search's looks in the ledger."""
    allowance.look(BALANCE, _SEARCH_SHARE, times=LOOKS)


def balancing_shift(
    logits: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    look: Look,
    usual: tuple[float, float],
) -> np.ndarray:
    """What to add to each class's logit. Each unit's `weights` sum to 1."""
    commonness = np.log(counts) - np.log(counts).mean()
    weights = weights * (counts.min() / counts)[labels]

    def leaning_at(tau: float) -> float:
        predicted = (logits - tau * commonness).argmax(1)
        leaning = weights @ np.sign(commonness[predicted] - commonness[labels])
        return float(look(np.array([leaning]))[0])

    most = counts.min() * max(1, (commonness < 0).sum())  # The leaning when all the rarer classes' rows are missed.
    slopes = _ROWS_PER_LOGIT * counts.min() * np.abs(commonness).sum()
    return -_root(leaning_at, slopes, most, look.deviation, usual) * commonness


def _root(
    seen_at: Callable[[float], float], slopes: np.ndarray, most: float, deviation: float, usual: tuple[float, float]
) -> float:
    """Where a noisy function crosses zero, falling from `most` to minus that at one of these `slopes`.

    Plain halving would never recover from one unlucky look, so each look only updates a belief about root and slope.
    """
    log_belief = -0.5 * ((_TAUS - usual[0]) / usual[1]) ** 2 - 0.5 * np.log(_ROWS_PER_LOGIT)
    for _ in range(LOOKS):
        tau = float((special.softmax(log_belief) * _TAUS).sum())
        expected = most * np.tanh(slopes * (_TAUS - tau) / most)
        variance = deviation**2 + (_SLOPE_ERROR * expected) ** 2
        seen = np.clip(seen_at(tau), -most - 2 * deviation, most + 2 * deviation)
        log_belief -= 0.5 * ((seen - expected) ** 2 / variance + np.log(variance))
    return float((special.softmax(log_belief) * _TAUS).sum())
