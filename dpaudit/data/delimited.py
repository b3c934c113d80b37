"""Splitting CSV, TSV and their relatives into rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from dpaudit import notices
from dpaudit.errors import InputError, brief

SEPARATORS = (",", ";", "\t", "|")
_LONGEST_FIELD = 2**24
_NAMED = {"tab": "\t", "\\t": "\t", "space": " "}


def split_rows(text: str, name: str, separator: str | None) -> tuple[Iterator[tuple[int, list[str]]], str]:
    """Each row with its line number, and the separator that was used."""
    if declared := re.match(r'"?sep=(.)"?[,;\t|]*(?=[\r\n])', text):  # Excel's hint.
        separator, text = separator or declared[1], text[declared.end() :]
    separator = _NAMED.get(separator or "", separator) or _sniff(text[:200_000].encode(errors="replace"))
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"--separator must be one character, or `tab`; got {separator!r}.")
    return _rows(text.encode(errors="replace"), name, separator), separator


def _reader(content: bytes, separator: str, strict: bool = False) -> Any:
    # Lines come from bytes, because StringIO would hold four bytes for each character.
    lines = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _rows(content: bytes, name: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    reader = _reader(content, separator)
    lines: list[bytes] = []
    prose, suspects = 0, []
    line = 1
    try:
        for row in reader:
            if reader.line_num > line:  # A quote has run over the end of a line, and may have swallowed records.
                lines = lines or content.splitlines(keepends=True)
                spanned = lines[line - 1 : reader.line_num]
                next(_reader(b"".join(spanned), separator, strict=True))
                if _look_like_records(spanned, len(row), separator.encode(), lines[0]):
                    suspects.append(line)
                else:
                    prose += 1
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {brief(error)}. Check for an unclosed quote.") from None
    if 10 * len(suspects) > prose:
        raise InputError(f"{name}, line {suspects[0]}: a field runs on over other rows. Check for an unclosed quote.")
    if suspects:  # Among much prose, some resembles records by chance.
        notices.warn("quotes-suspect", file=name, lines=suspects)


def _look_like_records(lines: list[bytes], width: int, separator: bytes, header: bytes) -> bool:
    """Whether most of these lines have a record's number of fields. In prose, a space follows each comma."""
    spaced = separator + b" "
    counts = [line.count(separator) - (0 if spaced in header else line.count(spaced)) for line in lines if line.strip()]
    whole = counts.count(width - 1)
    return width > 1 and whole >= 2 and whole > len(counts) / 2


def _sniff(head: bytes) -> str:
    """The separator that splits the most rows into one same number of fields."""

    def agreement(separator: str) -> tuple[int, int]:
        try:
            widths = Counter(len(row) for row in islice(_reader(head, separator), 300) if len(row) > 1)
        except csv.Error:
            return 0, 0
        return max(((rows, width) for width, rows in widths.items()), default=(0, 0))

    return max(SEPARATORS, key=agreement)
