"""Guessing what each column of a table is for. Nothing but the columns' names leaves this module."""

import re
from dataclasses import dataclass

import numpy as np

from dpaudit.data.people import FEW_REPEATS, is_code, names_person, repeats
from dpaudit.data.slips import names_identifier
from dpaudit.data.spec import DataSpec
from dpaudit.data.table import Table, header_key
from dpaudit.errors import InputError, listing

_LABELS = ("label", "target", "y", "class", "outcome", "category", "intent")
_GROUPS = re.compile(
    r"(?i)(^|[\s_.-])(sex|gender|race|ethnicity|ethnic|age|religion|disability|nationality)($|[\s_.-])"
)
_FEW_VALUES = 20
_WORDS_OF_TEXT = 4


@dataclass(frozen=True)
class Roles:
    """`binned` are the groups that hold numbers, and `codes` the numbers that stand for categories."""

    label: str
    has_two_classes: bool
    groups: list[str]
    binned: list[str]
    dropped: list[str]
    codes: list[str]
    user: str | None
    text: str | None
    set_aside: tuple[str, ...] = ()  # Guesses that the table did not bear out, each with the reason.


def guess_roles(table: Table, spec: DataSpec) -> Roles:
    """Whatever `spec` states is kept."""
    label = table.find(spec.label, "--label") if spec.label else _label(table)
    others = [name for name in table.columns if name != label]
    groups = [table.find(name, "--group") for name in spec.group] or [name for name in others if _GROUPS.search(name)]
    binned = [name for name in groups if _distinct(table, name) > _FEW_VALUES and not table.parse(name)[1].any()]
    named = [name for name in others if (names_identifier(name) or names_person(name)) and name not in groups]
    codes = [name for name in named if is_code(name, table.columns[name])]
    identifiers = [name for name in named if name not in codes]
    user = table.find(spec.user, "--user") if spec.user else _user(table, others, groups)
    texts = [name for name in others if name not in identifiers and _is_text(table, name)]
    return Roles(
        label=label,
        has_two_classes=_distinct(table, label) == 2,
        groups=groups,
        binned=binned,
        dropped=[name for name in identifiers if name != user] + texts[1:],
        codes=[name for name in codes if name != user and not table.parse(name)[1].any()],
        user=user,
        text=next(iter(texts), None),
    )


def _user(table: Table, others: list[str], groups: list[str]) -> str | None:
    """A column that is named after people comes first. Then the one with the most values, as stores hold customers."""
    repeating = [
        name for name in others if name not in groups and len(repeats(name, table.columns[name])) >= FEW_REPEATS
    ]
    return max(repeating, key=lambda name: (names_person(name), _distinct(table, name)), default=None)


def _distinct(table: Table, name: str) -> int:
    return len({value.strip().casefold() for value in table.columns[name].names} - {""})


def _label(table: Table) -> str:
    by_key = {header_key(name): name for name in table.columns}
    named = [by_key[key] for key in _LABELS if key in by_key]
    with_classes = [
        name for name in table.columns if 2 <= _distinct(table, name) <= _FEW_VALUES and not _GROUPS.search(name)
    ]
    if not named and not with_classes:
        raise InputError(
            f"No column of {table.name} looks like classes. Name one of {listing(table.columns, 20)} with --label."
        )
    return named[0] if named else ([name for name in with_classes if not names_identifier(name)] or with_classes)[-1]


def _is_text(table: Table, name: str) -> bool:
    values = table.columns[name].names
    if len(values) <= len(table) / 2:
        return False
    words = [len(value.split()) for value in values[:1000]]
    return bool(np.mean(words) >= _WORDS_OF_TEXT)
