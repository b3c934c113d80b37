"""What would lift a weak slice to the median. The effective ratio goes as a slice's records over σ.

Only what a benchmark has shown to help is advised: records for a rare class, and records or less noise for a
planted weak feature.
"""

import math

import numpy as np

from dpaudit.audits.fnr.result import Advice, Signal
from dpaudit.privacy.ledger import spent_by
from dpaudit.privacy.statement import Privacy

_WEAK = 0.8  # Of the median ratio.
_RARE = 0.5  # Of the median share.
_LEAST_ROWS = 10
_USELESS_EPSILON = 10.0


def advice_for(signals: list[Signal], privacy: Privacy, noise_multiplier: float, is_planted: bool) -> list[Advice]:
    """Advice for the three weakest slices of one partition. Without a known ε there is none."""
    signals = [each for each in signals if each.effective_fnr]
    if not signals or privacy.epsilon is None or noise_multiplier != privacy.noise_multiplier:
        return []
    ratios = np.array([each.effective_fnr for each in signals], float)
    # A measured clip factor recovers by itself once a slice has enough records to be learnt.
    lasting = ratios if is_planted else ratios / np.array([each.clip_factor for each in signals], float)
    median_ratio, median_lasting = float(np.median(ratios)), float(np.median(lasting))
    most_share = math.inf if is_planted else _RARE * np.median([each.share for each in signals])
    advice = []
    for index in np.argsort(ratios)[:3]:
        signal, ratio, own = signals[index], ratios[index], lasting[index]
        if (
            ratio < _WEAK * median_ratio
            and own < median_lasting
            and signal.n >= _LEAST_ROWS
            and signal.share < most_share
        ):
            added = math.ceil(signal.n * (median_lasting / own - 1))
            each = Advice(**signal.key(), target=median_ratio, added_records=added, epsilon=privacy.epsilon, sigma=None)
            advice.append(_with_sigma(each, noise_multiplier * ratio / median_ratio, privacy) if is_planted else each)
    return advice


def _with_sigma(advice: Advice, sigma: float, privacy: Privacy) -> Advice:
    if not privacy.history or not privacy.ledger or privacy.delta is None or privacy.stages:
        return advice
    *others, last = privacy.ledger
    epsilon = spent_by((*others, last.replace(noise_multiplier=sigma)), privacy.delta).epsilon
    return advice.replace(sigma=sigma, sigma_epsilon=epsilon) if epsilon <= _USELESS_EPSILON else advice
