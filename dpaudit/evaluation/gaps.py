"""Gaps between the best and the worst slice, in any metric."""

import numpy as np

from dpaudit import stats
from dpaudit.errors import listing
from dpaudit.evaluation import metrics
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.metrics import Estimates, Metric, estimate
from dpaudit.evaluation.partitions import Partition
from dpaudit.record import Interval, Record


class Gap(Record):
    """With a `reason`, some slices had no rows to measure: the true gap may be wider, so no gate passes it."""

    value: float | None
    ci: Interval | None
    best: str | None
    worst: str | None
    reason: str | None = None


def gap(metric: Metric, partition: Partition, comparisons: int = 1) -> Gap:
    """The metric's widest difference between slices. `comparisons` counts the gaps that share one interval's risk."""
    return _widest(metric, partition, comparisons)


def ratio(metric: Metric, partition: Partition) -> Gap:
    """The lowest slice's rate over the highest's, which is a gap between their logarithms."""
    if not (metric.values if metric.counted is None else metric.values[metric.counted]).any():
        return Gap(value=None, ci=None, best=None, worst=None, reason="the rate is zero in every slice")
    found = _widest(metric, partition, 1, as_ratio=True)
    if found.value is None or found.ci is None:
        return found
    value, high, low = np.exp(-np.array([found.value, *found.ci])).round(10).tolist()
    return found.replace(value=value, ci=(low, high))


def _widest(metric: Metric, partition: Partition, comparisons: int, as_ratio: bool = False) -> Gap:
    def scaled(values: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(values, 1e-12)) if as_ratio else values

    found = estimate(metric, partition)
    is_kept = np.isin(np.arange(len(found.n)), partition.left_out, invert=True)
    names, has_rows = np.array(partition.names(), object), (found.n > 0) & is_kept
    if has_rows.sum() < 2:
        return Gap(
            value=None, ci=None, best=None, worst=None, reason=f"fewer than two slices have {metric.rows_needed}"
        )

    def interval(of: Estimates) -> Interval:
        def limits(tail: float) -> stats.Limits:
            low, high = (of.limits if as_ratio else of.limits_for_rows)(tail / comparisons)
            return scaled(low[has_rows]), scaled(high[has_rows])

        # A run's rate can be zero, which has no logarithm. So for a ratio, each slice's limits hold the runs' spread.
        by_run = None if as_ratio or of.by_run is None else of.by_run[:, has_rows]
        low, high = stats.gap_interval(scaled(of.values[has_rows]), limits, not of.slices_share_users, by_run)
        return low, high if as_ratio else min(high, 2.0 if metric.form == "difference" else 1.0)

    values = scaled(found.values[has_rows])
    ranked = names[has_rows][np.argsort(-values if metric.lower_is_better else values, kind="stable")]
    ci = stats.covering(interval(found), interval(found.of_recipe)) if found.of_recipe else interval(found)
    widest = Gap(value=float(np.ptp(values)), ci=ci, best=ranked[-1], worst=ranked[0])
    if has_rows[is_kept].all():
        return widest
    return widest.replace(reason=f"no {metric.rows_needed} for {listing(names[is_kept & ~has_rows], 3)}")


def odds_gap(examples: Examples, partition: Partition, positive: int) -> Gap:
    """Equalised odds: the larger of the gaps in true-positive and false-positive rate."""
    rates = (metrics.true_positive_rate(examples, positive), metrics.false_positive_rate(examples, positive))
    both = [gap(rate, partition, comparisons=2) for rate in rates]
    if undefined := [each for each in both if each.value is None]:
        return undefined[0]
    larger = max(both, key=lambda each: each.value or 0.0)
    low, high = np.array([each.ci for each in both]).max(0).tolist()
    reasons = "; ".join(each.reason for each in both if each.reason)
    return larger.replace(ci=(low, high)).with_known(reason=reasons or None)
