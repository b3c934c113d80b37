"""The answer of `verify`: the claim beside what was measured."""

from typing import ClassVar, Literal

from dpaudit.record import Interval, Record
from dpaudit.results import Result, Verdict

Sampling = Literal["poisson", "shuffle", "fixed-size", "other"]


class Claimed(Record):
    """If nothing says how long the run is, and it was not watched to its end, `steps` is assumed."""

    source: Literal["opacus", "dpaudit", "options", "none"]
    noise_multiplier: float | None
    sample_rate: float | None
    steps: int | None
    steps_assumed: bool
    delta: float
    clip: float | None
    epsilon: float | None
    sampling: Sampling = "poisson"


class Measured(Record):
    """`sensitivity` and `noise` are in the units of the sum that the noise is added to."""

    noise_multiplier: float | None
    noise_multiplier_ci: Interval | None = None
    sensitivity: float | None = None
    noise: float | None = None
    sampling: Sampling | None
    sample_rate: float | None
    sample_rate_ci: Interval | None = None
    records: int | None = None
    steps_watched: int
    steps_probed: int = 0
    is_whole_run: bool = False  # If not, the verdict holds for `steps_watched` alone.
    # If no record moves an update further than the probes did. It is never put below the claim, and is no guarantee.
    implied_epsilon: float | None = None
    watched_epsilon: float | None = None  # The same for the steps that were watched, where the claim is for more.
    reason: str | None = None


class VerifyResult(Result):
    """The answer of `verify`. A verdict of pass means that no fault was found, which is no proof."""

    command: Literal["verify"] = "verify"
    shows_private_data: ClassVar[bool] = False
    verdict: Verdict
    claimed: Claimed
    measured: Measured
