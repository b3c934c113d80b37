"""Gaps between the best and the worst slice, in any metric."""

import numpy as np

from dpaudit import stats
from dpaudit.errors import listing
from dpaudit.evaluation import metrics
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.metrics import Metric, estimate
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
    found = estimate(metric, partition)
    names, has_rows = np.array(partition.names(), object), found.n > 0
    if has_rows.sum() < 2:
        return Gap(
            value=None, ci=None, best=None, worst=None, reason=f"fewer than two slices have {metric.rows_needed}"
        )

    def limits(tail: float) -> stats.Limits:
        low, high = found.limits(tail / comparisons)
        return low[has_rows], high[has_rows]

    values = found.values[has_rows]
    ranked = names[has_rows][np.argsort(-values if metric.lower_is_better else values, kind="stable")]
    ci = stats.gap_interval(values, limits, are_independent=not found.slices_share_users)
    widest = Gap(value=float(np.ptp(values)), ci=ci, best=ranked[-1], worst=ranked[0])
    if has_rows.all():
        return widest
    return widest.replace(reason=f"no {metric.rows_needed} for {listing(names[~has_rows], 3)}")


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
