"""Gaps between the best and the worst slice."""

from collections.abc import Callable

import numpy as np

from dpaudit import stats
from dpaudit.errors import listing
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import Partition
from dpaudit.evaluation.slices import binary_rates, paired_counts
from dpaudit.record import Interval, Record


class Gap(Record):
    """With a `reason`, some slices had no rows to measure: the true gap may be wider, so no gate passes it."""

    value: float | None
    ci: Interval | None
    best: str | None
    worst: str | None
    reason: str | None = None


def _gap(
    names: list[str],
    n: np.ndarray,
    values: np.ndarray,
    limits: Callable[[float], stats.Limits],
    lacking: str = "test rows",
    lower_is_better: bool = False,
) -> Gap:
    """`values` and `limits` cover only the slices where `n` is above zero."""
    present = [name for name, count in zip(names, n, strict=True) if count]
    absent = [name for name, count in zip(names, n, strict=True) if not count]
    if len(present) < 2:
        return Gap(value=None, ci=None, best=None, worst=None, reason=f"fewer than two slices have {lacking}")
    order = np.argsort(-values if lower_is_better else values, kind="stable")
    gap = Gap(
        value=float(values.max() - values.min()),
        ci=stats.gap_interval(values, limits),
        best=present[order[-1]],
        worst=present[order[0]],
    )
    return gap.model_copy(update={"reason": f"no {lacking} for {listing(absent, 3)}"}) if absent else gap


def rate_gap(
    partition: Partition,
    hit: np.ndarray,
    counted: np.ndarray | None = None,
    lacking: str = "test rows",
    lower_is_better: bool = False,
    comparisons: int = 1,
) -> Gap:
    n = partition.count(counted)
    k, total = partition.count(hit)[n > 0], n[n > 0]

    def limits(tail: float) -> stats.Limits:
        return stats.proportion_limits(k, total, tail / comparisons)

    return _gap(partition.names(), n, k / total, limits, lacking, lower_is_better)


def cost_gap(examples: Examples, partition: Partition) -> Gap:
    """The gap in the cost of privacy. The worst slice is the one that pays most."""
    n = partition.count()
    lost, won = (count[n > 0] for count in paired_counts(examples, partition))

    def limits(tail: float) -> stats.Limits:
        return stats.paired_limits(lost, won, n[n > 0], tail)

    return _gap(partition.names(), n, (lost - won) / n[n > 0], limits, lower_is_better=True)


def parity_gap(examples: Examples, partition: Partition, positive: int) -> Gap:
    return rate_gap(partition, examples.prediction == positive)


def odds_gap(examples: Examples, partition: Partition, positive: int) -> Gap:
    """Equalised odds: the larger of the gaps in true-positive and false-positive rate."""
    rates = binary_rates(examples, positive)
    both = [
        rate_gap(partition, *rates["true_positive_rate"], "positive test rows", False, comparisons=2),
        rate_gap(partition, *rates["false_positive_rate"], "negative test rows", True, comparisons=2),
    ]
    if undefined := [gap for gap in both if gap.value is None]:
        return undefined[0]
    intervals = np.array([gap.ci for gap in both])
    changes: dict[str, object] = {"ci": tuple(intervals.max(0).tolist())}
    if reasons := [gap.reason for gap in both if gap.reason]:
        changes["reason"] = "; ".join(reasons)
    return max(both, key=lambda gap: gap.value or 0.0).model_copy(update=changes)
