"""What can be said of the privacy of a model that dpaudit did not train."""

import math
from collections.abc import Mapping
from typing import Any

from dpaudit import notices
from dpaudit.errors import InputError
from dpaudit.privacy.history import History
from dpaudit.privacy.ledger import ledger_of
from dpaudit.privacy.statement import Privacy

_USUAL_DELTA = 1e-5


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
        delta or _USUAL_DELTA,
        noise_multiplier=last_noise,
        max_grad_norm=clip,
        sample_rate=last_rate,
        batch_size=batch_size,
    )
    privacy = privacy.with_caveats(notices.caveat("foreign-history"))
    if len({stretch[:2] for stretch in history}) > 1:
        privacy = privacy.with_caveats(notices.caveat("noise-schedule"))
    return privacy
