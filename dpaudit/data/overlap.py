"""Rows that two sets share. Different people can have equal records, so some overlap means nothing."""

import math

import numpy as np


def duplicate_rate(held_out: np.ndarray, training: np.ndarray) -> float:
    """The share of held-out rows whose hash equals a training row's. They are known to be other records."""
    return float(np.isin(held_out, training).mean())


def beyond_chance(is_shared: np.ndarray, rate: float) -> bool:
    """Whether more rows are shared than chance duplicates, which occur at `rate`, would explain."""
    rate = min(rate, 1.0)
    expected = len(is_shared) * rate
    spread = math.sqrt(expected * (1 - rate))
    return bool(is_shared.sum() > expected + 3 * spread)
