"""Reading a table from text, .xlsx or Parquet, as people really save them."""

import io
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice

import numpy as np

from dpaudit import notices
from dpaudit.data import numbers
from dpaudit.data.column import Column, name_key
from dpaudit.data.delimited import split_rows
from dpaudit.data.spec import TableSpec
from dpaudit.data.table import Table, header_key
from dpaudit.errors import InputError, brief, listing, suggest
from dpaudit.files import MAX_UNPACKED_BYTES, read_bytes
from dpaudit.text import decode_text

Rows = Iterator[tuple[int, list[str]]]
_HEAD = 60
_TOTALS = {"total", "totals", "grand total", "sum", "subtotal"}


def read_table(path: str, spec: TableSpec, wanted: Sequence[str] = (), only_wanted: bool = False) -> Table:
    """Read `path`, whose type is told from its contents. `wanted` headers help to find the header row."""
    name = "standard input" if path == "-" else path
    content = read_bytes(path)
    separator, decimal, is_guess = None, spec.decimal, False
    if content.startswith(b"PAR1"):
        return _read_parquet(content, name, wanted if only_wanted else ())
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is an old .xls or a locked workbook. Save it as .xlsx or CSV.")
    if content.startswith(b"PK\x03\x04"):
        rows, decimal = _sheet_rows(content, name, spec.sheet), decimal or "."
    else:
        text, is_guess = decode_text(content, name, spec.encoding)
        rows, separator = split_rows(text, name, spec.separator)
        del text
    del content
    header, body = _find_header(rows, name, wanted)
    keys = {header_key(column) for column in wanted}
    keep = [i for i, title in enumerate(header) if not only_wanted or header_key(title) in keys]
    if only_wanted and not keys <= {header_key(title) for title in header}:
        keep = list(range(len(header)))  # So that the error can list the columns that do exist.
    columns, lines = _collect(_whole_rows(body, header, name), keep)
    if not len(lines):
        raise InputError(f"{name} has a header but no rows. Check the export.")
    named = _name_columns([header[i] for i in keep], columns, name)
    if is_guess:
        _refuse_garbled_merges(named, name)
    return Table(name, named, lines, decimal, separator)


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


def _filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _find_header(rows: Rows, name: str, wanted: Sequence[str]) -> tuple[list[str], Rows]:
    head = list(islice((entry for entry in rows if _filled(entry[1])), _HEAD))
    if not head:
        raise InputError(f"{name} is empty. Check the export.")
    keys = {header_key(column) for column in wanted}
    named = [len(keys & {header_key(cell) for cell in row}) for _, row in head]
    usual = Counter(_filled(row) for _, row in head).most_common(1)[0][0]
    # Title rows fill fewer cells than the data does.
    wide = [i for i, (_, row) in enumerate(head) if _filled(row) >= max(min(2, usual), 0.7 * usual)]
    start = max(wide, key=lambda i: named[i])
    header = [" ".join(cell.split()) for cell in head[start][1]]
    if len(header) < 2:
        raise InputError(f"{name} reads as a single column. Check that it is a table, or pass --separator.")
    if not named[start] and all(numbers.parse(cell, ".") is not None for cell in header):
        raise InputError(f"{name} has no header: line {head[start][0]} holds numbers. Add a row of column names.")
    if start:
        notices.warn("title-rows", rows=start, line=head[start][0], file=name)
    return header, chain(head[start + 1 :], rows)


def _whole_rows(rows: Rows, header: list[str], name: str) -> Rows:
    """The data rows, padded or trimmed to the header's width wherever that loses nothing."""
    width = len(header)
    named = max(i for i, title in enumerate(header) if title) + 1
    skipped = []
    for line, row in rows:
        first = row[0].strip() if row else ""
        plain = first and first != header[0] and first[0] not in "#Tt"
        if not (plain and len(row) == width and row[-1]):  # Most rows need none of these checks.
            filled = _filled(row)
            if not filled:
                continue
            is_note = filled == 1 and first and (named > 2 or len(row) == 1)
            is_total = first.casefold().rstrip(":") in _TOTALS and filled < named
            is_comment = first.startswith("#") and len(row) != width
            if is_note or is_total or is_comment or [" ".join(cell.split()) for cell in row] == header:
                skipped.append(line)
                continue
            if len(row) < named or _filled(row[width:]):
                raise InputError(
                    f"{name}, line {line}: {len(row)} fields, but the header has {named}. "
                    "Quote values that hold the separator, or fix or remove the line."
                )
            row = row[:width] + [""] * (width - len(row))
        yield line, row
    if skipped:
        notices.warn("rows-skipped", file=name, lines=skipped)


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


def _name_columns(header: list[str], columns: list[Column], name: str) -> dict[str, Column]:
    named: dict[str, Column] = {}
    for position, (title, column) in enumerate(zip(header, columns, strict=True), 1):
        if title in named:
            raise InputError(f"{name} has two columns named {title!r}. Rename or remove one.")
        if title:
            named[title] = column
        elif any(value.strip() for value in column.names):
            notices.warn("column-unnamed", position=position, file=name)
    return named


def _sheet_rows(content: bytes, name: str, sheet: str | None) -> Rows:
    import openpyxl

    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{name} unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GB. Use a smaller file.")
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        filled = [page.title for page in book.worksheets if any(any(row) for row in islice(page.values, _HEAD))]
        if sheet is not None and sheet not in book.sheetnames:
            raise InputError(f"{name} has no sheet {sheet!r}. {suggest(sheet, book.sheetnames)}")
        if sheet is None and len(filled) > 1:
            raise InputError(f"{name} has several sheets: {listing(filled)}. Pick one with --sheet.")
        page = book[sheet or (filled or book.sheetnames)[0]]
        page.reset_dimensions()  # Some writers declare a wrong size, which would cut rows off.
        rows = [["" if cell is None else str(cell) for cell in row] for row in page.values]
    except InputError:
        raise
    except Exception as error:  # openpyxl raises whatever its XML and zip readers do.
        raise InputError(f"{name} is not a readable .xlsx workbook ({brief(error)}). Save it as CSV.") from None
    width = max(map(len, rows), default=0)
    return ((line, row + [""] * (width - len(row))) for line, row in enumerate(rows, 1))


def _read_parquet(content: bytes, name: str, only: Sequence[str]) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {}
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        header = file.schema_arrow.names
        if file.metadata.num_rows * len(header) * 8 > MAX_UNPACKED_BYTES:
            raise InputError(f"{name} unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GB. Use a smaller file.")
        keys = {header_key(column) for column in only}
        if keys and keys <= {header_key(title) for title in header}:
            header = [title for title in header if header_key(title) in keys]
        if len(set(header)) < len(header):
            raise InputError(f"{name} has two columns with one name. Rename or remove one.")
        table = file.read(header)
        for title, values in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_nested(values.type) or title.startswith("__index_level_"):
                notices.warn("column-nested", column=title, file=name)
                continue
            encoded = values.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
            columns[title.strip()] = Column(encoded.indices.to_numpy(), tuple(encoded.dictionary.to_pylist()))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a readable Parquet file ({brief(error)}). Export it again.") from None
    if not table.num_rows:
        raise InputError(f"{name} has no rows. Check the export.")
    return Table(name, columns, np.arange(1, table.num_rows + 1), ".", None)
