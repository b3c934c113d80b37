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
    forecast: float | None = None  # Before training: higher means a higher cost of privacy. Only its order is meant.
    reason: str | None = None


class Advice(Keyed):
    """Either change would lift the slice's effective ratio to `target`, today's median among its peers."""

    target: float
    added_records: int
    epsilon: float | None = None  # With those records, and the same σ, batch size and steps, ε is at most this.
    sigma: float | None  # Null unless it is known to help, at an ε that is still of use.
    sigma_epsilon: float | None = None


class Fnr(Record):
    """Both lists run from the weakest effective ratio up."""

    sigma_n: float
    noise_multiplier: float
    feature: str  # How the feature was estimated.
    by_class: list[Signal]
    by_cell: list[Signal]
    clip_factors_from: str
    advice: list[Advice]
    too_alike: bool | None = None  # Whether the forecasts are too close to rank the slices by.


class FnrResult(Fnr, Result):
    """The answer of `fnr`."""

    command: Literal["fnr"] = "fnr"
