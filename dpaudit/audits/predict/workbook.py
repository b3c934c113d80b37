"""Rows as an Excel workbook, in which text stays text and no value loses a digit."""

import contextlib
import datetime
import io
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from dpaudit.data.spellings import cell_text
from dpaudit.errors import InputError

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MOST_ROWS, _MOST_COLUMNS, _LONGEST_TEXT, _MOST_DIGITS = 1_048_576, 16_384, 32_767, 15
_REMEDY = "End --out with .csv or .parquet."


def as_workbook(rows: Iterable[list[Any]], height: int, width: int) -> bytes:
    """One sheet of so many rows and columns. What a sheet cannot hold is refused."""
    import openpyxl

    if height > _MOST_ROWS or width > _MOST_COLUMNS:
        raise InputError(f"A sheet holds {_MOST_ROWS:,} rows and {_MOST_COLUMNS:,} columns at most. {_REMEDY}")
    book = openpyxl.Workbook(write_only=True)
    page = book.create_sheet("Predictions")
    with contextlib.closing(page):
        for number, row in enumerate(rows, 1):
            page.append([cell if _keeps_its_type(cell) else _text_cell(page, cell_text(cell), number) for cell in row])
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _keeps_its_type(cell: Any) -> bool:
    if isinstance(cell, int | Decimal):
        return len(Decimal(cell).as_tuple().digits) <= _MOST_DIGITS
    if isinstance(cell, float):
        return math.isfinite(cell)
    if isinstance(cell, datetime.date | datetime.time):  # A sheet has no time zones, and no year before 1900.
        return getattr(cell, "tzinfo", None) is None and getattr(cell, "year", 1900) >= 1900
    return cell is None or isinstance(cell, datetime.timedelta)


def _text_cell(page: Any, text: str, row: int) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if len(text) > _LONGEST_TEXT or _NOT_IN_XML.search(text):
        raise InputError(
            f"A sheet cannot hold {text[:40]!r}, for its row {row}: it has a control character, "
            f"or over {_LONGEST_TEXT:,} characters. {_REMEDY}"
        )
    if not text.startswith(("=", "#")):
        return text or None
    cell = WriteOnlyCell(page, text)
    cell.data_type = "s"  # openpyxl would take it for a formula or an error.
    return cell
