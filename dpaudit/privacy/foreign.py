"""What can be said of the privacy of a model that dpaudit did not train."""

import math
from collections.abc import Mapping
from typing import Any

from dpaudit.errors import InputError
from dpaudit.privacy.accounting import History, spent
from dpaudit.privacy.plan import AUDIT_CAVEAT, Privacy


def read_history(accountant: Any) -> History:
    """The history of an Opacus engine, accountant or accountant's state dict, or of a plain list."""
    if accountant is None:
        return ()
    accountant = getattr(accountant, "accountant", accountant)
    try:
        entries = (
            accountant["history"] if isinstance(accountant, Mapping) else getattr(accountant, "history", accountant)
        )
        history = tuple((float(z), float(q), int(steps)) for z, q, steps in entries)
        if all(0 <= z < math.inf and 0 < q <= 1 and 0 < steps < 10**9 for z, q, steps in history):
            return history
    except (TypeError, ValueError, OverflowError, KeyError):
        pass
    raise InputError("The accountant's history is damaged: it must list (noise multiplier, sample rate, steps).")


def foreign_privacy(history: History, delta: float | None, stated: dict[str, Any], warnings: list[str]) -> Privacy:
    """What a history proves. `stated` fields describe the noise, but never give an ε."""
    stated = {key: value for key, value in stated.items() if value is not None}
    if not history:
        return Privacy.unknown("the model's file has no record of private training").model_copy(update=stated)
    if any(z == 0 for z, _, _ in history):
        return Privacy.none()
    if delta is None:
        warnings.append("Opacus does not store δ, so ε is given at δ = 1e-5. --delta sets another.")
    epsilon, accountant = spent(history, delta or 1e-5)
    caveats = [
        AUDIT_CAVEAT,
        "ε was recomputed from the accountant's history. It holds only if the training script sampled by Poisson, "
        "clipped and added noise as that history says.",
    ]
    if len({stretch[:2] for stretch in history}) > 1:
        caveats.append("The noise or sample rate changed during training; ε covers all of it, and the last is shown.")
    return Privacy(
        epsilon=epsilon,
        delta=delta or 1e-5,
        noise_multiplier=history[-1][0],
        max_grad_norm=stated.get("max_grad_norm"),
        sample_rate=history[-1][1],
        steps=sum(steps for _, _, steps in history),
        accountant=accountant,
        caveats=caveats,
        batch_size=stated.get("batch_size"),
        history=history,
    )
