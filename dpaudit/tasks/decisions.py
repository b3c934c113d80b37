"""From a probability to a decision: which class is the positive one, and where the threshold lies."""

import numpy as np
from scipy import special

from dpaudit.config.run import DecisionOptions
from dpaudit.data.names import Column
from dpaudit.errors import InputError, listing, suggest
from dpaudit.privacy.ledger import Ledger, Query
from dpaudit.tasks.base import Task
from dpaudit.tasks.classes import truth_of

RARE = 0.1  # An outcome with a smaller share of the rows is judged by AUC and calibration.
THRESHOLD = "threshold of the top share"  # Its entry in the ledger.
HALVINGS, _LARGEST_LOGIT = 11, 14.0
_AIMED_ERROR = 0.04  # In the number of rows above the threshold, as a share of that number.


def positive_index(classes: list[str], positive: str | None) -> int | None:
    """The position of the positive class, if there is one."""
    if positive is None:
        return 1 if len(classes) == 2 else None
    index = int(Column.of([positive]).match(classes)[0])
    truths = list(map(truth_of, classes))
    if index < 0 and set(truths) == {0, 1} and truth_of(positive) is not None:
        return truths.index(truth_of(positive))  # Several labels may spell it each their way.
    if index < 0:
        raise InputError(f"--positive names {positive!r}, which is not a class. {suggest(positive, classes)}")
    return index


def positives_for(
    options: DecisionOptions, task: Task, classes: list[str], labels: dict[str, list[str]] | None
) -> list[int]:
    """The index of each label's positive class, if a model of this task can decide as the options say."""
    flag = "--threshold" if options.top_share is None else "--top-share"
    if not task.has_probabilities:
        raise InputError(f"{flag} cuts a probability, and --task {task.name} gives none. Leave it out.")
    if options.threshold is not None and not 0 < options.threshold < 1:
        raise InputError(f"With a model, --threshold is a probability between 0 and 1; got {options.threshold:g}.")
    if not labels and len(classes) != 2:
        raise InputError(f"{flag} needs two classes; there are {listing(classes)}.")
    return [positive_index(pair, options.positive) or 0 for pair in (labels or {"": classes}).values()]


def top_rows(scores: np.ndarray, share: float) -> np.ndarray:
    """Whether each row is among the highest `share`, rounded.

    Rows that tie at the edge are drawn by a fixed lottery, since a file may be sorted by its label or by a group.
    """
    lottery = np.random.default_rng(0).permutation(len(scores))
    is_top = np.zeros(len(scores), bool)
    is_top[np.lexsort((lottery, -scores))[: round(share * len(scores))]] = True
    return is_top


def reserve_threshold(ledger: Ledger, share: float, units: int) -> None:
    """Enter the search of `noisy_threshold` in the ledger."""
    deviation = _AIMED_ERROR * min(share, 1 - share) * units
    ledger.reserve(THRESHOLD, ledger.share_for(deviation, HALVINGS, least=0.02, most=0.15), times=HALVINGS)


def noisy_threshold(probabilities: np.ndarray, weights: np.ndarray, share: float, query: Query) -> float:
    """The probability that this share of the rows reach, by halving. Each unit's `weights` sum to 1."""
    low, high = -_LARGEST_LOGIT, _LARGEST_LOGIT
    for _ in range(3 * HALVINGS if query.is_exact else HALVINGS):
        middle = (low + high) / 2
        # The rows above it, less those wanted. So the number of rows is not needed.
        excess = query.count(weights @ ((probabilities >= special.expit(middle)) - share))
        low, high = (middle, high) if excess > 0 else (low, middle)
    return float(special.expit((low + high) / 2))
