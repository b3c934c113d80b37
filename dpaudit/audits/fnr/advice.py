"""What would lift a weak slice to the median. The effective ratio goes as a slice's records over σ."""

import math

import numpy as np

from dpaudit.audits.fnr.result import Advice, Signal

_WEAK = 0.8  # Of the median ratio.
_LEAST_ROWS = 10


def advice_for(signals: list[Signal], noise_multiplier: float, measured_gradients: bool) -> list[Advice]:
    """Advice for each slice of one partition that is weak among its peers."""
    signals = [each for each in signals if each.effective_fnr]
    if not signals:
        return []
    ratios = np.array([each.effective_fnr for each in signals], float)
    # A measured clip factor recovers by itself once a slice has enough records to be learnt.
    lasting = ratios / np.array([each.clip_factor for each in signals], float) if measured_gradients else ratios
    median_ratio, median_lasting = float(np.median(ratios)), float(np.median(lasting))
    advice = []
    for signal, ratio, own in zip(signals, ratios, lasting, strict=True):
        if ratio < _WEAK * median_ratio and own < median_lasting and signal.n >= _LEAST_ROWS:
            sigma = noise_multiplier * ratio / median_ratio
            added = math.ceil(signal.n * (median_lasting / own - 1))
            advice.append(Advice(**signal.key(), target=median_ratio, sigma=sigma, added_records=added))
    return advice
