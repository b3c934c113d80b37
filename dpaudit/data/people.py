"""Telling a column that says who a row is about from a code whose name also ends in id, such as `admission_type_id`."""

import re

import numpy as np

from dpaudit import notices
from dpaudit.data.column import Column
from dpaudit.data.names import looks_missing
from dpaudit.data.spec import DataSpec
from dpaudit.data.table import Table, header_key

_PEOPLE = (
    "user|patient|customer|client|subject|person|participant|respondent|student|member|account|employee|speaker|author"
    "|applicant|borrower|donor"
)
_GAP = r"[\s_.-]"
_PERSON = re.compile(rf"(?i)(^|{_GAP})(({_PEOPLE}){_GAP}?(id|uuid|no|nbr|num|number|key|ref|name)|mrn|ssn|email)$")
_IDENTIFIER = re.compile(rf"(?i:(^|{_GAP})(id|uuid)$|^({_PEOPLE})({_GAP}?code)?$|^[pu]id$)|[a-z]I[Dd]$")
FEW_REPEATS = 3  # Fewer people with several rows may be slips of the pen.
_FEW_PEOPLE = 10
_FEW_CODES = 50
_MOST_ROWS_EACH = 50  # Beyond this, a value whose name does not say that it is a person is taken for a code.


def names_person(header: str) -> bool:
    """Whether a column's name says that it identifies a person, as `patient_id` does."""
    return bool(_PERSON.search(header))


def _filled(column: Column) -> np.ndarray:
    return np.array([not looks_missing(name) for name in column.names])[column.codes]


def is_code(header: str, column: Column) -> bool:
    """Whether a column has too few values to identify anyone, whatever its name."""
    filled = column.codes[_filled(column)]
    distinct = len(np.unique(filled))
    if names_person(header):
        return distinct < _FEW_PEOPLE
    return distinct <= min(_FEW_CODES, len(filled) / 2) or len(filled) > _MOST_ROWS_EACH * distinct


def repeats(header: str, column: Column, users: Column | None = None) -> np.ndarray:
    """For each person whom this column seems to name more than once: their rows, or the `users` who hold those."""
    if not (names_person(header) or _IDENTIFIER.search(header)) or is_code(header, column):
        return np.zeros(0, int)
    owners = np.arange(len(column)) if users is None else users.codes
    pairs = np.unique((owners.astype(np.int64) * len(column.names) + column.codes)[_filled(column)])
    counts = np.bincount(pairs % len(column.names))
    return counts[counts > 1]


def warn_of_repeated_people(table: Table, spec: DataSpec, users: Column | None) -> None:
    """ε and the intervals are about rows, or about `users`. Neither holds for a person who is several of those."""
    if names_person(spec.user or ""):
        return
    declared = {header_key(name) for name in (spec.label or "", *spec.group, *spec.categorical, *spec.categories)}
    for header, column in table.columns.items():
        if header_key(header) in declared or (users is not None and not names_person(header)):
            continue
        if len(repeats(header, column, users)) >= FEW_REPEATS:
            notices.warn("identifier-repeats", column=header, rows=repeats(header, column).max())
