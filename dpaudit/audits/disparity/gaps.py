"""The gaps and ratios between the slices of a per-example table."""

from dpaudit.audits.disparity.result import Gaps, GapSet
from dpaudit.evaluation import metrics
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.gaps import gap, odds_gap, ratio
from dpaudit.evaluation.metrics import Metric
from dpaudit.evaluation.partitions import Partitions


def gaps_of(examples: Examples, partitions: Partitions, positive: int | None) -> Gaps:
    """With the index of a `positive` class, also those in the rates at which it is predicted."""
    accuracy, columns = metrics.accuracy(examples), partitions.groups.items()
    gaps = Gaps(**_gap_set(accuracy, partitions).fields())
    gaps = gaps.replace(accuracy_ratio={title: ratio(accuracy, groups) for title, groups in columns})
    if examples.baseline is not None:
        gaps = gaps.replace(privacy_cost=_gap_set(metrics.privacy_cost(examples), partitions))
    if positive is None:
        return gaps
    selection, true_positives = (
        metrics.selection_rate(examples, positive),
        metrics.true_positive_rate(examples, positive),
    )
    return gaps.replace(
        demographic_parity={title: gap(selection, groups) for title, groups in columns},
        equalized_odds={title: odds_gap(examples, groups, positive) for title, groups in columns},
        demographic_parity_ratio={title: ratio(selection, groups) for title, groups in columns},
        equal_opportunity_ratio={title: ratio(true_positives, groups) for title, groups in columns},
    )


def _gap_set(metric: Metric, partitions: Partitions) -> GapSet:
    by_column = {title: gap(metric, groups) for title, groups in partitions.groups.items()}
    gaps = GapSet(by_class=gap(metric, partitions.classes), group=by_column)
    return gaps.replace(intersection=gap(metric, partitions.intersection)) if partitions.intersection else gaps
