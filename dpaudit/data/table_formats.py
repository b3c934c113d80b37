"""The binary formats that tables come in: Excel, Parquet, and a zip of one file."""

import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from dpaudit import notices
from dpaudit.data.column import Column
from dpaudit.data.people import names_person
from dpaudit.data.spellings import cell_text
from dpaudit.data.table import header_key
from dpaudit.data.table_rows import HEAD, Rows
from dpaudit.errors import InputError, brief, listing, suggest
from dpaudit.files import MAX_UNPACKED_BYTES

ZIP = b"PK\x03\x04"
PARQUET = b"PAR1"


def _too_large(name: str) -> InputError:
    return InputError(f"{name} unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GB. Use a smaller file.")


def unzipped(content: bytes, name: str) -> bytes:
    """The one file in a zip. A workbook is a zip too, and is returned as it is."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise _too_large(name)
            if "[Content_Types].xml" in archive.namelist():
                return content
            files = [each for each in archive.namelist() if not each.endswith(("/", ".DS_Store"))]
            files = [each for each in files if not each.startswith("__MACOSX")]
            if len(files) != 1:
                raise InputError(
                    f"{name} is an archive of {len(files):,} files, and not a readable table. "
                    "Unpack it, and pass what it holds."
                )
            return archive.read(files[0])
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise InputError(f"{name} is not a readable .xlsx workbook or zip ({brief(error)}). Copy it again.") from None


def sheet_rows(content: bytes, name: str, sheet: str | None) -> Rows:
    """The rows of a workbook's only sheet, or of the one named, as text."""
    return as_text(sheet_cells(content, name, sheet))


def as_text(rows: Iterable[tuple[int, Sequence[Any]]]) -> Rows:
    """Rows of typed cells as a CSV holds them."""
    return ((line, [cell_text(cell) for cell in row]) for line, row in rows)


def sheet_cells(content: bytes, name: str, sheet: str | None) -> Iterator[tuple[int, list[Any]]]:
    """Each row of that sheet with its number, in the types that the sheet holds."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        filled = [page.title for page in book.worksheets if any(any(row) for row in islice(page.values, HEAD))]
        if sheet is not None and sheet not in book.sheetnames:
            raise InputError(f"{name} has no sheet {sheet!r}. {suggest(sheet, book.sheetnames)}")
        if sheet is None and len(filled) > 1:
            raise InputError(f"{name} has several sheets: {listing(filled)}. Pick one with --sheet.")
        page = book[sheet or (filled or book.sheetnames)[0]]
        page.reset_dimensions()  # Some writers declare a wrong size, which would cut rows off.
        rows = [list(row) for row in page.values]
    except InputError:
        raise
    except Exception as error:  # openpyxl raises whatever its XML and zip readers do.
        raise InputError(f"{name} is not a readable .xlsx workbook ({brief(error)}). Save it as CSV.") from None
    width = max(map(len, rows), default=0)
    return ((line, row + [None] * (width - len(row))) for line, row in enumerate(rows, 1))


def read_parquet(content: bytes, name: str, only: Sequence[str] = ()) -> Any:
    """The file as an Arrow table. If it has all of `only`, no other columns but people's are read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        header = file.schema_arrow.names
        if file.metadata.num_rows * len(header) * 8 > MAX_UNPACKED_BYTES:
            raise _too_large(name)
        keys = {header_key(column) for column in only}
        if keys and keys <= {header_key(title) for title in header}:
            header = [title for title in header if header_key(title) in keys or names_person(title)]
        table = file.read(list(dict.fromkeys(header)))
    except (pa.ArrowException, OSError) as error:
        raise _not_parquet(name, error) from None
    if not table.num_rows:
        raise InputError(f"{name} has no rows. Check the export.")
    return table


def _not_parquet(name: str, error: Exception) -> InputError:
    return InputError(f"{name} is not a readable Parquet file ({brief(error)}). Export it again.")


def parquet_columns(content: bytes, name: str, only: Sequence[str]) -> tuple[list[str], list[Column], np.ndarray]:
    """The header, the columns as text and the row numbers. If the file has all of `only`, no others are read."""
    import pyarrow as pa

    table, titles, columns = read_parquet(content, name, only), [], []
    for title, values in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_nested(getattr(values.type, "storage_type", values.type)) or title.startswith("__index_level_"):
            notices.warn("column-nested", column=title, file=name)
            continue
        try:
            encoded = _arrow_text(values).fill_null("").combine_chunks().dictionary_encode()
        except pa.ArrowException as error:
            raise _not_parquet(name, error) from None
        titles.append(title.strip())
        columns.append(Column(encoded.indices.to_numpy(), tuple(encoded.dictionary.to_pylist())))
    return titles, columns, np.arange(1, table.num_rows + 1)


def _arrow_text(values: Any) -> Any:
    """Arrow's own spelling. Stored models know their rows by it, and `typed_key` matches it to other formats'."""
    import pyarrow as pa

    if not isinstance(values.type, pa.BaseExtensionType):
        try:
            return values.cast(pa.string())
        except pa.ArrowException:
            pass  # Bytes that are not text.
    return pa.chunked_array([pa.array([cell_text(value) for value in values.to_pylist()], pa.string())])
