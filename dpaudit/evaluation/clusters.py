"""Rows of one user resemble each other, so they say less than as many independent rows would."""

import numpy as np
from scipy import special

from dpaudit import stats

# The squared deviation of each row of one imagined user, who stands for those too rare to have been sampled.
_UNSEEN_DEVIATION = 0.5


def design_effects(values: np.ndarray, users: np.ndarray, slices: np.ndarray, count: int) -> np.ndarray:
    """By what factor users inflate the variance of the mean of `values`, in each of `count` slices.

    It runs from 1, for independent rows, to a typical user's number of rows, when each user's rows all agree.
    """
    values = values.astype(float)
    pairs, pair_of_row = np.unique(users.astype(np.int64) * count + slices, return_inverse=True)
    slice_of_pair = pairs % count
    n = np.maximum(np.bincount(slices, minlength=count), 1)
    deviations = values - (np.bincount(slices, values, count) / n)[slices]
    by_rows = np.bincount(slices, deviations**2, count)
    by_users = np.bincount(slice_of_pair, np.bincount(pair_of_row, deviations) ** 2, count)
    largest = np.maximum(np.bincount(slice_of_pair, np.bincount(pair_of_row) ** 2, count) / n, 1)
    effect = (by_users + _UNSEEN_DEVIATION * largest**2) / (by_rows + _UNSEEN_DEVIATION * largest)
    # Few users give a rough variance, which Student's t allows for. Users of unequal size count as fewer.
    freedom = np.maximum(n / largest - 1, 0.5)
    roughness = (1 + 1 / freedom) * (special.stdtrit(freedom, stats.TAIL) / special.ndtri(stats.TAIL)) ** 2
    return np.clip(effect * roughness, 1, largest)


def design_effect(values: np.ndarray, users: np.ndarray | None) -> float:
    """The same for one set of rows, whose values lie between 0 and 1."""
    if users is None:
        return 1.0
    return float(design_effects(values, users, np.zeros(len(values), int), 1)[0])


def straddle(users: np.ndarray, slices: np.ndarray) -> bool:
    """Whether some user has rows in more than one slice."""
    last_slice = np.zeros(users.max(initial=0) + 1, int)
    last_slice[users] = slices
    return bool((last_slice[users] != slices).any())
