"""A table of text, and finding and typing its columns."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpaudit.data import numbers
from dpaudit.data.column import Column
from dpaudit.errors import InputError, suggest

_SAMPLE = 2000


def header_key(name: str) -> str:
    """Headers match whatever their case, and whether words are joined by spaces, dashes or underscores."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@dataclass(frozen=True)
class Table:
    """Named columns of text."""

    name: str
    columns: dict[str, Column]
    lines: np.ndarray  # Each row's line in the file, for messages.
    decimal: str | None = None  # The decimal mark, if it is known for certain.
    separator: str | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: np.ndarray) -> "Table":
        """These rows only."""
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return Table(self.name, columns, self.lines[rows], self.decimal, self.separator)

    def find(self, wanted: str, role: str) -> str:
        """The header that `wanted` means. `role` is what asked for it, such as --label."""
        if wanted in self.columns:
            return wanted
        matches = [name for name in self.columns if header_key(name) == header_key(wanted)]
        if len(matches) == 1:
            return matches[0]
        raise InputError(f"{self.name} has no column {wanted!r}, which {role} needs. {suggest(wanted, self.columns)}")

    def parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's numbers, NaN where missing, and which rows hold other text."""
        return numbers.parse_column(self.columns[name], self._decimal_of(name))

    def numbers(self, name: str, remedy: str) -> np.ndarray:
        """A column that must hold numbers or missing marks only."""
        values, is_text = self.parse(name)
        for bad, what in ((is_text, "not a number"), (np.isinf(values), "infinite")):
            if bad.any():
                row, column = int(bad.argmax()), self.columns[name]
                raise InputError(
                    f"{self.name}, line {self.lines[row]}: {column.names[column.codes[row]][:60]!r} in column "
                    f"{name!r} is {what}. {remedy}"
                )
        return values

    def _decimal_of(self, name: str) -> str:
        if self.decimal:
            return self.decimal
        # A column's own values decide; failing that, the rest of the table does.
        own = self._evidence[name]
        marks = set(own) - {"either"} or {mark for found in self._evidence.values() for mark in found} - {"either"}
        if len(marks) == 1:
            return marks.pop()
        unclear = own.get("either")
        if unclear and (self.separator == ";" or "," in unclear or "," in marks):
            raise InputError(
                f"In column {name!r} of {self.name}, {unclear!r} could hold a decimal mark or a thousands "
                "separator. Pass --decimal . or --decimal , to say which."
            )
        return "."

    @cached_property
    def _evidence(self) -> dict[str, dict[str, str]]:
        return {name: numbers.decimal_evidence(column.names[:_SAMPLE]) for name, column in self.columns.items()}
