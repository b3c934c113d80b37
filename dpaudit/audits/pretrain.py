"""Does public pre-training help or hurt at equal ε? The records; `pretrain_runs` computes them."""

from typing import Literal

from dpaudit.audits.results import Result
from dpaudit.evaluation.slices import Slice
from dpaudit.record import Interval, Record


class AtShift(Record):
    """Accuracies are means over seeds. Intervals cover both the test rows and the spread between seeds."""

    shift: float
    scratch: Slice
    pretrained: Slice
    difference: float
    ci: Interval
    verdict: Literal["helps", "hurts", "unclear"]


class PretrainResult(Result):
    command: Literal["compare-pretrain"] = "compare-pretrain"
    seeds: int
    results: list[AtShift]
    stops_helping_at: float | None  # The first shift that does not help, after one that does.
    hurts_from: float | None  # The first shift that hurts.
