"""Whether the test rows really were held out."""

import numpy as np

from dpaudit import notices
from dpaudit.data.dataset import Dataset
from dpaudit.data.overlap import beyond_chance

_HARMLESS_SHARE = 0.02  # Published data sets hold a few strays, which move no verdict.


def warn_if_trained_on(dataset: Dataset) -> None:
    """Different people can have equal records. The training rows show how often, among themselves."""
    if not len(dataset.train):
        return
    training, counts = np.unique(dataset.train.hashes(), return_counts=True)
    by_chance = float(counts[counts > 1].sum() / counts.sum())
    seen = np.isin(dataset.test.hashes(), training)
    if seen.mean() > by_chance + _HARMLESS_SHARE and beyond_chance(seen, by_chance + _error(by_chance, counts.sum())):
        notices.warn("test-rows-in-training", rows=seen.sum(), total=len(seen))


def _error(rate: float, rows: int) -> float:
    """Two standard errors of that rate. Equal rows come in pairs, so they say half as much."""
    return 2 * (2 * rate * (1 - rate) / rows) ** 0.5
