"""Splitting CSV, TSV and their relatives into rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from dpaudit.errors import InputError, brief

SEPARATORS = (",", ";", "\t", "|")
_NAMED = {"tab": "\t", "\\t": "\t", "space": " "}


def split_rows(text: str, name: str, separator: str | None) -> tuple[Iterator[tuple[int, list[str]]], str]:
    """Each row with its line number, and the separator that was used."""
    if declared := re.match(r'"?sep=(.)"?[,;\t|]*(?=[\r\n])', text):  # Excel's hint.
        separator, text = separator or declared[1], text[declared.end() :]
    separator = _NAMED.get(separator or "", separator) or _sniff(text[:200_000])
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"--separator must be one character, or `tab`; got {separator!r}.")
    return _rows(text, name, separator), separator


def _reader(text: str, separator: str):  # type: ignore[no-untyped-def]
    # Lines come from bytes, because StringIO would hold four bytes for each character.
    lines = io.TextIOWrapper(io.BytesIO(text.encode(errors="replace")), encoding="utf-8", newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _rows(text: str, name: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = _reader(text, separator)
    del text
    line = 1
    try:
        for row in reader:
            if reader.line_num > line + 1 and any(cell.count(separator) > 20 and "\n" in cell for cell in row):
                raise csv.Error("a field runs on over many rows")
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {brief(error)}. Check for an unclosed quote.") from None


def _sniff(head: str) -> str:
    """The separator that splits the most rows into one same number of fields."""

    def agreement(separator: str) -> tuple[int, int]:
        try:
            widths = Counter(len(row) for row in islice(_reader(head, separator), 300) if len(row) > 1)
        except csv.Error:
            return 0, 0
        return max(((rows, width) for width, rows in widths.items()), default=(0, 0))

    return max(SEPARATORS, key=agreement)
