"""Disparity from a per-example table. Nothing here imports torch."""

import numpy as np

from dpaudit import notices
from dpaudit.audits.disparity.gaps import gaps_of
from dpaudit.audits.disparity.result import Baseline, Disparity
from dpaudit.audits.disparity.users import user_spread
from dpaudit.data.column import Column
from dpaudit.errors import InputError, suggest
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import partitions_of
from dpaudit.evaluation.slices import breakdown, with_scores


def measure_disparity(examples: Examples, positive: str | None = None, baseline: Baseline | None = None) -> Disparity:
    """`baseline` describes the table that `examples` stands beside, if there is one."""
    partitions = partitions_of(examples)
    index = positive_index(examples.classes, positive)
    slices = breakdown(examples, partitions, index)
    if examples.scores is not None:
        slices = with_scores(slices, examples, partitions, index)
    disparity = Disparity(
        **slices.fields(), gaps=gaps_of(examples, partitions, index), table=examples, runs=len(examples.runs)
    )
    disparity = disparity.replace(chance_covered=["test rows", "training runs"] if examples.repeats else ["test rows"])
    return disparity.with_known(
        positive_class=None if index is None else examples.classes[index],
        positive_assumed=True if positive is None and index is not None else None,
        cost_runs=examples.recipe and len(examples.recipe.paired_runs()),
        only_twin_repeated=True if examples.recipe and not examples.recipe.repeats else None,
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


def _collapsed_class(examples: Examples) -> str | None:
    """A model that gives one answer treats all groups alike, which is no virtue."""
    top = int(np.bincount(examples.prediction).argmax())
    predicted = (examples.prediction == top).mean()
    actual = (examples.label == top).mean()
    if actual == 1 or 1 - predicted > min(0.005, 0.05 * (1 - actual)):
        return None
    notices.warn("predicts-one-class", name=examples.classes[top], share=predicted)
    return examples.classes[top]
