"""A metric is a function of the per-example table. `estimate` slices any of them, and gives its interval.

found = estimate(accuracy(examples), partitions.classes)
found.values, found.limits()  # Each class's accuracy, and the two ends of each interval.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dpaudit import stats
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import Partition


@dataclass(frozen=True)
class Metric:
    """The mean of `values` over the rows that count.

    A rate's values are 0 or 1, and a difference's are -1, 0 or 1. A plain mean has no interval.
    """

    values: np.ndarray
    form: Literal["rate", "difference", "mean"]
    counted: np.ndarray | None = None  # Every row, by default.
    rows_needed: str = "test rows"  # What a slice lacks if none of its rows counts.
    lower_is_better: bool = False


def accuracy(examples: Examples) -> Metric:
    """The share of rows that the model gets right."""
    return Metric(examples.correct, "rate")


def privacy_cost(examples: Examples) -> Metric:
    """The baseline's accuracy minus the model's, row by row."""
    assert examples.baseline is not None
    return Metric(examples.baseline.correct.astype(np.int8) - examples.correct, "difference", lower_is_better=True)


def selection_rate(examples: Examples, positive: int) -> Metric:
    """The share of rows that are predicted positive."""
    return Metric(examples.prediction == positive, "rate")


def true_positive_rate(examples: Examples, positive: int) -> Metric:
    """The share of positive rows that are predicted positive."""
    return Metric(examples.prediction == positive, "rate", examples.label == positive, "positive test rows")


def false_positive_rate(examples: Examples, positive: int) -> Metric:
    """The share of negative rows that are predicted positive."""
    selected, is_negative = examples.prediction == positive, examples.label != positive
    return Metric(selected, "rate", is_negative, "negative test rows", lower_is_better=True)


@dataclass(frozen=True)
class Estimates:
    """A metric in each slice. Where `n` is zero, the figures mean nothing."""

    metric: Metric
    n: np.ndarray
    gains: np.ndarray  # The sum of the positive values.
    losses: np.ndarray  # The sum of the negative ones, negated.

    @property
    def values(self) -> np.ndarray:
        """The metric itself."""
        return (self.gains - self.losses) / np.maximum(self.n, 1)

    def limits(self, tail: float = stats.TAIL) -> stats.Limits:
        """The ends of each slice's interval."""
        n = np.maximum(self.n, 1)
        if self.metric.form == "difference":
            return stats.paired_limits(self.gains, self.losses, n, tail)
        assert self.metric.form == "rate"
        return stats.proportion_limits(self.gains, n, tail)


def estimate(metric: Metric, partition: Partition) -> Estimates:
    """The metric in each slice of a partition."""
    values = metric.values if metric.counted is None else metric.values * metric.counted
    gains = partition.count(np.maximum(values, 0))
    losses = gains - partition.count(values)
    return Estimates(metric, partition.count(metric.counted).astype(int), gains, losses)


def clearly_worse(first: Examples, second: Examples) -> bool:
    """Whether the first model is right on fewer of the same rows than chance would explain."""
    low, high = estimate(privacy_cost(first.beside(second)), Partition.whole(len(first))).limits()
    return stats.clearly_above((low[0], high[0]), 0)
