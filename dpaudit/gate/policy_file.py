"""Reading a policy file."""

import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dpaudit.config.files import normal_key, read_mapping
from dpaudit.config.options import NonNegative
from dpaudit.errors import InputError, listing, suggest
from dpaudit.gate.policy import FORBID, Policy
from dpaudit.gate.rules import RULES
from dpaudit.notices.english import CAVEATS

_LEAST, _COLUMNS, _SLICES = "min_slice_size", "columns", "slices"
_SPELLINGS = {"max_equalised_odds_gap": "max_equalized_odds_gap"}


def read_policy(path: str) -> Policy:
    """The policy that a file sets."""
    written = read_mapping(path)
    least = _least_size(written.pop(_LEAST), path) if _LEAST in written else 0
    if not written:
        raise InputError(f"The policy {path} has no rules. Add one, such as `max_epsilon: 3`.")
    forbidden = _codes(written.pop(FORBID), path) if FORBID in written else []
    for_columns = [name for name, rule in RULES.items() if rule.over in ("groups", "cells", "classes and groups")]
    columns = _scoped(written, _COLUMNS, for_columns, path)
    slices = _scoped(written, _SLICES, [name for name, rule in RULES.items() if rule.suits_one_slice], path)
    return Policy(_limits(written, path), forbidden=tuple(forbidden), least_size=least, columns=columns, slices=slices)


def _least_size(text: Any, path: str) -> int:
    if not re.fullmatch(r"\d{1,9}", str(text)):
        raise InputError(f"In {path}, {_LEAST} needs a whole number of test rows; got {text!r}.")
    return int(text)


def _scoped(written: dict[str, Any], key: str, allowed: list[str], path: str) -> dict[str, dict[str, float]]:
    """The limits under `columns` or `slices`, which are taken out of `written`."""
    if key not in written:
        return {}
    scopes = written.pop(key)
    if (
        not isinstance(scopes, dict)
        or not scopes
        or not all(isinstance(each, dict) and each for each in scopes.values())
    ):
        example = "sex: {max_group_gap: 0.1}" if key == _COLUMNS else "sex=Female: {min_accuracy: 0.8}"
        raise InputError(f"In {path}, `{key}` needs indented lines that each give a name and rules, as in `{example}`.")
    found = {name: _limits(rules, path) for name, rules in scopes.items()}
    for name, limits in found.items():
        if unsuited := [rule for rule in limits if rule not in allowed]:
            raise InputError(
                f"In {path}, {unsuited[0]} cannot be set for {name!r} alone. Choose from {listing(allowed, 20)}."
            )
    return found


def _limits(written: dict[str, Any], path: str) -> dict[str, float]:
    limits = {}
    for spelling, text in written.items():
        rule = _SPELLINGS.get(normal_key(spelling), normal_key(spelling))
        if rule not in RULES:
            raise InputError(
                f"{path} has an unknown rule {rule!r}. {suggest(rule, [*RULES, FORBID, _LEAST, _COLUMNS, _SLICES])}"
            )
        if rule in limits:
            raise InputError(f"{path} sets {rule} twice, in two spellings. Keep one.")
        limits[rule] = _limit(rule, text, path)
    return limits


def _codes(written: Any, path: str) -> list[str]:
    items = written.split(",") if isinstance(written, str) else written
    if not isinstance(items, list) or not items:
        raise InputError(f"In {path}, {FORBID} needs a list of codes, such as [seeded, columns-from-data].")
    codes = [str(item).strip().lower().replace("_", "-") for item in items]
    for code in codes:
        if code not in CAVEATS:
            raise InputError(f"In {path}, {FORBID} names an unknown caveat {code!r}. {suggest(code, CAVEATS)}")
    return codes


def _limit(rule: str, text: Any, path: str) -> float:
    try:
        limit = TypeAdapter(NonNegative).validate_python(text)
    except ValidationError:
        advice = "" if RULES[rule].is_share else " Write it with no unit or thousands separator, as in 1500.5."
        raise InputError(f"In {path}, {rule} needs a number of 0 or more; got {text!r}.{advice}") from None
    if RULES[rule].is_share and limit > 1:
        raise InputError(f"In {path}, {rule} is a fraction, so {text} is too large. Write 0.05 or 5%.")
    return limit
