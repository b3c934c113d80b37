"""Telling a table's header and records from its titles, notes and totals."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from dpaudit import notices
from dpaudit.data import numbers
from dpaudit.data.column import Column
from dpaudit.data.names import name_key, trimmed
from dpaudit.data.table import header_key
from dpaudit.errors import InputError

Rows = Iterator[tuple[int, list[str]]]  # Each row, with its line number.
HEAD = 60  # The rows in which the header is looked for.
_TOTALS = {"total", "totals", "grand total", "sum", "subtotal"}


def _filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def find_header(rows: Rows, name: str, wanted: Sequence[str], declared: list[str]) -> tuple[list[str], Rows]:
    """The column names, and the rows below them. With `declared` names, the file needs no header."""
    head = list(islice((entry for entry in rows if _filled(entry[1])), HEAD))
    if not head:
        raise InputError(f"{name} is empty. Check the export.")
    keys = {header_key(column) for column in wanted if column}
    usual = Counter(_filled(row) for _, row in head).most_common(1)[0][0]
    # Title rows fill fewer cells than the data does.
    wide = [i for i, (_, row) in enumerate(head) if _filled(row) >= max(min(2, usual), 0.7 * usual)]
    if declared:
        line, row = head[wide[0]]
        if len(row) < len(declared) or _filled(row[len(declared) :]):
            raise InputError(f"--columns names {len(declared)} columns, but line {line} of {name} has {len(row)}.")
        return declared, chain(head, rows)
    start = max(wide, key=lambda i: len(keys & {header_key(cell) for cell in head[i][1]}))
    line, header = head[start][0], [" ".join(trimmed(cell).split()) for cell in head[start][1]]
    if len(header) < 2 and keys != {header_key(header[0])}:
        raise InputError(f"{name} reads as a single column. Check that it is a table, or pass --separator.")
    _check_is_header(header, [row for _, row in head[start + 1 :]], keys, name, line)
    if start:
        notices.warn("title-rows", rows=start, line=line, file=name)
    return header, chain(head[start + 1 :], rows)


def _check_is_header(header: list[str], below: list[list[str]], wanted: set[str], name: str, line: int) -> None:
    """A header's cells are not numbers, and do not come again in their own columns."""
    keys = [header_key(title) for title in header]
    below = [row for row in below if len(row) == len(header) and list(map(header_key, row)) != keys]
    is_number = [numbers.parse(title, ".") is not None for title in header]
    recurs = [any(row[i].strip() == title for row in below) for i, title in enumerate(header)]
    like_data = sum(number or again for number, again in zip(is_number, recurs, strict=True))
    if like_data < 0.6 * len(header):
        return
    is_usable = wanted and wanted <= set(keys) and len(set(keys)) == len(keys)
    counted = [numbers.parse(title, ".") for title, number in zip(header, is_number, strict=True) if number]
    counts_up = len(counted) > 1 and (np.diff(np.array(counted, float)) == 1).all()  # Pixels, years or pandas' default.
    if counts_up and (wanted & set(keys) or not all(is_number)):
        return
    if not is_usable and (all(is_number) or any(recurs) or not wanted & set(keys)):
        raise InputError(
            f"{name} has no header, it seems: line {line} looks like a record. Name its {len(header)} columns in "
            "order with --columns A,B,..., or add a row of names."
        )
    notices.warn("header-like-data", file=name, line=line)


@dataclass
class Body:
    """The rows below a header. A row that may be a note is passed on, and judged once all records are known."""

    name: str
    header: list[str]
    keeps_lone_cells: bool = False  # Whether a row of one cell that does not read as a note is a record.
    skipped: list[int] = field(default_factory=list)  # Line numbers.
    doubtful: dict[int, str] = field(default_factory=dict)  # From a line number to its first cell.

    def whole_rows(self, rows: Rows) -> Rows:
        """The rows, padded or trimmed to the header's width wherever that loses nothing."""
        width = len(self.header)
        named = max(i for i, title in enumerate(self.header) if title) + 1
        keys = [header_key(title) for title in self.header[:named]]
        beginnings = {key[:1] for key in keys} | {key[:1].upper() for key in keys} | set("#TtSsGg\ufeff")
        worth_a_look = set(keys) | {header_key(total) for total in _TOTALS}
        for line, row in rows:
            first = row[0].strip() if row else ""
            is_full = first and len(row) == width and row[-1]
            if is_full and (first[0] not in beginnings or header_key(first) not in worth_a_look):
                yield line, row  # Most rows need no more than this.
                continue
            filled = _filled(row)
            if not filled:
                continue
            if self._repeats_header(row[:named], keys, line) or (first.startswith("#") and len(row) != width):
                self.skipped.append(line)
                continue
            is_lone = filled == 1 and first and (named > 2 or len(row) == 1)
            if is_lone or (_is_total(first) and filled < named):
                self.doubtful[line] = first
            elif len(row) < named or _filled(row[width:]):
                raise InputError(
                    f"{self.name}, line {line}: {len(row)} fields, but the header has {named}. "
                    "Quote values that hold the separator, or fix or remove the line."
                )
            yield line, row[:width] + [""] * (width - len(row))

    def _repeats_header(self, row: list[str], keys: list[str], line: int) -> bool:
        if not row or header_key(row[0]) not in keys:
            return False
        found = [header_key(cell) for cell in row]
        if found != keys and sorted(found) == sorted(keys):
            raise InputError(
                f"{self.name}, line {line}: the header comes again, with its columns in another order. "
                "Give the joined files the same order."
            )
        return found == keys

    def records(self, first_column: Column | None, lines: np.ndarray) -> np.ndarray:
        """Which rows are records. The others are reported. `first_column` is None if nothing needs it."""
        is_record = ~np.isin(lines, list(self.doubtful))
        last = lines[is_record].max(initial=0)
        unexplained = []
        values = first_column.take(is_record).present() if self.doubtful and first_column else []
        known = {name_key(value) for value in values}
        holds_numbers = bool(values) and all(numbers.parse(value, ".") is not None for value in values[:100])
        for line, text in self.doubtful.items():
            if name_key(text) in known or (holds_numbers and numbers.parse(text, ".") is not None):
                is_record[np.searchsorted(lines, line)] = True
            elif _is_total(text) or text.startswith("#") or (line > last and _reads_as_note(text)):
                self.skipped.append(line)
            elif self.keeps_lone_cells:
                is_record[np.searchsorted(lines, line)] = True
            else:
                unexplained.append(line)
        if self.skipped:
            notices.warn("rows-skipped", file=self.name, lines=sorted(self.skipped))
        if unexplained:
            notices.warn("rows-unexplained", file=self.name, lines=unexplained)
        return is_record


def _is_total(text: str) -> bool:
    return text.casefold().rstrip(":") in _TOTALS


def _reads_as_note(text: str) -> bool:
    return " " in text or ":" in text or not any(map(str.isalnum, text))
