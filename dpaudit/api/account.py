"""A call's --account: opening it, holding room for the call's runs, and stating the total beside the result."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dpaudit import notices
from dpaudit.api.options import OPTIONS
from dpaudit.files import check_outputs
from dpaudit.gate.policy import TOTAL
from dpaudit.privacy.account import read_account
from dpaudit.privacy.charging import Price, Tab, charging, open_tab, reserved, unit_of
from dpaudit.privacy.statement import Privacy

if TYPE_CHECKING:
    from dpaudit.api.call import Call
    from dpaudit.config.settings import Settings

_ONLY_READ = ("card", "export")
_SEE_TO_IT_THEMSELVES = ("budget", "scaffold", "predict")


@contextmanager
def with_account(call: Call) -> Iterator[None]:
    """Charge the call's runs to the account that its options name, if they name one."""
    path, tab = call.settings.account, None
    if path and not os.path.lexists(path) and call.settings.report:
        check_outputs([path, *call.settings.report], inputs=[])  # One that exists is among the call's inputs.
    if path and call.command not in _SEE_TO_IT_THEMSELVES:
        if "account" in OPTIONS[call.command]:
            # A fresh total would pass any rule.
            tab = Tab.at(path, call.command, call.command not in _ONLY_READ and TOTAL not in call.policy.limits)
        else:
            notices.warn("account-unused", command=call.command, file=path)
    with charging(tab):
        yield


@contextmanager
def reserving(settings: Settings, runs: int = 1, saves: bool = True) -> Iterator[None]:
    """Hold room for so many runs by these options. A cap refuses a model without privacy, if the command `saves` it."""
    if (tab := open_tab()) is None:
        yield
        return
    from dpaudit.training.price import prices_of
    from dpaudit.training.resume import resume_path

    config, out = settings.run_config(), settings.out if saves else None
    if saves and not config.is_private:
        tab.require_no_cap(read_account(tab.path))
    resumes = bool(settings.resume and out and resume_path(out).exists())
    prices = prices_of(config, "model" if saves else "study") * runs
    with reserved(prices, unit_of(config.data.user_column), out, resumes):
        yield


def require_room(call: Call, further_runs: int) -> None:
    """Refuse, before a row is read, a study that trains the call's model or recipe so many more times."""
    if (tab := open_tab()) is None or further_runs < 1 or call.settings.resume:
        return
    from dpaudit.training.price import prices_like, prices_of, privacy_of_file

    prices: list[Price] = []
    if isinstance(call.model, str):
        prices = prices_like(privacy_of_file(call.model)) * further_runs
    elif call.model is None:
        prices = prices_of(call.settings.run_config(), "study") * (further_runs + (call.command == "audit"))
    tab.require_room(prices, may_be_cached=call.model is not None or call.command != "audit")


def with_total(privacy: Privacy, is_of_a_model: bool) -> Privacy:
    """The record with the account's total as it stands, if the call has an account."""
    if (tab := open_tab()) is None:
        return privacy
    account = read_account(tab.path)
    total = account.total()
    if is_of_a_model and not (privacy.ledger and account.charge_for(privacy.own_ledgers()[-1])):
        total = total.replace(notices=[*total.notices, notices.caveat("account-lacks-model")])
    return privacy.replace(account=total)
