"""The ledger: every look at the data that reaches a release. ε is computed from it, and from nothing else.

ledger = (Entry(name="gradients", noise_multiplier=1, sample_rate=0.01, steps=1000),)
spent_by(ledger, delta=1e-5).epsilon  # 1.83
"""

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


def spent_by(ledger: Ledger, delta: float) -> Spent:
    """The ε of all the entries together."""
    if len(ledger) == 1 and ledger[0].contraction:
        return _spent_with_hidden_state(ledger[0], ledger[0].contraction, delta)
    return spent(history_of(ledger), delta)


def _spent_with_hidden_state(entry: Entry, contraction: Contraction, delta: float) -> Spent:
    epochs = -(-entry.steps // contraction.batches)
    descent = hidden_state.Descent(noise_multiplier=entry.noise_multiplier, epochs=epochs, **contraction.fields())
    epsilon, bound = hidden_state.least(hidden_state.bounds(descent, delta))
    return Spent(epsilon, f"hidden-state ({bound})")
