"""Which classes and groups are served worse, and how much of that is due to privacy?"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from dpaudit.audits.results import Result
from dpaudit.audits.users import UserSpread, user_spread
from dpaudit.data.column import Column
from dpaudit.errors import InputError, suggest
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.gaps import Gap, cost_gap, odds_gap, parity_gap, rate_gap
from dpaudit.evaluation.slices import Breakdown, Slice, breakdown, partitions_of
from dpaudit.record import Record


class GapSet(Record):
    by_class: Gap = Field(alias="class")
    group: dict[str, Gap]
    intersection: Gap | None = None


class Gaps(GapSet):
    """Gaps in accuracy; with a baseline, in the cost of privacy; with two classes, in rates."""

    privacy_cost: GapSet | None = None
    demographic_parity: dict[str, Gap] | None = None
    equalized_odds: dict[str, Gap] | None = None


class Baseline(Record):
    kind: Literal["twin", "model", "predictions"]
    accuracy: float
    lr: float | None = None
    problem: str | None = None  # Why the cost of privacy should not be relied on.


@dataclass(frozen=True)
class Shown:
    """A record that the user asked to see. It reaches pictures and HTML only, never the JSON."""

    pixels: Any
    caption: str


Gallery = Annotated[SkipJsonSchema[list[Shown]], Field(exclude=True, repr=False)]


class Disparity(Breakdown):
    gaps: Gaps
    positive_class: str | None = None
    baseline: Baseline | None = None
    collapsed: str | None = None  # The class that the model predicts for nearly every row, if there is one.
    by_typicality: list[Slice] | None = None
    by_class_typicality: list[Slice] | None = None
    by_user: UserSpread | None = None
    images: Gallery = Field(default_factory=list)


class DisparityResult(Disparity, Result):
    command: Literal["disparity"] = "disparity"


def measure_disparity(
    examples: Examples, positive: str | None, baseline: Baseline | None, warnings: list[str]
) -> Disparity:
    partitions = partitions_of(examples)
    warnings += partitions.warnings
    index = _positive_index(examples.classes, positive)
    both = partitions.intersection
    gaps: dict[str, object] = {
        "by_class": rate_gap(partitions.classes, examples.correct),
        "group": {title: rate_gap(group, examples.correct) for title, group in partitions.groups.items()},
    }
    extras: dict[str, object] = {}
    if both:
        gaps["intersection"] = rate_gap(both, examples.correct)
    if baseline:
        extras["baseline"] = baseline
        costs = GapSet(
            by_class=cost_gap(examples, partitions.classes),
            group={title: cost_gap(examples, group) for title, group in partitions.groups.items()},
        )
        gaps["privacy_cost"] = costs.model_copy(update={"intersection": cost_gap(examples, both)}) if both else costs
    if index is not None:
        extras["positive_class"] = examples.classes[index]
        gaps["demographic_parity"] = {t: parity_gap(examples, g, index) for t, g in partitions.groups.items()}
        gaps["equalized_odds"] = {t: odds_gap(examples, g, index) for t, g in partitions.groups.items()}
    if examples.users:
        extras["by_user"] = user_spread(examples)
    if (collapsed := collapsed_class(examples, warnings)) is not None:
        extras["collapsed"] = collapsed
    return Disparity.model_validate(breakdown(examples, partitions, index).fields() | {"gaps": gaps} | extras)


def _positive_index(classes: list[str], positive: str | None) -> int | None:
    if positive is None:
        return 1 if len(classes) == 2 else None
    index = int(Column.of([positive]).lookup(classes)[0])
    if index < 0:
        raise InputError(f"--positive names {positive!r}, which is not a class. {suggest(positive, classes)}")
    return index


def collapsed_class(examples: Examples, warnings: list[str]) -> str | None:
    """A model that gives one answer treats all groups alike, which is no virtue."""
    top = int(np.bincount(examples.prediction).argmax())
    predicted, actual = (examples.prediction == top).mean(), (examples.label == top).mean()
    if actual == 1 or 1 - predicted > min(0.005, 0.05 * (1 - actual)):
        return None
    warnings.append(
        f"The model predicts one class, {examples.classes[top]!r}, for {predicted:.1%} of the rows. "
        "Small gaps between groups say nothing in its favour."
    )
    return examples.classes[top]
