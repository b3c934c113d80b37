"""The result of `remedy`, and what it comes to in a sentence or two."""

from typing import Any, Literal

from dpaudit.evaluation.slices import Breakdown, Slice
from dpaudit.privacy.statement import Privacy
from dpaudit.record import Interval, Record
from dpaudit.results import Result
from dpaudit.stats import clearly_above, rounded_up
from dpaudit.studies.cause import SliceCause
from dpaudit.tasks.metric import SHARE

Goal = Literal["worst-slice", "auc", "cost-gap", "robustness"]


class Candidate(Record):
    """A remedy at its best learning rate. Its figures are from its last round, and noisy on private rows."""

    name: str
    options: dict[str, Any]  # As `train` takes them.
    status: Literal["unchanged", "chosen", "finalist", "dropped early", "costs too much accuracy", "failed"]
    lr_factor: float | None = None  # Times its default learning rate.
    score: float | None = None  # The goal's figure, smoothed over the worst slices. Higher is better.
    accuracy: float | None = None
    epsilon: float | None = None
    reason: str | None = None
    overall_score: float | None = (
        None  # For regression and the goal auc, in place of the accuracy: as `score`, over all rows.
    )

    def without_accuracy(self) -> "Candidate":
        """For a task whose overall figure is no accuracy."""
        return self.with_optional(accuracy=None, overall_score=self.accuracy)


class Tested(Breakdown):
    """One model on the test rows."""

    worst: Slice
    privacy: Privacy
    cost_gap: float | None = None
    robust: Slice | None = None


class Repair(Record):
    """`chosen` is null if nothing helped beyond chance in the search. `after` is then `before`."""

    goal: Goal
    radius: float | None = None
    max_accuracy_loss: float
    searched_on: Literal["training rows", "public data", "validation rows"]  # The last is in reports up to format 3.
    validation_rows: int
    cause: SliceCause | None  # On public data: of the slice that was served worst, from one run of each arm.
    candidates: list[Candidate]
    chosen: str | None
    options: dict[str, Any]  # What the chosen remedy changes, with its learning rate.
    before: Tested
    after: Tested
    gain: float  # In the goal's figure on the test rows. Positive is better.
    gain_ci: Interval  # It covers the choice of test rows.
    checkpoint: str | None
    release: str | None = None
    config: str | None = None
    # All private runs on the private rows together. The test figures and any twins are outside it.
    private_runs: int
    composed_epsilon: float
    composed_delta: float


class RemedyResult(Repair, Result):
    """The answer of `remedy`. `privacy` is that of the final model, with the search that chose it."""

    command: Literal["remedy"] = "remedy"


def as_flags(options: dict[str, Any]) -> str:
    """Options as a command line gives them."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            words += [f"{flag} '{key}={item}'" for key, item in value.items()]
        else:
            words.append(flag if value is True else f"{flag} {value}")
    return " ".join(words)


def conclusion(repair: Repair) -> str:
    """It claims a repair only if the test rows confirm it."""
    before, after = repair.before, repair.after
    epsilon = f"ε = {rounded_up(after.privacy.epsilon or 0)}"
    if repair.chosen is None:
        costly = [each.name for each in repair.candidates if each.status == "costs too much accuracy"]
        helped = "raised the AUC" if repair.goal == "auc" else "helped"
        text = f"No remedy {helped} beyond chance at {epsilon}, so the recipe stays as it is."
        return f"{text} A higher `--max-accuracy-loss` would admit {' and '.join(costly)}." if costly else text
    if repair.goal == "auc":
        return _in_auc(repair, epsilon)
    metric = before.overall.headline
    unit, level = metric.unit, metric.unit.level
    if repair.goal == "cost-gap":
        change = f"the cost gap from {unit.bare(before.cost_gap or 0)} to {unit.points(after.cost_gap)}"
    elif before.robust and after.robust:
        change = f"robust {metric.noun} from {level(before.robust.quality)} to {level(after.robust.quality)}"
    elif before.worst.key() == after.worst.key():
        change = (
            f"the worst slice ({before.worst.title}) from {level(before.worst.quality)} to {level(after.worst.quality)}"
        )
    else:
        change = (
            f"the worst slice from {level(before.worst.quality)} ({before.worst.title}) "
            f"to {level(after.worst.quality)} ({after.worst.title})"
        )
    text = (
        f"At {epsilon}, `{as_flags(repair.options)}` takes {change}, a gain of {unit.points(repair.gain)} "
        f"({unit.span(repair.gain_ci)}). Overall {metric.noun} goes from {level(before.overall.quality)} "
        f"to {level(after.overall.quality)}."
    )
    return text if clearly_above(repair.gain_ci, 0) else f"{text} The test rows do not confirm that it helps."


def _in_auc(repair: Repair, epsilon: str) -> str:
    before, after, level = repair.before.overall, repair.after.overall, SHARE.level
    text = (
        f"At {epsilon}, `{as_flags(repair.options)}` takes the AUC from {level(before.auc)} to {level(after.auc)}, "
        f"a gain of {SHARE.points(repair.gain)} ({SHARE.span(repair.gain_ci)}). The calibration error goes from "
        f"{level(before.calibration_error)} to {level(after.calibration_error)}."
    )
    return text if clearly_above(repair.gain_ci, 0) else f"{text} The test rows do not confirm that it helps."
