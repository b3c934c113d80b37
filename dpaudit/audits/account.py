"""The account of `budget account` and `scaffold`, which open one and set its cap."""

from dpaudit.config.settings import Settings
from dpaudit.errors import InputError
from dpaudit.privacy.account import Account, editing, open_account, read_account
from dpaudit.privacy.statement import USUAL_DELTA


def account_for(settings: Settings, may_open: bool = False) -> Account:
    """The account that the options name. A config's `max_epsilon` and `delta` are for each run, so set nothing here."""
    path = settings.account
    assert path
    cap = settings.max_epsilon if "max_epsilon" in settings.flags else None
    delta = settings.delta if "delta" in settings.flags else None
    if cap == 0:
        raise InputError("A cap of 0 would refuse every run. Raise --max-epsilon.")
    if cap or may_open:
        open_account(path, cap, delta or USUAL_DELTA)
    account = read_account(path)
    if cap in (None, account.cap) and delta in (None, account.delta):
        return account
    with editing(path) as account:
        if account.cap is not None:
            raise InputError(
                f"The account {path} has a cap of ε = {account.cap:g} at δ = {account.delta:g}, which cannot change. "
                "To judge its total by another limit, put max_total_epsilon in a policy."
            )
        if account.runs:
            raise InputError(
                f"The account {path} has runs already, and a cap or δ that is chosen after seeing them guarantees "
                "nothing. To judge its total by a limit, put max_total_epsilon in a policy."
            )
        account.cap, account.delta = cap, delta or account.delta
    return account
