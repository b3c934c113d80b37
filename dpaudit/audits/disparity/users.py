"""How accuracy is spread across users."""

import numpy as np

from dpaudit.audits.disparity.result import UserSpread
from dpaudit.data.column import Column
from dpaudit.evaluation.examples import Examples


def user_spread(examples: Examples) -> UserSpread:
    """The distribution of each user's own accuracy."""
    users = examples.users
    assert users is not None
    rows = users.counts()
    own = _sorted_accuracies(users, examples.correct)
    tenth = -(-len(own) // 10)
    spread = UserSpread(
        users=len(own),
        median_rows=np.median(rows[rows > 0]),
        mean=own.mean(),
        median=np.median(own),
        tenth_percentile=own[tenth - 1],
        worst_decile=own[:tenth].mean(),
    )
    if examples.baseline is None:
        return spread
    baseline = _sorted_accuracies(users, examples.baseline.correct)
    return spread.replace(baseline_worst_decile=float(baseline[:tenth].mean()))


def _sorted_accuracies(users: Column, correct: np.ndarray) -> np.ndarray:
    rows = users.counts()
    hits = np.bincount(users.codes, correct, len(rows))
    return np.sort(hits[rows > 0] / rows[rows > 0])
