"""The account: one running total for all that is released about one set of people, in a file.

Each run may be chosen after seeing the last. Composing privacy loss distributions is then not valid, but adding μ² is:
runs that stop before the sum passes a limit are Gaussian DP at that limit (Smith and Thakurta 2022; Koskela et al.
2022). Sampled steps and thresholded names are μ-Gaussian DP but for a small chance, and those chances add up too.

    with editing("people.json") as account:
        account.runs.append(Charge.of(ledger, delta=1e-5, account_delta=account.delta, command="train"))
    read_account("people.json").total().epsilon
"""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter

from dpaudit.errors import InputError
from dpaudit.files import read_bytes, write_atomically
from dpaudit.notices import caveat
from dpaudit.privacy.accounting import gaussian_epsilon
from dpaudit.privacy.ledger import Entries, extra_delta, history_of, spent_by
from dpaudit.privacy.risk import dominating_mu
from dpaudit.privacy.statement import Total
from dpaudit.record import Record

FORMAT_VERSION = 1
_KEY = "dpaudit_account"
_MOST_BYTES = 2**27
_LOCK_SECONDS = 120
# The part of δ that the Gaussian total is read at. It is fixed, since a split that followed the results would not hold.
_GAUSSIAN_PART = 0.5
TAIL_SHARE = 0.002  # Of δ, for the outcomes of sampled steps that no Gaussian curve bounds.


class CapError(InputError):
    """The account has too little left."""


class Charge(Record):
    """One run or noisy report. It is `mu`-Gaussian DP but for a chance of `own_delta`.

    A run is `reserved` until its first step, and `started` until it ends. One that `failed` pays for what it had asked.
    """

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    time: str = Field(default_factory=lambda: datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"))
    command: str
    kind: Literal["model", "study", "report", "earlier"] = "model"  # A study's models are never saved.
    status: Literal["reserved", "started", "finished", "failed"] = "finished"
    file: str | None = None
    epsilon: float | None = Field(ge=0)  # Of this run alone. Null for a model without privacy.
    delta: float | None = Field(gt=0, lt=1)
    mu: float = Field(ge=0)
    own_delta: float = Field(ge=0)
    is_seeded: bool = False
    ledger: Entries = ()

    @classmethod
    def of(cls, ledger: Entries, delta: float, account_delta: float, **description: Any) -> Self:
        """What these entries cost. Each is bounded alone, since its noise may follow the answers to earlier ones."""
        tail, square, own_delta = TAIL_SHARE * min(delta, account_delta), 0.0, extra_delta(ledger)
        for multiplier, rate, steps in history_of(ledger):
            if rate == 1:
                square += steps / multiplier**2
            elif steps:
                square += dominating_mu(((multiplier, rate, steps),), tail) ** 2
                own_delta += tail
        figures = {"epsilon": spent_by(ledger, delta).epsilon, "mu": math.sqrt(square), "own_delta": own_delta}
        return cls(ledger=ledger, delta=delta, **figures, **description)

    def is_of(self, ledger: Entries) -> bool:
        """Whether it was for just these entries."""
        return bool(ledger) and [each.to_dict() for each in self.ledger] == [each.to_dict() for each in ledger]


@dataclass
class Account:
    """`cap` and `delta` are fixed before the first run. `unit` is whom the first run protected."""

    delta: float
    cap: float | None = None
    unit: str | None = None
    runs: list[Charge] = field(default_factory=list)

    @property
    def gaussian_delta(self) -> float:
        """The δ at which the sum of μ² is read as an ε."""
        return _GAUSSIAN_PART * self.delta

    def total(self, more: Sequence[Charge] = ()) -> Total:
        """Of all runs, with `more`. Its δ passes the account's only if their own δ take more than their part."""
        runs = [*self.runs, *more]
        limits = [caveat("account-scope")]
        if self.cap is None:
            limits.append(caveat("account-uncapped"))
        if seeded := sum(run.is_seeded for run in runs):
            limits.append(caveat("account-seeded", runs=seeded))
        if exact := sum(run.epsilon is None for run in runs):
            limits.append(caveat("account-not-private", runs=exact))
        return Total(
            epsilon=gaussian_epsilon(math.hypot(*(run.mu for run in runs)), self.gaussian_delta),
            delta=max(self.delta, self.gaussian_delta + sum(run.own_delta for run in runs)),
            cap=self.cap,
            runs=len(runs),
            notices=limits,
        )

    def has_room_for(self, charges: Sequence[Charge]) -> bool:
        """Whether the total with these stays within the cap, if there is one."""
        total = self.total(charges)
        return self.cap is None or (total.epsilon <= self.cap and total.delta <= self.delta)

    def charge_for(self, ledger: Entries) -> Charge | None:
        """The run that paid for a model with these entries. A study may repeat them, but that is another model."""
        return next((run for run in self.runs if run.kind in ("model", "earlier") and run.is_of(ledger)), None)

    def remove(self, ids: Sequence[str]) -> None:
        """Take these runs out."""
        self.runs = [run for run in self.runs if run.id not in ids]


_ACCOUNT = TypeAdapter(Account)


def read_account(path: str) -> Account:
    """The account as it stands. Anything else at that path is an error, and never an empty account."""
    if not os.path.exists(path):
        raise InputError(
            f"There is no account at {path}. {_lookalike(path) or 'Check the path.'} "
            f"To open a new one, run `dpaudit budget account --account {path} --max-epsilon E`."
        )
    content = read_bytes(path, _MOST_BYTES) if os.path.isfile(path) else b"no file"
    if content.strip() and _KEY.encode() not in content[:100]:
        raise InputError(f"{path} is not a dpaudit account. Check the path.")
    damaged = InputError(
        f"The account {path} is damaged or was edited, so its total cannot be trusted. Restore it from a copy."
    )
    try:
        written = json.loads(content)
        version, checksum = int(written.pop(_KEY)), written.pop("checksum")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
        raise damaged from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} is an account of format {version}, from a newer dpaudit. Upgrade dpaudit.")
    if checksum != _checksum(written):
        raise damaged
    try:
        return _ACCOUNT.validate_python(written)
    except ValueError:
        raise damaged from None


@contextmanager
def editing(path: str) -> Iterator[Account]:
    """The account, kept from other runs. It is on the disk when the block ends, and unchanged if that raises."""
    with _locked(path):
        account = read_account(path)
        yield account
        _write(path, account)


def open_account(path: str, cap: float | None, delta: float) -> bool:
    """Make an empty account, unless the path holds something. Returns whether it did."""
    with _locked(path):
        if os.path.lexists(path):
            return False
        _write(path, Account(delta, cap))
        return True


def open_unless_mistyped(path: str, delta: float) -> bool:
    """The same with no cap, for a run. A fresh total in place of a mistyped account's would undercount."""
    if os.path.lexists(path) or not Path(path).parent.is_dir() or _lookalike(path):
        return False
    return open_account(path, None, delta)


def _lookalike(path: str) -> str | None:
    """A sentence about an account that this path may have meant: beside it, or under its name in a folder above."""
    wanted = Path(path).absolute()
    beside = sorted(wanted.parent.glob("*"))
    near = [each for each in beside if get_close_matches(wanted.stem.casefold(), [each.stem.casefold()], cutoff=0.7)]
    near += [folder / wanted.name for folder in wanted.parents[1:]]
    found = next(filter(_is_account, near), None)
    return f"Did you mean {os.path.relpath(found)}?" if found else None


def _is_account(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                return _KEY.encode() in stream.read(100)
    return False


def _checksum(written: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()


def _write(path: str, account: Account) -> None:
    written = _ACCOUNT.dump_python(account, mode="json")
    text = json.dumps({_KEY: FORMAT_VERSION, **written, "checksum": _checksum(written)}, indent=1)
    write_atomically(path, text.encode() + b"\n")
    # The new file is the account only once its folder is on the disk too. Not every file system can be asked for that.
    with suppress(OSError):
        folder = os.open(Path(path).resolve().parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _locked(path: str) -> Iterator[None]:
    import filelock

    target = Path(path).resolve()
    lock = filelock.FileLock(target.with_name(f".{target.name[:100]}.lock"), timeout=_LOCK_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another run has held the account {path} for {_LOCK_SECONDS} seconds. Try again.") from None
    except OSError as error:
        raise InputError(f"Cannot write the account {path}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
