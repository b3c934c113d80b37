"""A column of names, and the rules for when two spellings are one name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit import notices

MISSING = "(missing)"
# NA, NaN and None are left out on purpose: they are also real names (Namibia, "no degree").
_MISSING_MARKS = {"", "?", "n/a", "#n/a", "null", "<na>", "\\n", "-", "--", "\u2013", "\u2014", MISSING}
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0{1,2}|([+-]?\d+)\.0*")


@dataclass(frozen=True)
class Column:
    """Row i holds `names[codes[i]]`. Work is done on the few names, never on the many rows."""

    codes: np.ndarray
    names: tuple[str, ...]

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

    def compacted(self) -> "Column":
        """Without the names that no row holds."""
        used, codes = np.unique(self.codes, return_inverse=True)
        return Column(codes.astype(np.int32), tuple(self.names[index] for index in used))

    def lookup(self, names: Sequence[str], keep_case: bool = False) -> np.ndarray:
        """Each row's position in `names`, or -1. An exact spelling wins over an equivalent one."""
        exact = {name: index for index, name in enumerate(names)}
        loose = {name_key(name, keep_case): index for index, name in enumerate(names)}
        found = [exact.get(name, loose.get(name_key(name, keep_case), -1)) for name in self.names]
        return np.array(found, np.int64)[self.codes]

    def rename(self, new_name: Callable[[str], str]) -> "Column":
        """Rename, merging the names that become equal, and sort."""
        renamed = [new_name(name) for name in self.names]
        order = sort_names(set(renamed))
        index = {name: position for position, name in enumerate(order)}
        return Column(np.array([index[name] for name in renamed], np.int32)[self.codes], tuple(order))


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


def name_key(name: str, keep_case: bool = False) -> str:
    """Spellings with the same key are one name: `Male` and ` male`, `1` and `1.0`, `?` and a blank."""
    text = " ".join(unicodedata.normalize("NFKC", name).split())
    if text.casefold() in _MISSING_MARKS:
        return MISSING
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1] or whole[2]
    text = text.removesuffix(".") or text  # The Adult test file ends each label with one.
    return text if keep_case else text.casefold()


def tidy(column: Column, title: str, keep_case: bool) -> Column:
    """Merge equivalent spellings into the commonest one, and say so."""
    spellings = defaultdict(list)
    for index in np.argsort(-column.counts(), kind="stable"):
        spellings[name_key(column.names[index], keep_case)].append(column.names[index])
    chosen = {key: MISSING if key == MISSING else names[0].strip() for key, names in spellings.items()}
    merged = [name for key, names in spellings.items() if len(names) > 1 and key != MISSING for name in names]
    if merged:
        notices.warn("spellings-merged", where=title, spellings=merged)
    return column.rename(lambda name: chosen[name_key(name, keep_case)])


def sort_names(names: set[str]) -> list[str]:
    """Numbers in numeric order, then words in alphabetical order, then the missing name."""

    def order(name: str) -> tuple[int, float, str, str]:
        if re.fullmatch(r"[+-]?\d+(\.\d+)?", name):
            return 0, float(name), "", name
        return 1 + (name == MISSING), 0.0, name.casefold(), name

    return sorted(names, key=order)
