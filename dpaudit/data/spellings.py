"""One value, as CSV, Parquet, Excel and pandas each write it. Each function looks at one cell and nothing else."""

import datetime
import re
from typing import Any

import numpy as np

from dpaudit.data.names import value_key

_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|[+-]\d\d(:?\d\d)?)?")
_TIME = re.compile(r"\d\d:\d\d:\d\d\.\d+")
_LONG_FRACTION = re.compile(r"[+-]?\d+\.\d{7,}(E[+-]\d\d?)?")
_COMMA_FRACTION = re.compile(r"[+-]?(0,\d+|\d+,(\d\d?|\d{4,}))")  # Not 1,250, which may be a thousand and more.
_EXCEL_DIGITS = 15


def cell_text(value: Any) -> str:
    """A typed value as a CSV holds it. None is a blank."""
    if isinstance(value, datetime.datetime) and value.tzinfo is None and value.time() == datetime.time():
        value = value.date()  # Excel and pandas store a date as its midnight.
    if isinstance(value, bytes):
        return f"0x{value.hex()}"
    return "" if value is None else str(value)


def typed_key(name: str) -> str:
    """`value_key`, for a value that one format may have typed: `2024-03-01 00:00:00.000` is `2024-03-01`."""
    return value_key(without_padding(name))


def without_padding(name: str) -> str:
    """A date, time or fraction without the digits that only its storage adds. Other text is left as it is."""
    text = name.strip().upper()
    if _MOMENT.fullmatch(text):
        return _moment(text)
    if _TIME.fullmatch(text):
        return text.rstrip("0").removesuffix(".")
    if _COMMA_FRACTION.fullmatch(text):
        text = name = text.replace(",", ".")
    return _fraction(float(text)) if _LONG_FRACTION.fullmatch(text) else name


def _moment(text: str) -> str:
    try:
        moment = datetime.datetime.fromisoformat(text)
        return cell_text(moment.astimezone(datetime.UTC) if moment.tzinfo else moment)
    except (ValueError, OverflowError):  # No such day.
        return text


def _fraction(number: float) -> str:
    """Excel keeps 15 digits of a double, and holds the 32-bit 0.1 as 0.100000001490116."""
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if abs(float(single) - number) <= abs(number) * 10.0 ** (1 - _EXCEL_DIGITS):
        return np.format_float_positional(single, trim="-")
    return np.format_float_positional(number, _EXCEL_DIGITS, fractional=False, trim="-")
