"""Observed over expected: whether an outcome comes about as often as the probabilities say.

The calibration error is in points, so for an outcome of 2% it is small even when the model is out by half.
"""

import math

import numpy as np
from scipy import special

from dpaudit import stats
from dpaudit.evaluation.examples import Examples
from dpaudit.record import Interval

_LEAST_EXPECTED = 1e-6  # Cases. It keeps the ratio finite where the model rules an outcome out.


def observed_over_expected(
    examples: Examples, rows: np.ndarray, outcome: int, tail: float = stats.TAIL
) -> tuple[float, Interval]:
    """Among these rows, those of class `outcome` over the sum of its probabilities. Several runs give their mean."""
    happened = examples.label[rows] == outcome
    users = None if examples.users is None else examples.users.codes[rows]
    by_run = np.array(
        [
            _of_run(happened, run.scores[rows, outcome].astype(float), users, examples.times, tail)
            for run in examples.runs
            if run.scores is not None
        ]
    )
    value, low, high = by_run.mean(0)
    if len(by_run) > 1:
        low, high = stats.widen_for_runs((low, high), by_run[:, 0], 0, tail, math.inf)
    return float(value), (float(low), float(high))


def _of_run(
    happened: np.ndarray, probability: np.ndarray, users: np.ndarray | None, times: float, tail: float
) -> tuple[float, float, float]:
    """Poisson's exact limits, for as many cases as would give the variance that the rows or users show."""
    observed, expected = happened.sum(), max(probability.sum(), _LEAST_EXPECTED)
    residuals = happened - observed / expected * probability
    variance, rows_each = residuals @ residuals, 1.0
    if users is not None:
        owner = np.unique(users, return_inverse=True)[1]
        variance = max(variance, np.square(np.bincount(owner, residuals)).sum())
        rows_each = np.square(np.bincount(owner)).sum() / len(users)
    # One more case that nothing foretold, so that a sample without any is not called certain.
    weight = (variance + rows_each**2) / (observed + rows_each) / times
    low = weight * special.gammaincinv(observed / weight, tail) if observed else 0.0
    high = weight * special.gammaincinv(observed / weight + 1, 1 - tail)
    return observed / expected, low / expected, high / expected
