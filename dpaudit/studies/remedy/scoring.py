"""A goal's figure for one run, and whether a difference in it is beyond chance."""

from dataclasses import dataclass

import numpy as np

from dpaudit import stats
from dpaudit.audits.repair.result import Goal
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import Partition, partitions_of
from dpaudit.evaluation.worst import HEADLINE_ROWS
from dpaudit.record import Interval

_DRAWS = 1000
_LEAST_VALIDATION_ROWS = 5
_PRIOR_ROWS = 4


@dataclass(frozen=True)
class Judge:
    """Scores runs on one set of rows. A run is given as a value for each row, from `values_of`.

    Validation slices are small, so a `smooth` judge draws each toward the others, and weighs the worst by a half,
    the next by a quarter, and so on. One slice's luck then does not pick the winner.
    """

    goal: Goal
    partitions: list[Partition]
    kept: np.ndarray  # Which of all the partitions' slices count.
    units: np.ndarray  # Each row's user, or the row itself.
    smooth: bool

    @classmethod
    def of(cls, goal: Goal, examples: Examples, smooth: bool) -> "Judge":
        """The judge of any table on the same rows as this one."""
        every = partitions_of(examples)
        partitions = [every.classes, *every.groups.values(), *every.cells.values()]
        if goal == "robustness":
            partitions = [Partition.whole(len(examples))]
        counts = np.concatenate([partition.count() for partition in partitions])
        kept = counts >= (_LEAST_VALIDATION_ROWS if smooth else HEADLINE_ROWS)
        units = np.arange(len(examples)) if examples.users is None else examples.users.codes
        return cls(
            goal, partitions, kept if kept.any() else counts > 0, np.unique(units, return_inverse=True)[1], smooth
        )

    def score(self, values: np.ndarray, weights: np.ndarray | None = None) -> float:
        """The goal's figure, with the rows counted so many times each. Higher is better."""
        weights = np.ones(len(values)) if weights is None else weights
        rows = np.concatenate([partition.count(weights) for partition in self.partitions])[self.kept]
        sums = np.concatenate([partition.count(weights * values) for partition in self.partitions])[self.kept]
        means = sums / rows
        shares = np.eye(1, len(means))[0]
        if self.smooth:
            means = (sums + _PRIOR_ROWS * means.mean()) / (rows + _PRIOR_ROWS)
            shares = 0.5 ** np.arange(len(means))
        ranked = np.sort(means)
        lowest = float(np.average(ranked, weights=shares))
        if self.goal == "cost-gap":
            return lowest - float(np.average(ranked[::-1], weights=shares))
        return lowest

    def gain(self, before: np.ndarray, after: np.ndarray, comparisons: int = 1) -> tuple[float, Interval]:
        """The rise in the score, with an interval from a Bayesian bootstrap of the rows or users."""
        rng = np.random.default_rng(0)
        draws = []
        for _ in range(_DRAWS):
            weights = rng.standard_exponential(self.units.max() + 1)[self.units]
            draws.append(self.score(after, weights) - self.score(before, weights))
        tail = stats.TAIL / comparisons
        low, high = np.quantile(draws, [tail, 1 - tail]).tolist()
        gain = self.score(after) - self.score(before)
        return gain, (min(low, gain), max(high, gain))


def values_of(goal: Goal, clean: np.ndarray, twin: np.ndarray | None, attacked: np.ndarray | None) -> np.ndarray:
    """What each row adds to a goal, from whether the model, its twin and the attacked model got it right."""
    if goal == "cost-gap":
        assert twin is not None
        return clean.astype(float) - twin
    if goal == "robustness":
        assert attacked is not None
        return attacked.astype(float)
    return clean.astype(float)
