"""The result of `disparity`."""

from typing import Literal

from pydantic import Field

from dpaudit.audits.gallery import Gallery
from dpaudit.evaluation.gaps import Gap
from dpaudit.evaluation.slices import Slice, Tabled
from dpaudit.record import Record
from dpaudit.results import Result


class GapSet(Record):
    """One metric's gap between classes, between each column's groups, and between their intersections."""

    by_class: Gap = Field(alias="class")
    group: dict[str, Gap]
    intersection: Gap | None = None


class Gaps(GapSet):
    """Gaps in accuracy; with a baseline, in the cost of privacy; with two classes, in rates."""

    privacy_cost: GapSet | None = None
    demographic_parity: dict[str, Gap] | None = None
    equalized_odds: dict[str, Gap] | None = None
    # For each column, the lowest group's figure over the highest's.
    accuracy_ratio: dict[str, Gap] | None = None
    demographic_parity_ratio: dict[str, Gap] | None = None
    equal_opportunity_ratio: dict[str, Gap] | None = None


class Baseline(Record):
    """What the cost of privacy was measured against."""

    kind: Literal["twin", "model", "predictions"]
    accuracy: float
    lr: float | None = None
    problem: str | None = None  # Why the cost of privacy should not be relied on.
    guessed: list[str] | None = None  # The parts of a twin's recipe that nobody stated.


class UserSpread(Record):
    """Each user counts once. With few rows a user, part of the spread is sampling noise. No user is named."""

    users: int
    median_rows: float
    mean: float
    median: float
    tenth_percentile: float
    worst_decile: float  # The mean accuracy of the worst tenth of users.
    baseline_worst_decile: float | None = None


class Disparity(Tabled):
    """Every slice, and the gaps between them."""

    gaps: Gaps
    positive_class: str | None = None
    positive_assumed: bool | None = None  # Nobody named it, so it is the last of the two classes.
    baseline: Baseline | None = None
    collapsed: str | None = None  # The class that the model predicts for nearly every row, if there is one.
    by_typicality: list[Slice] | None = None
    by_class_typicality: list[Slice] | None = None
    by_user: UserSpread | None = None
    runs: int = 1  # The training runs that each figure is the mean of.
    chance_covered: list[str] = Field(default_factory=lambda: ["test rows"])  # By every interval here.
    cost_runs: int | None = None  # The costs are one model's, and their intervals cover the mean of so many runs too.
    only_twin_repeated: bool | None = None  # In those runs, since the model's own training could not be.
    conclusion_hidden: bool | None = None  # Whoever is worst off is in a slice that --min-cell hides.
    images: Gallery = Field(default_factory=list)


class DisparityResult(Disparity, Result):
    """The answer of `disparity`."""

    command: Literal["disparity"] = "disparity"
