"""The privacy record that every result and every stored model carries, also for a model that dpaudit did not train."""

import math
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from dpaudit import notices
from dpaudit.errors import InputError
from dpaudit.notices import Notice, caveat, distinct
from dpaudit.privacy.accounting import History
from dpaudit.privacy.ledger import Entries, history_of, is_poisson, ledger_of, spent_by, training_steps
from dpaudit.record import Record

USUAL_DELTA = 1e-5  # Where neither δ nor the number of records is known.
_FIGURES = ("epsilon", "delta", "noise_multiplier", "max_grad_norm", "sample_rate", "steps", "accountant")


class StagePrivacy(Record):
    """One of several private trainings of the same weights."""

    epsilon: float  # Of this stage alone.
    cumulative_epsilon: float = Field(alias="borne")  # With the earlier stages that may have seen the same people.
    ledger: Entries
    cumulative_ledger: Entries = Field(alias="borne_ledger")


class Total(Record):
    """An account's running total. `notices` say what it does not cover."""

    epsilon: float
    delta: float
    cap: float | None
    runs: int
    notices: list[Notice]
    is_current: bool = True  # A model file holds the total of the moment when it was trained.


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
    ledger: Entries | None = None  # After several stages, the entries of the people with the largest ε.
    stages: list[StagePrivacy] | None = None
    history: History | None = None  # The ledger's Poisson entries, from which any accountant can recompute ε.
    reason: str | None = None
    account: Total | None = None  # Of all runs on these people.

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
    def from_ledger(cls, ledger: Entries, delta: float, **description: Any) -> "Privacy":
        """The record of a training run. `description` tells readers about the run, and has no part in ε."""
        privacy = cls.of(delta=delta, steps=training_steps(ledger), **description)
        return privacy.restated(ledger).with_caveats(caveat("one-run"))

    def restated(self, ledger: Entries) -> "Privacy":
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

    def cumulative_ledgers(self) -> list[Entries]:
        """For each stage, all that has been spent on its people by its end."""
        return [stage.cumulative_ledger for stage in self.stages or ()] or [self.ledger or ()]

    def own_ledgers(self) -> tuple[Entries, ...]:
        """For each stage, what it alone spent."""
        return tuple(stage.ledger for stage in self.stages or ()) or (self.ledger or (),)

    def with_caveats(self, *added: Notice) -> "Privacy":
        """A copy that also has these caveats, each once."""
        unique = distinct([*self.notices, *added])
        return self.replace(notices=unique, caveats=[notice.text for notice in unique])

    def limited_by(self, *added: Notice) -> "Privacy":
        """The same, but only if there is an ε for them to limit."""
        return self if self.epsilon is None else self.with_caveats(*added)


class ReportPrivacy(Record):
    """What a noisy report's own figures can reveal of any one test row or user."""

    epsilon: float
    delta: float
    unit: str
    caveats: list[str]
    ledger: Entries


def default_delta(records: int) -> float:
    """The largest power of ten below 1 / records, and at most 1e-5."""
    return float(f"1e-{max(5, len(str(records)))}")


def averaged_noise(noise_multiplier: float, clip: float, batch_size: float) -> float:
    """σ_n = zC/B: the noise's standard deviation on each coordinate of the averaged gradient."""
    return noise_multiplier * clip / batch_size


def foreign_privacy(
    history: History,
    delta: float | None,
    sigma: float | None = None,
    clip: float | None = None,
    batch_size: int | None = None,
) -> Privacy:
    """What a history proves. The `sigma`, `clip` and `batch_size` that the user states never give an ε."""
    if not history:
        unknown = Privacy.unknown("the model's file has no record of private training")
        return unknown.with_known(noise_multiplier=sigma, max_grad_norm=clip, batch_size=batch_size)
    if any(z == 0 for z, _, _ in history):
        return Privacy.none()
    if delta is None:
        notices.warn("delta-assumed")
    last_noise, last_rate, _ = history[-1]
    privacy = Privacy.from_ledger(
        ledger_of(history),
        delta or USUAL_DELTA,
        noise_multiplier=last_noise,
        max_grad_norm=clip,
        sample_rate=last_rate,
        batch_size=batch_size,
    )
    privacy = privacy.with_caveats(caveat("foreign-history"))
    if len({phase[:2] for phase in history}) > 1:
        privacy = privacy.with_caveats(caveat("noise-schedule"))
    return privacy


def read_history(accountant: Any) -> History:
    """The history of an Opacus engine, accountant or accountant's state dict, or of a plain list."""
    if accountant is None:
        return ()
    accountant = getattr(accountant, "accountant", accountant)
    try:
        if isinstance(accountant, Mapping):
            entries = accountant["history"]
        else:
            entries = getattr(accountant, "history", accountant)
        history = tuple((float(z), float(q), int(steps)) for z, q, steps in entries)
        if all(0 <= z < math.inf and 0 < q <= 1 and 0 < steps < 10**9 for z, q, steps in history):
            return history
    except (TypeError, ValueError, OverflowError, KeyError):
        pass
    raise InputError("The accountant's history is damaged: it must list (noise multiplier, sample rate, steps).")


def history_behind(extras: Mapping[str, Any], accountant: Any) -> History:
    """The history of a model file: the one saved beside its weights, or the caller's `accountant`."""
    saved, given = read_history(extras.get("privacy_accountant_state_dict")), read_history(accountant)
    if saved and given and saved != given:
        raise InputError("`accountant=` differs from the history in the model's file. Leave it out, or pass a module.")
    return saved or given


def refuse_accountant(accountant: Any) -> None:
    """For a model that dpaudit trained, which has a ledger of its own."""
    if accountant is not None:
        raise InputError("dpaudit trained this model, and it carries its own ε. Leave out `accountant=`.")
