"""Charging the runs of one call to an account: reserve before a row is read, and pay before the first step.

    with charging(Tab("people.json", "train")):
        with reserved([Price(epsilon=1, delta=1e-5)], "record"):  # Refused here, if the cap has no room.
            ...  # Read the rows, and plan the run from noisy answers.
            charge(Spend(ledger=entries, delta=1e-5))  # The real cost takes the reservation's place.

Without an account, none of this does anything. A process that is killed leaves its reservation in the total.
"""

import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, Context
from typing import Any, Literal, NamedTuple

from pydantic import Field

from dpaudit import notices
from dpaudit.errors import InputError
from dpaudit.privacy.account import TAIL_SHARE, Account, CapError, Charge, editing, open_unless_mistyped, read_account
from dpaudit.privacy.accounting import History, gaussian_epsilon, gaussian_mu
from dpaudit.privacy.ledger import (
    CHARGED_NAMES,
    Entries,
    Entry,
    extra_delta,
    is_poisson,
    ledger_of,
    training_steps,
    watching,
)
from dpaudit.privacy.statement import USUAL_DELTA, Total
from dpaudit.record import Record
from dpaudit.stats import rounded_up

Kind = Literal["model", "study", "report"]

# Sampled steps have heavier tails than the Gaussian of the same ε and δ, so their μ is reserved this much higher.
_MARGIN, _LEAST_MARGIN = 1.06, 1.01
_LEAST_PAID = 0.7  # Of its target's μ². A run on many rows takes a smaller δ, and so costs less.
_OWN_DELTA_SHARE = 0.1 * CHARGED_NAMES + TAIL_SHARE  # The most that a run's names and steps usually take of its δ.


class Price(NamedTuple):
    """What a run is expected to cost, before it has read a row. Its ε includes the `earlier` stages of its weights."""

    epsilon: float
    delta: float
    kind: Kind = "model"
    earlier: tuple[Entries, ...] = ()
    steps: History = ()  # Steps that cost this ε, if the options settle their rate and number.

    def margin_in(self, account: Account) -> float:
        """A report samples nothing. A run whose steps are not known is likely to have tails like the last one's."""
        if self.kind == "report":
            return _LEAST_MARGIN
        if self.steps:
            return _margin_like(Charge.of(ledger_of(self.steps), self.delta, account.delta, command=""))
        trained = [run for run in account.runs if training_steps(run.ledger) and run.kind != "report"]
        return _margin_like(trained[-1]) if trained else _MARGIN

    def reservation_in(self, account: Account, command: str) -> Charge:
        """What is held for the run until its real cost is known."""
        mu = self.margin_in(account) * gaussian_mu(self.epsilon, self.delta)
        square = mu**2 - _paid_for(self.earlier, account)
        figures = {"mu": math.sqrt(max(0.0, square)), "own_delta": _OWN_DELTA_SHARE * self.delta}
        described: dict[str, Any] = {"command": command, "kind": self.kind, "status": "reserved"}
        return Charge(epsilon=self.epsilon, delta=self.delta, **figures, **described)


class Spend(Record):
    """What one run or report spends. The account takes one `id` once, so a run from the cache is not paid twice."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    ledger: Entries
    delta: float
    unit: str | None = "record"  # As `unit_of` gives it. None if the run failed before that was known.
    kind: Kind = "model"
    earlier: tuple[Entries, ...] = ()  # The stages that its weights went through, on the same people.
    is_seeded: bool = False
    is_resumed: bool = False


def unit_of(user_column: str | None) -> str:
    """Whom an ε protects, as an account names it."""
    return f"user ({user_column})" if user_column else "record"


@dataclass
class _Reservation:
    """The runs of one block: those still to be paid for, those under way, and the queries that no run has paid for."""

    file: str | None
    waiting: list[Charge] = field(default_factory=list)
    started: list[str] = field(default_factory=list)
    asked: list[Entry] = field(default_factory=list)


class Tab:
    """One call's dealings with the account at `path`."""

    def __init__(self, path: str, command: str) -> None:
        self.path, self.command = path, command
        self._reservation = _Reservation(None)

    @classmethod
    def at(cls, path: str, command: str, may_open: bool = True) -> "Tab":
        """For the account at this path. If there is none, and it `may_open` one, that has no cap."""
        if may_open and open_unless_mistyped(path, USUAL_DELTA):
            notices.warn("account-opened", file=path)
        read_account(path)
        return cls(path, command)

    def total(self) -> Total:
        """As it stands now."""
        return read_account(self.path).total()

    def require_room(self, prices: Sequence[Price], may_be_cached: bool = False) -> None:
        """Refuse these runs unless all fit. Only the rows can tell which are cached, if this command has any there."""
        account = read_account(self.path)
        if may_be_cached and any(run.kind == "study" and run.command == self.command for run in account.runs):
            prices = [price for price in prices if price.kind != "study"]
        self._estimates(account, prices)

    @contextmanager
    def reserved(self, prices: Sequence[Price], unit: str | None, file: str | None, resumes: bool) -> Iterator[None]:
        """See the function of this name."""
        reservation, replayed = _Reservation(file), []
        if prices:
            with editing(self.path) as account:
                self._require_unit(account, unit)
                if resumes:
                    replayed = [entry for run in _could_go_on(account, prices[0]) for entry in run.ledger]
                reservation.waiting = [] if replayed else self._estimates(account, prices)
                account.runs += reservation.waiting
        outer, self._reservation = self._reservation, reservation
        has_failed = True
        try:
            with watching(reservation.asked):
                yield
            has_failed = False
        finally:
            self._reservation = outer
            # A failure can depend on noisy answers, so trying again until one succeeds is not free.
            asked = tuple(entry for entry in reservation.asked if has_failed and entry not in replayed)
            if prices or reservation.started:
                self._close(reservation, _spend_of(asked, unit), has_failed)

    def _close(self, reservation: _Reservation, unpaid: Spend | None, has_failed: bool) -> None:
        with editing(self.path) as account:
            account.remove([run.id for run in reservation.waiting])
            if unpaid:  # It has been asked already, so no cap can refuse it.
                account.runs.append(self._cost(account, unpaid).replace(status="failed"))
                account.unit = account.unit or unpaid.unit
            if not has_failed:
                ended = reservation.started
                account.runs = [run.replace(status="finished") if run.id in ended else run for run in account.runs]

    def expect(self, price: Price) -> None:
        """Raise the next run's reservation to this price."""
        waiting = self._reservation.waiting
        if not waiting:
            return
        with editing(self.path) as account:
            account.remove([waiting[0].id])
            raised = max(waiting[0], self._estimates(account, [price])[0], key=lambda run: run.mu)
            account.runs.append(raised)
        waiting[0] = raised

    def charge(self, spend: Spend) -> None:
        """Enter the real cost in place of one reservation, or refuse it."""
        if not is_poisson(entry for ledger in (spend.ledger, *spend.earlier) for entry in ledger):
            raise InputError(HIDDEN_STATE)
        reservation, before = self._reservation, read_account(self.path)
        if any(run.id == spend.id for run in before.runs):
            return
        # The accountant takes a moment, so it works before the lock is taken.
        cost = self._cost(before, spend)
        if reservation.file and spend.kind == "model" and not reservation.started:
            cost = cost.replace(status="started", file=reservation.file)
        earlier = [
            Charge.of(ledger, spend.delta, before.delta, command="--init", kind="earlier")
            for ledger in spend.earlier
            if not before.charge_for(ledger)
        ]
        with editing(self.path) as account:
            self._require_unit(account, spend.unit)
            account.unit = account.unit or spend.unit
            account.remove([run.id for run in reservation.waiting[:1]])
            unfinished = [run for run in account.runs if spend.is_resumed and run.status == "started"]
            begun = [run for run in unfinished if run.is_of(spend.ledger)]
            if not begun:
                account.runs += earlier
                self._require_fit(account, cost, spend)
                account.runs.append(cost)
        reservation.started.append(begun[0].id if begun else cost.id)
        del reservation.waiting[:1]
        reservation.asked.clear()

    def charge_without_privacy(self, file: str | None) -> None:
        """List a model that no total covers. A cap leaves no room for one."""
        with editing(self.path) as account:
            self.require_no_cap(account)
            nothing: dict[str, Any] = {"epsilon": None, "delta": None, "mu": 0, "own_delta": 0}
            account.runs.append(Charge(command=self.command, **nothing).with_known(file=file))

    def require_no_cap(self, account: Account) -> None:
        """For a model without privacy."""
        if account.cap is not None:
            raise CapError(
                f"A model without privacy would pass any cap, and the account {self.path} has one. To measure what "
                "privacy costs, pass --twin to `disparity`: a twin is never saved, and is not charged."
            )

    def _cost(self, account: Account, spend: Spend) -> Charge:
        described = {"id": spend.id, "command": self.command, "kind": spend.kind, "is_seeded": spend.is_seeded}
        return Charge.of(spend.ledger, spend.delta, account.delta, **described)

    def _estimates(self, account: Account, prices: Sequence[Price]) -> list[Charge]:
        """The reservations for these prices, if they fit."""
        estimates = [price.reservation_in(account, self.command) for price in prices]
        if estimates and not account.has_room_for(estimates):
            raise self._refusal(account, estimates, largest_epsilon(account, prices[0], len(prices)))
        return estimates

    def _require_fit(self, account: Account, cost: Charge, spend: Spend) -> None:
        if account.has_room_for([cost]):
            return
        if self._reservation.waiting and not self._reservation.asked:
            # A worker asked a study's queries, and this refusal tells of their answers.
            self._reservation.asked += [entry for entry in spend.ledger if entry.is_preprocessing]
        # What it has asked so far is charged, and a smaller run of this recipe would have as heavy a tail.
        asked = sum(each.steps / each.noise_multiplier**2 for each in self._reservation.asked if each.sample_rate == 1)
        left = _left(account) - asked + _paid_for(spend.earlier, account)
        raise self._refusal(account, [cost], _epsilon_within(left, _margin_like(cost), spend.delta))

    def _refusal(self, account: Account, refused: Sequence[Charge], fitting: float) -> CapError:
        now, then = account.total(), account.total(refused)
        what, flag = "This run", "--report-epsilon" if refused[0].kind == "report" else "--epsilon"
        if len(refused) > 1:
            what = f"These {len(refused):,} runs"
        if then.epsilon <= (account.cap or 0):
            room = account.delta - account.gaussian_delta - sum(run.own_delta for run in account.runs)
            most = rounded_down(max(0.0, room) / _OWN_DELTA_SHARE / len(refused), figures=1)
            advice = f"Pass --delta {most:g} or less." if most else "None is left."
            return CapError(f"{what} would take more δ than the account {self.path} has left. {advice}")
        each = " for each" if len(refused) > 1 else ""
        advice = f"The largest {flag} that fits is {fitting:g}{each}." if fitting else "Nothing is left."
        if fitting and self.command == "sweep":  # Its --epsilon would only add to the values that it tries.
            advice = f"As many fit at ε = {fitting:g}. List fewer or smaller values under `grid`, or lower --seeds."
        return CapError(
            f"{what} would take the account {self.path} from ε = {rounded_up(now.epsilon)} to "
            f"{rounded_up(then.epsilon)}, past its cap of {account.cap:g}. {advice}"
        )

    def _require_unit(self, account: Account, unit: str | None) -> None:
        if unit and account.unit not in (None, unit):
            raise InputError(
                f"The account {self.path} is for each {account.unit}, and this ε is for each {unit}, so they do not "
                "add up. Use the same --user in every run."
            )


HIDDEN_STATE = "A hidden-state ε is not DP-SGD's, so no account can add it to other runs. Leave out --hidden-state."


def _could_go_on(account: Account, price: Price) -> list[Charge]:
    """The unfinished runs that have paid about this price."""
    square = _LEAST_PAID * gaussian_mu(price.epsilon, price.delta) ** 2 - _paid_for(price.earlier, account)
    return [run for run in account.runs if run.status == "started" and run.mu**2 >= square]


def _spend_of(asked: Entries, unit: str | None) -> Spend | None:
    """The queries of a run that failed before its first step."""
    return Spend(ledger=asked, delta=max(USUAL_DELTA, 2 * extra_delta(asked)), unit=unit) if asked else None


def _margin_like(run: Charge) -> float:
    assert run.epsilon is not None and run.delta is not None
    return max(_MARGIN, _LEAST_MARGIN * run.mu / gaussian_mu(run.epsilon, run.delta))


def _paid_for(stages: Sequence[Entries], account: Account) -> float:
    """The μ² of those of these stages that the account holds."""
    return sum(run.mu**2 for run in map(account.charge_for, stages) if run)


def _left(account: Account) -> float:
    """Of μ²."""
    return gaussian_mu(account.cap or 0, account.gaussian_delta) ** 2 - sum(run.mu**2 for run in account.runs)


def _epsilon_within(square: float, margin: float, delta: float) -> float:
    return rounded_down((1 - 1e-6) * gaussian_epsilon(math.sqrt(max(0.0, square)) / margin, delta))


def largest_epsilon(account: Account, like: Price, runs: int = 1) -> float:
    """The largest ε at which so many runs like this one still fit under the account's cap."""
    return _epsilon_within(
        _left(account) / runs + _paid_for(like.earlier, account), like.margin_in(account), like.delta
    )


def rounded_down(value: float, figures: int = 3) -> float:
    """Never above the truth."""
    return float(Context(figures, ROUND_FLOOR).create_decimal(value))


# What is being charged: an account, or a list that a worker's run hands back to whoever has the account.
_open: ContextVar[Tab | list[Spend] | None] = ContextVar("open", default=None)


@contextmanager
def charging(target: Tab | list[Spend] | None) -> Iterator[None]:
    """Charge the runs of this block to `target`."""
    token = _open.set(target)
    try:
        yield
    finally:
        _open.reset(token)


@contextmanager
def collecting(spends: list[Spend]) -> Iterator[None]:
    """Add what one run spends to `spends`, also if it fails before its first step."""
    asked: list[Entry] = []
    try:
        with charging(spends), watching(asked):
            yield
    except Exception:
        if not spends and (unpaid := _spend_of(tuple(asked), None)):
            spends.append(unpaid.replace(kind="study"))
        raise


def open_tab() -> Tab | None:
    """That of the account which this code is charged to, if it has one at hand."""
    target = _open.get()
    return target if isinstance(target, Tab) else None


def reserved(
    prices: Sequence[Price], unit: str | None = None, file: str | None = None, resumes: bool = False
) -> AbstractContextManager[None]:
    """Hold these prices for the runs of this block, or refuse them all. What no run has paid is then given back.

    A run that writes a `file` can be resumed. One that `resumes` holds nothing, if an unfinished run is paid for.
    """
    tab = open_tab()
    return tab.reserved(prices, unit, file, resumes) if tab else nullcontext()


def expect(price: Price) -> None:
    """For a run that names its noise, whose ε is known only once its rows are counted."""
    if tab := open_tab():
        tab.expect(price)


def charge(spend: Spend) -> None:
    """Pay for a run before its first step, or for a noisy report before it is shown. A cap may refuse it."""
    target = _open.get()
    if isinstance(target, Tab):
        target.charge(spend)
    elif target is not None:
        target.append(spend)
