"""The result of `sweep`."""

from typing import Literal

from dpaudit.evaluation.slices import Keyed
from dpaudit.record import Interval, Record
from dpaudit.results import Result, Verdict


class Estimate(Record):
    """A mean over seeds with its 95% interval, which one seed cannot give."""

    mean: float
    ci: Interval | None


class SweptSlice(Keyed):
    """One slice's figures across seeds."""

    accuracy: Estimate
    loss: Estimate
    privacy_cost: Estimate | None = None
    robust_accuracy: Estimate | None = None
    robust_loss: Estimate | None = None


class Point(Record):
    """One combination of settings. Robust figures are at the largest radius."""

    settings: dict[str, str]
    runs: int
    epsilon: float | None
    sigma_n: float | None
    noise_walk: float | None  # √steps × σ_n: how far the noise alone moves a weight, for a learning rate of 1.
    worst_slice: str
    figures: dict[str, Estimate]
    slices: list[SweptSlice]
    verdict: Verdict | None = None  # The worst over its seeds.
    unmet_rules: list[str] | None = None
    reason: str | None = None


class Failure(Record):
    """A run that raised an error."""

    settings: dict[str, str]
    run: str
    error: str


class SweepResult(Result):
    """The answer of `sweep`."""

    command: Literal["sweep"] = "sweep"
    seeds: int
    computed: int
    reused: int
    results: list[Point]
    best: dict[str, dict[str, str]]  # For each headline figure, the settings with the best mean.
    failures: list[Failure]


def describe(settings: dict[str, str]) -> str:
    """A point's settings in words, such as `averaging, epsilon 3`."""
    return ", ".join(value if key == "method" else f"{key} {value}" for key, value in settings.items())
