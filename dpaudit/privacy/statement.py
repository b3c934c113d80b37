"""The privacy record that every result and every stored model carries."""

from typing import Any, Self

from pydantic import Field, model_validator

from dpaudit.notices import Notice, caveat, distinct
from dpaudit.privacy.history import History
from dpaudit.privacy.ledger import Ledger, history_of, is_poisson, spent_by, training_steps
from dpaudit.record import Record

_FIGURES = ("epsilon", "delta", "noise_multiplier", "max_grad_norm", "sample_rate", "steps", "accountant")


class StagePrivacy(Record):
    """One of several private trainings of the same weights."""

    epsilon: float  # Of this stage alone.
    borne: float  # With the earlier stages that may have seen the same people.
    ledger: Ledger
    borne_ledger: Ledger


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
    notices: list[Notice] = Field(default_factory=list)  # The same caveats, with their codes.
    mu: float | None = None  # Of the Gaussian entries, for δ down to 1e-10. It is computed when a model is saved.
    unit: str = "record"
    neighbours: str | None = None
    batch_size: float | None = None
    user_column: str | None = None  # What says who a user is.
    ledger: Ledger | None = None  # After several stages, the entries of whoever bears the most.
    stages: list[StagePrivacy] | None = None
    history: History | None = None  # The ledger's Poisson entries, from which any accountant can recompute ε.
    reason: str | None = None

    @model_validator(mode="after")
    def _has_both(self) -> Self:
        if self.epsilon is not None and (self.delta is None or self.epsilon < 0):
            raise ValueError("an ε needs a δ, and cannot be negative")
        return self

    @classmethod
    def of(cls, **known: Any) -> "Privacy":
        """A record in which every figure that is not given is null."""
        return cls.model_validate(dict.fromkeys(_FIGURES) | {"caveats": []} | known)

    @classmethod
    def from_ledger(cls, ledger: Ledger, delta: float, **description: Any) -> "Privacy":
        """The record of a training run. `description` tells readers about the run, and has no part in ε."""
        privacy = cls.of(delta=delta, steps=training_steps(ledger), **description)
        return privacy.restated(ledger).with_caveats(caveat("one-run"))

    def restated(self, ledger: Ledger) -> "Privacy":
        """A copy whose ε is that of `ledger`."""
        assert self.delta is not None
        epsilon, accountant = spent_by(ledger, self.delta)
        privacy = self.replace(epsilon=epsilon, accountant=accountant, ledger=ledger)
        return privacy.replace(history=history_of(ledger)) if is_poisson(ledger) else privacy

    @classmethod
    def unknown(cls, reason: str) -> "Privacy":
        """No ε can be given, for this reason."""
        return cls.of(reason=reason)

    @classmethod
    def none(cls) -> "Privacy":
        """A model known to be trained without privacy, as opposed to one whose privacy is unknown."""
        return cls.of(reason="trained without privacy", noise_multiplier=0.0)

    @property
    def is_non_private(self) -> bool:
        """Whether the model is known to have had no noise."""
        return self.noise_multiplier == 0

    def borne_ledgers(self) -> list[Ledger]:
        """All that the people of each stage have borne."""
        return [stage.borne_ledger for stage in self.stages or ()] or [self.ledger or ()]

    def with_caveats(self, *added: Notice) -> "Privacy":
        """A copy that also bears these caveats, each once."""
        unique = distinct([*self.notices, *added])
        return self.replace(notices=unique, caveats=[notice.text for notice in unique])

    def limited_by(self, *added: Notice) -> "Privacy":
        """The same, but only if there is an ε for them to limit."""
        return self if self.epsilon is None else self.with_caveats(*added)


def default_delta(records: int) -> float:
    """The largest power of ten below 1 / records, and at most 1e-5."""
    return float(f"1e-{max(5, len(str(records)))}")


def averaged_noise(noise_multiplier: float, clip: float, batch_size: float) -> float:
    """σ_n = zC/B: the noise's standard deviation on each coordinate of the averaged gradient."""
    return noise_multiplier * clip / batch_size
