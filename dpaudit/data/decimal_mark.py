"""Which decimal mark a column uses. `1.001` is a thousand and one under the other, so a few cells cannot decide."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from dpaudit.data.column import Column
from dpaudit.data.numbers import parse

_SAMPLE = 2000  # Of a column's distinct values.


@dataclass
class Evidence:
    """`rows` counts the rows that need each mark. `unclear` ones read differently by each."""

    rows: Counter[str] = field(default_factory=Counter)
    unclear: int = 0
    example: str = ""  # Of an unclear one.

    @classmethod
    def of(cls, columns: Iterable[Column]) -> "Evidence":
        """What the values of these columns show."""
        found = cls()
        for column in columns:
            for text, rows in zip(column.names[:_SAMPLE], column.counts().tolist(), strict=False):
                if rows and ("." in text or "," in text):
                    found._add(text, rows)
        return found

    def _add(self, text: str, rows: int) -> None:
        point, comma = parse(text, "."), parse(text, ",")
        if (point is None) != (comma is None):
            self.rows["." if comma is None else ","] += rows
        elif point is not None and point != comma and not math.isnan(point):
            self.unclear += rows
            self.example = self.example or text

    def settles(self, unclear: int) -> str | None:
        """The one mark that is needed, if enough rows need it to decide for so many unclear ones."""
        if len(self.rows) != 1:
            return None
        ((mark, rows),) = self.rows.items()
        is_enough = rows >= max(2, unclear) or rows >= max(5, unclear / 50)  # One row never decides for another.
        return mark if is_enough or not unclear else None
