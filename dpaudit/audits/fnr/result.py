"""The result of `fnr`."""

from typing import Literal

from dpaudit.evaluation.slices import Keyed
from dpaudit.record import Interval, Record
from dpaudit.results import Result


class Signal(Keyed):
    """fnr = feature_norm / sigma_n, and effective_fnr = share × clip_factor × fnr."""

    n: int
    share: float
    feature_norm: float | None
    fnr: float | None
    ci: Interval | None
    clip_factor: float | None
    effective_fnr: float | None
    reason: str | None = None


class Advice(Keyed):
    """Either change would lift the slice's effective ratio to `target`, today's median among its peers."""

    target: float
    sigma: float
    added_records: int


class Fnr(Record):
    """Both lists run from the weakest effective ratio up."""

    sigma_n: float
    noise_multiplier: float
    feature: str  # How the feature was estimated.
    by_class: list[Signal]
    by_cell: list[Signal]
    clip_factors_from: str
    advice: list[Advice]


class FnrResult(Fnr, Result):
    """The answer of `fnr`."""

    command: Literal["fnr"] = "fnr"
