"""How accuracy is spread across users."""

import numpy as np

from dpaudit.evaluation.examples import Examples
from dpaudit.record import Record


class UserSpread(Record):
    """Each user counts once. With few rows a user, part of the spread is sampling noise. No user is named."""

    users: int
    median_rows: float
    mean: float
    median: float
    tenth_percentile: float
    worst_decile: float  # The mean accuracy of the worst tenth of users.
    baseline_worst_decile: float | None = None


def user_spread(examples: Examples) -> UserSpread:
    users = examples.users
    assert users is not None
    rows = users.counts()

    def accuracies(correct: np.ndarray) -> np.ndarray:
        return np.sort(np.bincount(users.codes, correct, len(rows))[rows > 0] / rows[rows > 0])

    own = accuracies(examples.correct)
    tenth = -(-len(own) // 10)
    spread = UserSpread(
        users=len(own),
        median_rows=np.median(rows[rows > 0]),
        mean=own.mean(),
        median=np.median(own),
        tenth_percentile=own[tenth - 1],
        worst_decile=own[:tenth].mean(),
    )
    if examples.baseline_correct is None:
        return spread
    return spread.model_copy(
        update={"baseline_worst_decile": float(accuracies(examples.baseline_correct)[:tenth].mean())}
    )
