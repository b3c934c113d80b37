"""Disparity from a per-example table. Nothing here imports torch."""

import numpy as np

from dpaudit import notices
from dpaudit.audits.disparity.result import Baseline, Disparity, Gaps, GapSet
from dpaudit.audits.disparity.users import user_spread
from dpaudit.data.column import Column
from dpaudit.errors import InputError, suggest
from dpaudit.evaluation import metrics
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.gaps import gap, odds_gap
from dpaudit.evaluation.metrics import Metric
from dpaudit.evaluation.partitions import Partitions, partitions_of
from dpaudit.evaluation.slices import breakdown, with_scores


def measure_disparity(examples: Examples, positive: str | None = None, baseline: Baseline | None = None) -> Disparity:
    """`baseline` describes the table that `examples` stands beside, if there is one."""
    partitions = partitions_of(examples)
    index = positive_index(examples.classes, positive)
    slices = breakdown(examples, partitions, index)
    if examples.scores is not None:
        slices = with_scores(slices, examples, partitions, index)
    disparity = Disparity(**slices.fields(), gaps=_gaps(examples, partitions, index))
    return disparity.with_known(
        positive_class=None if index is None else examples.classes[index],
        baseline=baseline,
        by_user=user_spread(examples) if examples.users else None,
        collapsed=_collapsed_class(examples),
    )


def positive_index(classes: list[str], positive: str | None) -> int | None:
    """The position of the positive class, if there is one."""
    if positive is None:
        return 1 if len(classes) == 2 else None
    index = int(Column.of([positive]).match(classes)[0])
    if index < 0:
        raise InputError(f"--positive names {positive!r}, which is not a class. {suggest(positive, classes)}")
    return index


def _gap_set(metric: Metric, partitions: Partitions) -> GapSet:
    by_column = {title: gap(metric, groups) for title, groups in partitions.groups.items()}
    gaps = GapSet(by_class=gap(metric, partitions.classes), group=by_column)
    return gaps.replace(intersection=gap(metric, partitions.intersection)) if partitions.intersection else gaps


def _gaps(examples: Examples, partitions: Partitions, positive: int | None) -> Gaps:
    gaps = Gaps(**_gap_set(metrics.accuracy(examples), partitions).fields())
    if examples.baseline is not None:
        gaps = gaps.replace(privacy_cost=_gap_set(metrics.privacy_cost(examples), partitions))
    if positive is None:
        return gaps
    selection, columns = metrics.selection_rate(examples, positive), partitions.groups.items()
    return gaps.replace(
        demographic_parity={title: gap(selection, groups) for title, groups in columns},
        equalized_odds={title: odds_gap(examples, groups, positive) for title, groups in columns},
    )


def _collapsed_class(examples: Examples) -> str | None:
    """A model that gives one answer treats all groups alike, which is no virtue."""
    top = int(np.bincount(examples.prediction).argmax())
    predicted = (examples.prediction == top).mean()
    actual = (examples.label == top).mean()
    if actual == 1 or 1 - predicted > min(0.005, 0.05 * (1 - actual)):
        return None
    notices.warn("predicts-one-class", name=examples.classes[top], share=predicted)
    return examples.classes[top]
