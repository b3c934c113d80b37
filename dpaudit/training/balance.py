"""--balance: after training, shift each class's logit against its share of the rows.

The shift is -τ ln(share). Bayes' rule gives τ = 1 for honest probabilities, but clipping can double what is needed.
So τ is searched for: it is where mistakes toward commoner classes stop outweighing those toward rarer ones, with
every class counting alike. A row adds at most 1 to each figure that is looked at.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import special

from dpaudit.privacy.ledger import Entry, Ledger
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.encoding.allowance import Look
from dpaudit.training.encoding.learning import one_row_each
from dpaudit.training.engines.choice import choose_chunk
from dpaudit.training.inputs import Inputs

_COUNTS, _SEARCH = "class counts", "class balance"
_COUNTS_SHARE, _SEARCH_SHARE = 0.015, 0.04  # Of μ².
_LOOKS = 6
_TAUS = np.linspace(0, 4, 401)
_USUAL_TAU = {True: 1.5, False: 1.0}  # With and without clipping.
_TAU_SPREAD = 0.6  # How far from that it is expected to be.
# Moving a class's logit by 1 moves about a tenth of its rows across a boundary, give or take most of that.
_ROWS_PER_LOGIT, _SLOPE_ERROR = 0.1, 0.7


def balance_ledger(mu: float) -> Ledger:
    """What balancing costs, out of a whole budget of `mu`."""
    shares = {_COUNTS: (1, _COUNTS_SHARE), _SEARCH: (_LOOKS, _SEARCH_SHARE)}
    return tuple(
        Entry(
            name=name, noise_multiplier=math.sqrt(times / share) / mu, sample_rate=1, steps=times, is_preprocessing=True
        )
        for name, (times, share) in shares.items()
    )


def pays_for_balance(ledger: Ledger) -> bool:
    """Whether these entries hold the looks that balancing takes."""
    return {_COUNTS, _SEARCH} <= {entry.name for entry in ledger}


def balance_classes(inputs: Inputs, ledger: Ledger, randomness: Randomness, by_user: bool, is_clipped: bool) -> None:
    """Give the trained model its shift. The noise is read from `ledger`; without those entries there is none."""
    looks = {entry.name: Look(entry.noise_multiplier, randomness) for entry in ledger}
    rows = one_row_each(inputs.rows, randomness) if by_user else np.arange(len(inputs))
    labels = inputs.rows.y[rows]
    counts = _class_counts(labels, len(inputs.model.spec.layout.classes), looks.get(_COUNTS, Look()))
    commonness = np.log(counts) - np.log(counts).mean()
    weights = (counts.min() / counts)[labels]
    logits = _logits(inputs, rows)
    look = looks.get(_SEARCH, Look())

    def leaning_at(tau: float) -> float:
        predicted = (logits - tau * commonness.astype(np.float32)).argmax(1)
        leaning = weights @ np.sign(commonness[predicted] - commonness[labels])
        return float(look(np.array([leaning]))[0])

    slope = _ROWS_PER_LOGIT * counts.min() * np.abs(commonness).sum()
    tau = _root(leaning_at, slope, look.deviation, _USUAL_TAU[is_clipped])
    inputs.model.set_shift((-tau * commonness).tolist())


def _root(seen_at: Callable[[float], float], slope: float, deviation: float, usual: float) -> float:
    """Where a noisy, falling function crosses zero.

    Plain halving would never recover from one unlucky look, so each look only updates a belief about the root.
    """
    log_belief = -0.5 * ((_TAUS - usual) / _TAU_SPREAD) ** 2
    for _ in range(_LOOKS):
        tau = float(special.softmax(log_belief) @ _TAUS)
        expected = slope * (_TAUS - tau)
        variance = deviation**2 + (_SLOPE_ERROR * expected) ** 2
        log_belief -= 0.5 * ((seen_at(tau) - expected) ** 2 / variance + np.log(variance))
    return float(special.softmax(log_belief) @ _TAUS)


def _class_counts(labels: np.ndarray, classes: int, look: Look) -> np.ndarray:
    """Noisy counts, drawn toward their mean by as much as the noise explains of their spread."""
    counts = look(np.bincount(labels, minlength=classes))
    kept = max(0.0, 1 - look.deviation**2 / max(counts.var(ddof=1), 1e-12))
    counts = counts.mean() + kept * (counts - counts.mean())
    return np.maximum(counts, look.deviation)


@torch.no_grad()
def _logits(inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    network = inputs.model.trainable().eval()
    chunk = choose_chunk(network, inputs.sample()[0])
    parts = [network(inputs.get(rows[start : start + chunk])[0]) for start in range(0, len(rows), chunk)]
    return torch.cat(parts).float().cpu().numpy()
