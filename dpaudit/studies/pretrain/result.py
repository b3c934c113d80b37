"""The result of `compare-pretrain`."""

from typing import Literal

from dpaudit.evaluation.slices import Slice
from dpaudit.record import Interval, Record
from dpaudit.results import Result


class AtShift(Record):
    """Accuracies are means over seeds. Intervals cover both the test rows and the spread between seeds."""

    shift: float
    scratch: Slice
    pretrained: Slice
    scratch_worst: Slice
    pretrained_worst: Slice
    scratch_robust: Slice | None
    pretrained_robust: Slice | None
    difference: float
    ci: Interval
    verdict: Literal["helps", "hurts", "unclear"]


class PretrainResult(Result):
    """The answer of `compare-pretrain`."""

    command: Literal["compare-pretrain"] = "compare-pretrain"
    seeds: int
    shift_kind: str
    scratch_lr: float
    pretrained_lr: float
    norm: str
    radius: float
    results: list[AtShift]
    stops_helping_at: float | None  # The first shift that does not help, after one that does.
    hurts_from: float | None  # The first shift that hurts.
