"""The result of `remedy`."""

from typing import Any, Literal

from dpaudit.audits.cause.result import SliceCause
from dpaudit.evaluation.slices import Breakdown, Slice
from dpaudit.privacy.statement import Privacy
from dpaudit.record import Interval, Record
from dpaudit.results import Result

Goal = Literal["worst-slice", "cost-gap", "robustness"]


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
