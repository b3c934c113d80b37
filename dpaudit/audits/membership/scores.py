"""The membership attacks. Each turns confidences into scores; a higher score means "member".

A confidence is ln(p / (1 - p)) for the true label's probability p. No reference model saw any of these rows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

RMIA_A = 0.3


@dataclass(frozen=True)
class Confidences:
    """What the attacks may use: the target's and the other models' confidence in each row."""

    label: np.ndarray
    is_population: np.ndarray
    target: np.ndarray  # (rows,)
    references: np.ndarray  # (models, rows)
    distilled: np.ndarray


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The share of `others` below each value, rising smoothly between and beyond them so that nothing ties."""
    ordered = np.unique(others)
    shares = np.searchsorted(np.sort(others), ordered, "right") / len(others)
    return np.interp(values, ordered, shares) + 1e-9 * np.arctan(values - np.clip(values, ordered[0], ordered[-1]))


def population(c: Confidences) -> np.ndarray:
    """P (Ye et al. 2022): the loss, against the target's losses on population rows."""
    return _share_below(c.target, c.target[c.is_population])


def shadow(c: Confidences) -> np.ndarray:
    """S: the loss, against shadow models' losses on population rows of the same class."""
    scores = np.empty(len(c.target))
    for label in np.unique(c.label):
        rows = c.label == label
        peers = rows & c.is_population if (rows & c.is_population).any() else c.is_population
        scores[rows] = _share_below(c.target[rows], c.references[:, peers].ravel())
    return scores


def _standardised(target: np.ndarray, models: np.ndarray, pooled: bool) -> np.ndarray:
    """A normal fit for each record. Its tail probability rises with this, and would round to 1."""
    variance = models.var(0, ddof=1) if len(models) > 1 else np.ones(len(target))
    shared = variance.mean() + 1e-12
    # A record's own variance from a few models can be near zero by luck, so it gets one model's worth of the rest.
    variance = shared if pooled else ((len(models) - 1) * variance + shared) / len(models)
    return (target - models.mean(0)) / np.sqrt(variance)


def rmia(c: Confidences) -> np.ndarray:
    """RMIA (Zarifzadeh et al. 2024): the record's likelihood ratio, against those of population rows."""
    typical = (1 + RMIA_A) / 2 * special.expit(c.references).mean(0) + (1 - RMIA_A) / 2
    ratio = special.log_expit(c.target) - np.log(typical)
    return _share_below(ratio, ratio[c.is_population])


ATTACKS: dict[str, Callable[[Confidences], np.ndarray]] = {
    "RMIA": rmia,
    "LiRA": lambda c: _standardised(c.target, c.references, pooled=True),
    "P": population,
    "S": shadow,
    "R": lambda c: _standardised(c.target, c.references, pooled=False),
    "D": lambda c: _standardised(c.target, c.distilled, pooled=False),
}
