"""The ledger: the only way to learn something from private rows. It enters each query, and draws its noise.

    ledger = Ledger(Budget(epsilon=3, delta=1e-5))
    counts = ledger.query("class counts", share=0.02).histogram(labels, size=10)
    spent_by(ledger.entries, delta=1e-5).epsilon  # 0.35

The entries are immutable data, which files store. ε is computed from them, and from nothing else.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field
from scipy import special

from dpaudit.errors import InputError
from dpaudit.privacy import hidden_state
from dpaudit.privacy.accounting import History, Spent, gaussian_epsilon, gaussian_mu, spent
from dpaudit.privacy.randomness import Randomness, keyed
from dpaudit.record import Record

_COUNT_SHARE = 0.005  # Of μ², for the number of rows or users.
CHARGED_NAMES = 0.1  # Under an account, names take this much of their usual δ, so that many runs fit in one δ.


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


Entries = tuple[Entry, ...]  # What was run, as files and results hold it.


def ledger_of(history: History, name: str = "gradients") -> Entries:
    """Entries for the (noise multiplier, sample rate, steps) stretches that Opacus and older files hold."""
    return tuple(Entry(name=name, noise_multiplier=z, sample_rate=rate, steps=steps) for z, rate, steps in history)


def is_poisson(entries: Iterable[Entry]) -> bool:
    """Whether these entries compose with further DP-SGD."""
    return all(entry.sample_rate is not None for entry in entries)


def history_of(entries: Iterable[Entry]) -> History:
    """The entries as any DP-SGD accountant takes them."""
    stretches = []
    for entry in entries:
        if entry.sample_rate is None:
            raise InputError("A hidden-state ε is not DP-SGD's, so it cannot be added to other training.")
        stretches.append((entry.noise_multiplier, entry.sample_rate, entry.steps))
    return tuple(stretches)


def training_steps(entries: Iterable[Entry]) -> int:
    """The steps that moved the weights."""
    return sum(entry.steps for entry in entries if not entry.is_preprocessing)


def extra_delta(entries: Iterable[Entry]) -> float:
    """The part of δ that entries take for themselves."""
    return sum(entry.delta or 0.0 for entry in entries)


def left_for_noise(entries: Entries, delta: float) -> tuple[float, float]:
    """The δ that is left for the Gaussian noise, and the negligible ε that the entries' own δ costs."""
    extra = extra_delta(entries)
    if extra >= delta:
        raise InputError(
            f"The class names and category lists of this model have spent δ = {extra:g} already. Raise --delta."
        )
    return delta - extra, -math.log1p(-extra)


def spent_by(entries: Entries, delta: float) -> Spent:
    """The ε of all the entries together."""
    delta, negligible = left_for_noise(entries, delta)
    *others, last = entries
    if last.contraction is None:
        epsilon, accountant = spent(history_of(entries), delta)
    elif not others:
        epsilon, accountant = _spent_with_hidden_state(last, last.contraction, delta)
    else:
        # The preprocessing's entries are for the same neighbours, but another kind of bound. So each gets half of δ.
        epsilon, accountant = _spent_with_hidden_state(last, last.contraction, delta / 2)
        epsilon += spent(history_of(others), delta / 2).epsilon
    return Spent(epsilon + negligible, accountant)


def _spent_with_hidden_state(entry: Entry, contraction: Contraction, delta: float) -> Spent:
    epochs = -(-entry.steps // contraction.batches)
    descent = hidden_state.Descent(noise_multiplier=entry.noise_multiplier, epochs=epochs, **contraction.fields())
    epsilon, bound = hidden_state.least(hidden_state.bounds(descent, delta))
    return Spent(epsilon, f"hidden-state ({bound})")


@dataclass(frozen=True)
class Budget:
    """A run's ε and δ, of which each query takes a share."""

    epsilon: float
    delta: float
    replaces: bool = False  # Whether a neighbour swaps one record for another.
    spent: Entries = ()  # What earlier stages have taken of it.
    is_charged: bool = False  # To an account.

    @property
    def whole_mu(self) -> float:
        """The budget as Gaussian differential privacy, in which the squares of the parts add up."""
        if self.replaces:  # A hidden-state ε is added to that of the queries in full, so less is taken.
            return gaussian_mu(0.55 * self.epsilon, self.delta / 2)
        return gaussian_mu(self.epsilon, self.delta)

    @property
    def mu(self) -> float:
        """What the earlier stages have left of it."""
        before = spent_by(self.spent, self.delta).epsilon if self.spent else 0.0
        taken = gaussian_mu(before, self.delta) if before else 0.0
        return math.sqrt(max(0.0, self.whole_mu**2 - taken**2))

    def after(self, entries: Entries) -> "Budget":
        """The budget once these entries are spent too."""
        return replace(self, spent=(*self.spent, *entries))


def count_epsilon(budget: Budget) -> float:
    """What counting the rows or users alone costs."""
    return gaussian_epsilon(math.sqrt(_COUNT_SHARE) * budget.mu, budget.delta)


_watched: ContextVar[list[Entry] | None] = ContextVar("watched", default=None)


@contextmanager
def watching(asked: list[Entry]) -> Iterator[None]:
    """Add each query that any ledger answers in this block to `asked`. An account charges them if their run fails."""
    token = _watched.set(asked)
    try:
        yield
    finally:
        _watched.reset(token)


def note_asked(entry: Entry) -> None:
    """Tell whoever is `watching`."""
    if (asked := _watched.get()) is not None:
        asked.append(entry)


class OverspentError(RuntimeError):
    """More answers were asked for than an entry paid for. That is a bug, and never the user's doing."""


class Query:
    """The answers that one entry has paid for. One row or user may move each by a length of at most 1.

    `Query()` answers exactly and without limit, for a model that claims no privacy. Its `deviation` then only says
    what counts as few. One with noise comes from a `Ledger`.
    """

    def __init__(self, deviation: float = 1.0) -> None:
        self.deviation = deviation
        self.threshold = math.inf  # What a name's noisy count must pass.
        self._answers_left = math.inf
        self._randomness: Randomness | None = None

    @property
    def is_exact(self) -> bool:
        """Whether the answers have no noise."""
        return self._randomness is None

    def sum(self, totals: np.ndarray) -> np.ndarray:
        """These sums over the rows, with noise on each."""
        self._spend()
        return self._noised(totals)

    def count(self, total: float) -> float:
        """One sum, with noise."""
        return float(self.sum(np.array([total]))[0])

    def histogram(self, bins: np.ndarray, size: int, weights: np.ndarray | None = None) -> np.ndarray:
        """The noisy weight of each of `size` bins, from each row's bin. A row in a later bin is left out."""
        return self.sum(np.bincount(bins, weights, size)[:size])

    def choice(self, votes: np.ndarray) -> int:
        """The index with the most votes, after noise."""
        return int(self.sum(votes).argmax())

    def common(self, counts: Mapping[str, float]) -> dict[str, float]:
        """The names that pass the threshold, with their noisy counts."""
        # A name that no row holds must have no chance, or it would show that a row elsewhere does.
        names = sorted(name for name, count in counts.items() if count > 0)
        noisy = self.sum(np.array([counts[name] for name in names]))
        return {name: float(count) for name, count in zip(names, noisy, strict=True) if count > self.threshold}

    def in_parts(self) -> Callable[[np.ndarray], np.ndarray]:
        """One answer that is taken piece by piece. The length of 1 is for all the pieces together."""
        self._spend()
        return self._noised

    def _spend(self) -> None:
        if self._answers_left < 1:
            raise OverspentError("A query was asked more often than its entry in the ledger pays for.")
        self._answers_left -= 1

    def _noised(self, totals: np.ndarray) -> np.ndarray:
        if self._randomness is None:
            return totals.astype(float)
        noise = np.empty(len(totals))
        self._randomness.fill_normal(noise)
        return totals + self.deviation * noise


EXACT = Query()


class Reservation(NamedTuple):
    """A query that is entered and not yet answered. Unlike a `Query`, it can be sent to another process."""

    entry: Entry
    deviation: float
    answers: int


class Noise(Record):
    """The clip norm of a training step, and the noise on the clipped sum as a multiple of it."""

    multiplier: float
    clip: float
    delta: float
    count_multiplier: float | None = None  # On a count that the clipping rule takes from the same batches.

    @property
    def joint_multiplier(self) -> float:
        """Two Gaussian releases from one batch are a single one, whose inverse variances add."""
        if self.count_multiplier is None:
            return self.multiplier
        return self.multiplier / math.hypot(1, self.multiplier / self.count_multiplier)


class Steps:
    """The noise of the training steps that one entry has paid for. It comes from a `Ledger`."""

    def __init__(self, noise: Noise, steps: int, randomness: Randomness) -> None:
        self._noise, self._randomness = noise, randomness
        self._sums_left = self._counts_left = steps

    def draw(self, out: np.ndarray) -> float:
        """The noise for one step's sum of clipped gradients: the flat array `out`, times the number that is returned.

        The caller can scale and add in one pass over the weights.
        """
        deviation = self._spend()
        self._randomness.fill_normal(out)
        return deviation

    def draw_key(self) -> tuple[bytes, float]:
        """In place of `draw`: a key for this step alone, from which a GPU makes the noise, and its deviation."""
        deviation = self._spend()
        return self._randomness.noise_key(), deviation

    def count(self, total: Any) -> Any:
        """A count of some of one step's batch, with noise. It may be a tensor, which then stays on its device."""
        if self._noise.count_multiplier is None or self._counts_left < 1:
            raise OverspentError("A batch was counted more often than the ledger pays for.")
        self._counts_left -= 1
        draw = np.empty(1)
        self._randomness.fill_normal(draw)
        return total + self._noise.count_multiplier * float(draw[0])

    def skip(self, steps: int) -> None:
        """Take note of steps that an earlier attempt at this run has made."""
        self._sums_left -= steps
        self._counts_left -= steps

    def _spend(self) -> float:
        if self._sums_left < 1:
            raise OverspentError("More steps were taken than the ledger pays for.")
        self._sums_left -= 1
        return self._noise.multiplier * self._noise.clip


class Ledger:
    """Answers queries of one set of people with noise, and keeps an entry for each.

    A query is entered in full before its first answer, and cannot be asked more often than was entered. Queries take
    their shares of `budget`. `seed` keys their noise; without it the operating system does. A run that goes on in
    another place opens a ledger there, with its `entries` and `reserved` queries so far.
    """

    def __init__(
        self,
        budget: Budget | None = None,
        seed: int | None = None,
        entries: Entries = (),
        reserved: tuple[Reservation, ...] = (),
    ) -> None:
        self._budget, self.seed = budget, seed
        self.entries, self.reserved = entries, reserved

    @property
    def budget(self) -> Budget:
        """What the shares are of. It may change as noisy answers come in, since each entry holds its own noise."""
        assert self._budget is not None, "This ledger only goes on with what was planned."
        return self._budget

    @budget.setter
    def budget(self, budget: Budget) -> None:
        self._budget = budget

    def key_to(self, *data: object) -> None:
        """Under a seed, make the noise of later queries depend on this data too."""
        self.seed = keyed(self.seed, *data)

    def share_for(self, deviation: float, histograms: int, least: float, most: float) -> float:
        """The share of μ² that gives so many histograms this much noise, kept from `least` to `most`."""
        return min(most, max(least, histograms / (deviation * self.budget.mu) ** 2))

    def query(
        self,
        name: str,
        share: float,
        histograms: int = 1,
        times: int = 1,
        delta_share: float = 0.0,
        names_each: int = 1,
    ) -> Query:
        """A query for `share` of μ², which answers so many `histograms` or other sums, each so many `times`.

        With a share of δ, it can tell which names are common: that is the chance of naming what one unit alone has.
        A unit can add to `names_each` names of a histogram, and each has its chance.
        """
        delta = delta_share * (self.budget.delta - extra_delta(self.budget.spent))
        delta *= CHARGED_NAMES if self.budget.is_charged else 1
        paid = self._enter(name, share, histograms, times, delta)
        note_asked(paid.entry)
        query = _answering(paid, Randomness(keyed(self.seed, len(self.entries), name, paid.deviation)))
        if delta:
            query.threshold = 1 - paid.deviation * float(special.ndtri(delta / histograms / names_each))
        return query

    def count_units(self, units: int, unit: str) -> tuple[int, float]:
        """The number of rows or users with noise, and the deviation of that noise."""
        query = self.query(f"number of {unit}s", _COUNT_SHARE)
        return max(2, round(max(query.count(units), query.deviation))), query.deviation

    def reserve(self, name: str, share: float, histograms: int = 1, times: int = 1) -> None:
        """Enter a query of the trained model now, so that the steps' noise can allow for it. See `claim_reserved`."""
        self.reserved += (self._enter(name, share, histograms, times),)

    def claim_reserved(self, seed: int | None) -> dict[str, Query]:
        """The reserved queries by name, once. `seed` must be keyed by all that decides the trained weights."""
        reserved, self.reserved = self.reserved, ()
        if any(each.entry not in self.entries for each in reserved):
            raise OverspentError("A reserved query has lost its entry in the ledger.")
        randomness = Randomness(seed, purpose="outputs")
        return {each.entry.name: _answering(each, randomness) for each in reserved}

    def steps(self, entry: Entry, noise: Noise, randomness: Randomness) -> Steps:
        """Enter a whole run of training steps, and give their noise."""
        if entry.noise_multiplier > noise.joint_multiplier:
            raise OverspentError("The steps have less noise than their entry in the ledger says.")
        self.entries += (entry,)
        return Steps(noise, entry.steps, randomness)

    def _enter(self, name: str, share: float, histograms: int, times: int, delta: float = 0.0) -> Reservation:
        multiplier = math.sqrt(times / share) / self.budget.mu
        entry = Entry(name=name, noise_multiplier=multiplier, sample_rate=1, steps=times, is_preprocessing=True)
        entry = entry.with_known(delta=delta or None)
        self.entries += (entry,)
        sensitivity = math.sqrt(2 * histograms if self.budget.replaces else histograms)  # One bin falls, another rises.
        return Reservation(entry, multiplier * sensitivity, histograms * times)


def _answering(paid: Reservation, randomness: Randomness) -> Query:
    query = Query(paid.deviation)
    query._randomness, query._answers_left = randomness, paid.answers
    return query
