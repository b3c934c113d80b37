"""The one description of a private run, and the record of what it spent."""

import math
from typing import Self

from pydantic import Field, model_validator

from dpaudit.record import Record

# Stretches of training, each as (noise multiplier, sample rate, steps).
History = tuple[tuple[float, float, int], ...]

AUDIT_CAVEAT = "ε covers the weights of this one run. It does not cover audit figures or tuning across runs."
SEED_CAVEAT = "The noise came from --seed. Whoever knows or guesses the seed can regenerate and remove it."
START_CAVEAT = "The starting weights are taken as public: ε holds only if they never saw these records."
TWIN_CAVEAT = "The baseline model is not covered by ε, and neither are figures derived from it."


class Plan(Record):
    """Feeds the sampler, the noise and the accountant, so that they cannot disagree."""

    records: int = Field(ge=1)
    sample_rate: float = Field(gt=0, le=1)
    steps: int = Field(ge=0)
    noise_multiplier: float = Field(gt=0)
    max_grad_norm: float = Field(gt=0)
    delta: float = Field(gt=0, lt=1)
    count_noise: float | None = Field(default=None, gt=0)  # On a count that is taken from the same batches.
    earlier: History = ()  # Training that the same records have been through already.
    unit: str = "record"  # What `records` counts.

    def history(self) -> History:
        """Two Gaussian releases from one batch are a single one, whose inverse variances add."""
        z = self.noise_multiplier
        return (
            *self.earlier,
            (z / math.hypot(1, z / self.count_noise) if self.count_noise else z, self.sample_rate, self.steps),
        )

    @property
    def batch_size(self) -> float:
        """The expected batch. Sums are divided by this, since the real size is private."""
        return self.sample_rate * self.records

    @property
    def sigma_n(self) -> float:
        """The noise's standard deviation on each coordinate of the averaged gradient."""
        return self.noise_multiplier * self.max_grad_norm / self.batch_size


class Privacy(Record):
    """What is known of a model's privacy. `reason` says why `epsilon` is null."""

    epsilon: float | None
    delta: float | None
    noise_multiplier: float | None
    max_grad_norm: float | None
    sample_rate: float | None
    steps: int | None
    accountant: str | None
    caveats: list[str]
    unit: str = "record"
    neighbours: str | None = None
    batch_size: float | None = None
    history: History | None = None  # All that the accountant was given, from which ε can be recomputed.
    reason: str | None = None

    @model_validator(mode="after")
    def _has_both(self) -> Self:
        if self.epsilon is not None and (self.delta is None or self.epsilon < 0):
            raise ValueError("an ε needs a δ, and cannot be negative")
        return self

    @classmethod
    def unknown(cls, reason: str) -> "Privacy":
        return cls(
            epsilon=None,
            delta=None,
            noise_multiplier=None,
            max_grad_norm=None,
            sample_rate=None,
            steps=None,
            accountant=None,
            caveats=[],
            reason=reason,
        )

    @classmethod
    def none(cls) -> "Privacy":
        """A model known to be trained without privacy, as opposed to one whose privacy is unknown."""
        return cls.unknown("trained without privacy").model_copy(update={"noise_multiplier": 0.0})

    @property
    def is_non_private(self) -> bool:
        return self.noise_multiplier == 0

    def with_caveat(self, caveat: str) -> "Privacy":
        if self.epsilon is None or caveat in self.caveats:
            return self
        return self.model_copy(update={"caveats": [*self.caveats, caveat]})


def default_delta(records: int) -> float:
    """The largest power of ten below 1 / records, and at most 1e-5."""
    return float(f"1e-{max(5, len(str(records)))}")
