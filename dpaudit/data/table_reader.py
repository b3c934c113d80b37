"""Reading a table from text, .xlsx or Parquet, as people really save them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice

import numpy as np

from dpaudit import notices
from dpaudit.data.column import Column
from dpaudit.data.delimited import split_rows
from dpaudit.data.names import name_key
from dpaudit.data.people import names_person
from dpaudit.data.spec import TableSpec
from dpaudit.data.table import Table, header_key
from dpaudit.data.table_formats import PARQUET, ZIP, parquet_columns, sheet_rows, unzipped
from dpaudit.data.table_rows import Body, Rows, find_header
from dpaudit.errors import InputError
from dpaudit.files import read_bytes
from dpaudit.text import decode_text


def read_table(
    path: str,
    spec: TableSpec,
    wanted: Sequence[str] = (),
    only_wanted: bool = False,
    dropped: Sequence[str] = (),
    to_score: bytes | None = None,
) -> Table:
    """Read `path`, whose type is told from its contents. `wanted` headers help to find the header row.

    `to_score` is the content of a file of rows to score. A row that holds only an id is then a record, and the columns
    that are not wanted need no names.
    """
    name = "standard input" if path == "-" else path
    content = read_bytes(path) if to_score is None else to_score
    if content.startswith(ZIP):
        content = unzipped(content, name)
    unneeded = set(map(header_key, dropped)) - set(map(header_key, wanted))
    separator, decimal, is_guess = None, spec.decimal, False
    if content.startswith(PARQUET):
        header, columns, lines = parquet_columns(content, name, wanted if only_wanted else ())
        return Table(name, _name_columns(header, columns, name, unneeded), lines, ".")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is an old .xls or a locked workbook. Save it as .xlsx or CSV.")
    if content.startswith(ZIP):
        rows, decimal = sheet_rows(content, name, spec.sheet), decimal or "."
    else:
        text, is_guess = decode_text(content, name, spec.encoding)
        rows, separator = split_rows(text, name, spec.separator)
        del text
    del content
    header, rows = find_header(rows, name, wanted, spec.columns)
    keep = _columns_to_keep(header, wanted if only_wanted else ())
    body = Body(name, header, keeps_lone_cells=to_score is not None)
    columns, lines = _records(body, rows, keep)
    if to_score is not None:
        unneeded = set(map(header_key, header)) - set(map(header_key, wanted))
    named = _name_columns([header[i] for i in keep], columns, name, unneeded)
    if is_guess:
        _refuse_garbled_merges(named, name)
    return Table(name, named, lines, decimal, separator, doubtful_lines=tuple(body.doubtful))


def _columns_to_keep(header: list[str], only: Sequence[str]) -> list[int]:
    keys, wanted = list(map(header_key, header)), set(map(header_key, only))
    if wanted and wanted <= set(keys):
        return [index for index, key in enumerate(keys) if key in wanted or names_person(header[index])]
    return list(range(len(header)))  # If one is missing, the error can then list the columns that do exist.


def _records(body: Body, rows: Rows, keep: list[int]) -> tuple[list[Column], np.ndarray]:
    columns, lines = _collect(body.whole_rows(rows), keep)
    is_record = body.records(columns[0] if keep[0] == 0 else None, lines)
    if not is_record.any():
        raise InputError(f"{body.name} has a header but no rows. Check the export.")
    if is_record.all():
        return columns, lines
    return [column.take(is_record).compacted() for column in columns], lines[is_record]


def _refuse_garbled_merges(columns: dict[str, Column], name: str) -> None:
    """Under a wrong guess at the encoding, two names can look like two spellings of one.

    A Western word has plain letters side by side, which a garbled name in another script does not.
    """
    for title, column in columns.items():
        first_spelling: dict[str, str] = {}
        for spelling in (text.strip(" ") for text in column.names if not text.isascii()):
            other = first_spelling.setdefault(name_key(spelling), spelling)
            if other != spelling and not re.search("[A-Za-z]{2}|[0-9]{2}", spelling):
                raise InputError(
                    f"{name} is not UTF-8, and in the encoding guessed for it, {other!r} and {spelling!r} in column "
                    f"{title!r} would count as one name. Pass --encoding, such as shift_jis or cp1252."
                )


def _collect(rows: Rows, keep: list[int]) -> tuple[list[Column], np.ndarray]:
    """Store each column as codes, in batches, so that memory follows the distinct values."""
    codes: list[dict[str, int]] = [defaultdict(count().__next__) for _ in keep]
    parts: list[list[np.ndarray]] = [[np.empty(0, np.int32)] for _ in keep]
    lines = [np.empty(0, np.int64)]
    while batch := list(islice(rows, 500)):
        line_numbers, records = zip(*batch, strict=True)
        lines.append(np.array(line_numbers))
        cells = list(zip(*records, strict=True))
        for index, known, part in zip(keep, codes, parts, strict=True):
            part.append(np.fromiter(map(known.__getitem__, cells[index]), np.int32, len(batch)))
    columns = [Column(np.concatenate(part), tuple(known)) for known, part in zip(codes, parts, strict=True)]
    return columns, np.concatenate(lines)


def _name_columns(header: list[str], columns: list[Column], name: str, unneeded: set[str]) -> dict[str, Column]:
    named: dict[str, Column] = {}
    for position, (title, column) in enumerate(zip(header, columns, strict=True), 1):
        if not title:
            if "" not in unneeded and any(value.strip() for value in column.names):
                notices.warn("column-unnamed", position=position, file=name)
        elif title not in named:
            named[title] = column
        elif header_key(title) not in unneeded:
            if not np.array_equal(column.lookup(named[title].names, keep_case=True), named[title].codes):
                raise InputError(f"{name} has two columns named {title!r}, which differ. Rename one, or --drop both.")
            notices.warn("column-repeated", column=title, file=name)
    return named
