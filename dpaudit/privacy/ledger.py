"""The ledger: every look at the data that reaches a release. ε is computed from it, and from nothing else.

ledger = (Entry(name="gradients", noise_multiplier=1, sample_rate=0.01, steps=1000),)
spent_by(ledger, delta=1e-5).epsilon  # 1.83
"""

import math
from collections.abc import Iterable

from pydantic import Field

from dpaudit.errors import InputError
from dpaudit.privacy import hidden_state
from dpaudit.privacy.accounting import Spent, spent
from dpaudit.privacy.history import History
from dpaudit.record import Record


class Contraction(Record):
    """Fixed batches, visited in turn, under steps that shrink what the earlier ones leaked."""

    batches: int = Field(ge=1)
    lr: float = Field(gt=0)
    convexity: float = Field(gt=0)
    smoothness: float = Field(gt=0)


class Entry(Record):
    """`steps` releases of a clipped sum with Gaussian noise, each on a Poisson sample at `sample_rate`.

    Hidden-state training samples nothing. Its rate is null, and `contraction` holds what its bound needs.
    """

    name: str
    noise_multiplier: float = Field(gt=0)
    sample_rate: float | None = Field(gt=0, le=1)
    steps: int = Field(ge=0)
    contraction: Contraction | None = None
    delta: float | None = Field(default=None, gt=0, lt=1)  # The chance of naming what only one person has.
    is_preprocessing: bool | None = None


Ledger = tuple[Entry, ...]


def ledger_of(history: History, name: str = "gradients") -> Ledger:
    """Entries for the (noise multiplier, sample rate, steps) stretches that Opacus and older files hold."""
    return tuple(Entry(name=name, noise_multiplier=z, sample_rate=rate, steps=steps) for z, rate, steps in history)


def is_poisson(ledger: Iterable[Entry]) -> bool:
    """Whether these entries compose with further DP-SGD."""
    return all(entry.sample_rate is not None for entry in ledger)


def history_of(ledger: Iterable[Entry]) -> History:
    """The entries as any DP-SGD accountant takes them."""
    stretches = []
    for entry in ledger:
        if entry.sample_rate is None:
            raise InputError("A hidden-state ε is not DP-SGD's, so it cannot be added to other training.")
        stretches.append((entry.noise_multiplier, entry.sample_rate, entry.steps))
    return tuple(stretches)


def training_steps(ledger: Iterable[Entry]) -> int:
    """The steps that moved the weights."""
    return sum(entry.steps for entry in ledger if not entry.is_preprocessing)


def extra_delta(ledger: Iterable[Entry]) -> float:
    """The part of δ that entries take for themselves."""
    return sum(entry.delta or 0.0 for entry in ledger)


def left_for_noise(ledger: Ledger, delta: float) -> tuple[float, float]:
    """The δ that is left for the Gaussian noise, and the trifle of ε that the entries' own δ costs."""
    extra = extra_delta(ledger)
    if extra >= delta:
        raise InputError(
            f"The class names and category lists of this model have spent δ = {extra:g} already. Raise --delta."
        )
    return delta - extra, -math.log1p(-extra)


def spent_by(ledger: Ledger, delta: float) -> Spent:
    """The ε of all the entries together."""
    delta, trifle = left_for_noise(ledger, delta)
    *others, last = ledger
    if last.contraction is None:
        epsilon, accountant = spent(history_of(ledger), delta)
    elif not others:
        epsilon, accountant = _spent_with_hidden_state(last, last.contraction, delta)
    else:
        # The preprocessing's entries are for the same neighbours, but another kind of bound. So each gets half of δ.
        epsilon, accountant = _spent_with_hidden_state(last, last.contraction, delta / 2)
        epsilon += spent(history_of(others), delta / 2).epsilon
    return Spent(epsilon + trifle, accountant)


def _spent_with_hidden_state(entry: Entry, contraction: Contraction, delta: float) -> Spent:
    epochs = -(-entry.steps // contraction.batches)
    descent = hidden_state.Descent(noise_multiplier=entry.noise_multiplier, epochs=epochs, **contraction.fields())
    epsilon, bound = hidden_state.least(hidden_state.bounds(descent, delta))
    return Spent(epsilon, f"hidden-state ({bound})")
