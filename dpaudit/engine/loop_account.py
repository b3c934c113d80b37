"""`PrivateLoop(account=...)`: the whole run is charged before its first step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from dpaudit.engine.mechanism import DEFAULT_EPSILON
from dpaudit.privacy.account import read_account
from dpaudit.privacy.charging import Price, Spend, Tab, charge, charging, open_tab, reserved
from dpaudit.privacy.ledger import Budget, count_epsilon
from dpaudit.privacy.statement import Privacy, default_delta


@contextmanager
def reserved_in(path: str, options: Mapping[str, float], is_resumed: bool) -> Iterator[None]:
    """Hold room in the account for a loop with these options, before it takes a record."""
    delta = options.get("delta") or default_delta(int(options.get("records", 1)))
    epsilon = options.get("epsilon", DEFAULT_EPSILON)
    if "sigma" in options:  # What its steps cost follows from the count.
        epsilon = count_epsilon(Budget(epsilon, delta))
    with charging(Tab.at(path, "PrivateLoop")), reserved([] if is_resumed else [Price(epsilon, delta)], "record"):
        yield


def charge_loop(privacy: Privacy, resumed_at: int | None, is_seeded: bool) -> None:
    """A loop's caller sees every step, also those after a saved state. So a resumed loop pays for its own steps."""
    tab, ledger = open_tab(), privacy.ledger
    assert tab and ledger and privacy.delta
    if resumed_at is not None and read_account(tab.path).charge_for(ledger):
        ledger = (ledger[-1].replace(steps=ledger[-1].steps - resumed_at),)
    charge(Spend(ledger=ledger, delta=privacy.delta, is_seeded=is_seeded))
