"""A column of names, and when two spellings are one name.

CSV, Parquet, Excel and pandas each write a value in their own way, so names are compared by a key. From the strictest
to the loosest, the keys are `name_key`, `value_key` and `typed_key`. Each depends on one cell and on nothing else.
"""

import datetime
import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from dpaudit import notices

MISSING = "(missing)"
# NA, NaN and None are left out on purpose: they are also real names (Namibia, "no degree").
MISSING_MARKS = {"", "?", "n/a", "#n/a", "null", "<na>", "\\n", MISSING}
# These usually mean missing too, but not beside a `+`.
DASHES = {"-", "--", "\u2013", "\u2014"}

_BOOLEANS = {"false": "0", "true": "1"}
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")

_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0{1,2}|([+-]?\d+)\.0*")
_SCIENTIFIC = re.compile(r"[+-]?\d(\.\d{1,30})?[eE][+-]\d{1,2}")
_LEADING_ZEROS = re.compile(r"^0+(?=\d+$)")
_LONG_FRACTION = re.compile(r"[+-]?\d+\.\d{7,}(E[+-]\d\d?)?")
_COMMA_FRACTION = re.compile(r"[+-]?(0,\d+|\d+,(\d\d?|\d{4,}))")  # Not 1,250, which may be a thousand and more.
_EXCEL_DIGITS = 15

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{{2,4}}|\d\d?[-/. ]+{_MONTH}[-/, ]+\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})(?:[ T,]+\d.*)?",
    re.IGNORECASE,
)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|[+-]\d\d(:?\d\d)?)?")
_TIME = re.compile(r"\d\d:\d\d:\d\d\.\d+")


@dataclass(frozen=True)
class Column:
    """Row i holds `names[codes[i]]`. Work is done on the few names, never on the many rows."""

    codes: np.ndarray
    names: Sequence[str]  # A tuple, or `ShelvedTexts` for a large column of text.

    @classmethod
    def of(cls, values: Any) -> "Column":
        """A column of any values, spelt as text. None and NaN become blanks."""
        array = np.asarray(values)
        if array.dtype.kind == "O":
            array = np.array(["" if value is None or value != value else str(value) for value in array], str)
        distinct, codes = np.unique(array, return_inverse=True)
        names = [_spell(value) for value in (distinct if array.dtype.kind == "f" else distinct.tolist())]
        return cls(codes.reshape(-1).astype(np.int32), tuple(names))

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: np.ndarray) -> "Column":
        """These rows only. Every name is kept."""
        return Column(self.codes[rows], self.names)

    def counts(self) -> np.ndarray:
        """The number of rows that hold each name."""
        return np.bincount(self.codes, minlength=len(self.names))

    def members(self) -> list[np.ndarray]:
        """The rows that hold each name."""
        return np.split(np.argsort(self.codes, kind="stable"), np.cumsum(self.counts())[:-1])

    def present(self) -> list[str]:
        """The names that some row holds."""
        return [name for name, count in zip(self.names, self.counts(), strict=True) if count]

    def hashes(self) -> np.ndarray:
        """A 64-bit hash of each row's name, whatever its spelling."""
        digests = b"".join(hashlib.sha256(name_key(name).encode(errors="replace")).digest()[:8] for name in self.names)
        return np.frombuffer(digests, "<i8")[self.codes]

    def compacted(self) -> "Column":
        """Without the names that no row holds."""
        used, codes = np.unique(self.codes, return_inverse=True)
        names = self.names.take(used) if hasattr(self.names, "take") else tuple(self.names[index] for index in used)
        return Column(codes.astype(np.int32), names)

    def lookup(self, names: Sequence[str], keep_case: bool = False) -> np.ndarray:
        """Each row's position in `names`, or -1. An exact spelling wins over an equivalent one."""
        return self._positions_in(names, keep_case)[self.codes]

    def match(self, names: Sequence[str], keep_case: bool = False) -> np.ndarray:
        """As `lookup`, for names that another program may have written: `True` also finds `1`."""
        positions = self._positions_in(names, keep_case)
        by_value = {typed_key(name): index for index, name in enumerate(names)}
        for code in np.flatnonzero(positions < 0).tolist():
            positions[code] = by_value.get(typed_key(self.names[code]), -1)
        return positions[self.codes]

    def _positions_in(self, names: Sequence[str], keep_case: bool) -> np.ndarray:
        exact = {name: index for index, name in enumerate(names)}
        loose = {name_key(name, keep_case): index for index, name in enumerate(names)}
        return np.array([exact.get(name, loose.get(name_key(name, keep_case), -1)) for name in self.names], np.int64)

    def rename(self, new_name: Callable[[str], str]) -> "Column":
        """Rename, merging the names that become equal, and sort."""
        renamed = [new_name(name) for name in self.names]
        order = sort_names(set(renamed))
        index = {name: position for position, name in enumerate(order)}
        return Column(np.array([index[name] for name in renamed], np.int32)[self.codes], tuple(order))


@dataclass(frozen=True)
class Groups(Column):
    """A group column. Its merged names depend on all the rows, so it also keeps what a noisy report may go by."""

    written: Column  # Each row's own cell, or its bin.
    declared: tuple[str, ...] = ()
    keep_case: bool = False
    is_binned: bool = False
    is_by_quantile: bool = False

    def take(self, rows: np.ndarray) -> "Groups":
        return replace(self, codes=self.codes[rows], written=self.written.take(rows))


def _spell(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, np.floating):
        return "" if np.isnan(value) else str(value).removesuffix(".0")
    return str(value)


def concatenate(columns: Sequence[Column]) -> Column:
    """The rows of each column in turn, under one list of names."""
    names = tuple(dict.fromkeys(name for column in columns for name in column.names))
    return Column(np.concatenate([column.lookup(names, keep_case=True) for column in columns]), names)


def tidy(column: Column, title: str, keep_case: bool, keep_dashes: bool = False) -> Column:
    """Merge equivalent spellings into the commonest one, and say so. A dash is missing, unless kept or beside a `+`."""
    spellings = defaultdict(list)
    for index in np.argsort(-column.counts(), kind="stable"):
        spellings[name_key(column.names[index], keep_case)].append(column.names[index])
    missing = {MISSING} if keep_dashes or "+" in spellings else {MISSING, *DASHES}
    chosen = {key: MISSING if key in missing else trimmed(names[0]) for key, names in spellings.items()}
    merged = [name for key, names in spellings.items() if len(names) > 1 and key not in missing for name in names]
    if merged:
        notices.warn("spellings-merged", where=title, spellings=merged)
    return column.rename(lambda name: chosen[name_key(name, keep_case)])


def sort_names(names: set[str]) -> list[str]:
    """Numbers in numeric order, then words in alphabetical order, then the missing name."""

    def order(name: str) -> tuple[int, float, str, str]:
        if re.fullmatch(r"[+-]?\d+(\.\d+)?", name) or _SCIENTIFIC.fullmatch(name):
            return 0, float(name), "", name
        return 1 + (name == MISSING), 0.0, name.casefold(), name

    return sorted(names, key=order)


def name_key(name: str, keep_case: bool = False) -> str:
    """Spellings with the same key are one name: `Male` and ` male`, `1`, `01` and `1.0`, `?` and a blank.

    `keep_case` keeps leading zeros too.
    """
    text = " ".join(unicodedata.normalize("NFKC", visible(name)).split())
    if text.casefold() in MISSING_MARKS:
        return MISSING
    if _SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text).normalize():f}"
    if whole := _WHOLE_NUMBER.fullmatch(text):
        text = whole[1] or whole[2]
    text = text.removesuffix(".") or text  # The Adult test file ends each label with one.
    return text if keep_case else _LEADING_ZEROS.sub("", text.casefold())


def value_key(name: str) -> str:
    """A looser key, for names that two programs wrote: `True` is `1`, and `0.50` is `0.5`."""
    key = name_key(name)
    if re.fullmatch(r"[+-]?\d{0,25}\.?\d{1,25}", key):
        return f"{Decimal(key).normalize() + 0:f}"
    return _BOOLEANS.get(key, name_key(name, keep_case=True))


def typed_key(name: str) -> str:
    """`value_key`, for a value that one format may have typed: `2024-03-01 00:00:00.000` is `2024-03-01`."""
    return value_key(without_padding(name))


def without_padding(name: str) -> str:
    """A date, time or fraction without the digits that only its storage adds. Other text is left as it is."""
    text = name.strip().upper()
    if _TIMESTAMP.fullmatch(text):
        return _timestamp(text)
    if _TIME.fullmatch(text):
        return text.rstrip("0").removesuffix(".")
    if _COMMA_FRACTION.fullmatch(text):
        text = name = text.replace(",", ".")
    return _fraction(float(text)) if _LONG_FRACTION.fullmatch(text) else name


def _timestamp(text: str) -> str:
    try:
        timestamp = datetime.datetime.fromisoformat(text)
        return cell_text(timestamp.astimezone(datetime.UTC) if timestamp.tzinfo else timestamp)
    except (ValueError, OverflowError):  # No such day.
        return text


def _fraction(number: float) -> str:
    """Excel keeps 15 digits of a double, and holds the 32-bit 0.1 as 0.100000001490116."""
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if abs(float(single) - number) <= abs(number) * 10.0 ** (1 - _EXCEL_DIGITS):
        return np.format_float_positional(single, trim="-")
    return np.format_float_positional(number, _EXCEL_DIGITS, fractional=False, trim="-")


def cell_text(value: Any) -> str:
    """A typed value as a CSV holds it. None is a blank."""
    if isinstance(value, datetime.datetime) and value.tzinfo is None and value.time() == datetime.time():
        value = value.date()  # Excel and pandas store a date as its midnight.
    if isinstance(value, bytes):
        return f"0x{value.hex()}"
    return "" if value is None else str(value)


def visible(text: str) -> str:
    """The text without zero-width spaces, direction marks and the like, or spaces at its ends."""
    if not text.isascii():
        text = "".join(each for each in text if unicodedata.category(each) != "Cf" and not "\ufe00" <= each <= "\ufe0f")
    return text.strip()


def trimmed(text: str) -> str:
    """The text to show. Joiners stay, since emoji and some scripts need them."""
    return _INVISIBLE.sub("", text).strip()


def looks_missing(name: str) -> bool:
    """Whether this is a mark that people write for no value."""
    return name_key(name) in {MISSING, *DASHES}


def is_date(text: str) -> bool:
    """Whether this is a date, in any of the usual spellings."""
    return bool(_DATE.fullmatch(text.strip()))
