"""Reading the table as the config will, so that no guess is written that `train` would refuse."""

from dataclasses import replace

from dpaudit import notices
from dpaudit.audits.scaffold.roles import Roles
from dpaudit.data.assemble import load_dataset
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError

QUARTILES = 4


def tried(roles: Roles, spec: DataSpec) -> Roles:
    """The guesses that the table bears out. If it cannot be read even without them, that is an error."""
    if _refusal(roles, spec) is None:
        return roles
    groups, user = [] if spec.group else roles.groups, None if spec.user else roles.user
    kept = replace(roles, groups=[name for name in roles.groups if name not in groups], codes=[])
    if user:
        kept = replace(kept, user=None, dropped=[*kept.dropped, user])
    if refusal := _refusal(kept, spec):
        raise InputError(refusal)

    def attempt(role: str, name: str, trial: Roles) -> Roles:
        if _refusal(trial, spec) is None:
            return trial
        # The refusal may quote a value, so the user is told how to see it.
        note = f"{name!r} could not be used as {role}. `dpaudit train` says why, if you add it to the config."
        return replace(kept, set_aside=(*kept.set_aside, note))

    for name in groups:
        kept = attempt("a group", name, replace(kept, groups=[*kept.groups, name]))
    for name in roles.codes:
        kept = attempt("a code", name, replace(kept, codes=[*kept.codes, name]))
    if user:
        kept = attempt("the user", user, replace(kept, user=user, dropped=roles.dropped))
    return replace(kept, binned=[name for name in roles.binned if name in kept.groups])


def _refusal(roles: Roles, spec: DataSpec) -> str | None:
    bins = {name: [QUARTILES] for name in roles.binned if name in roles.groups}
    columns = {"group": roles.groups, "bin": bins, "drop": roles.dropped, "categorical": roles.codes}
    try:
        with notices.ignored():
            load_dataset(spec.replace(label=roles.label, text=roles.text, user=roles.user, **columns))
    except InputError as error:
        return str(error)
    return None
