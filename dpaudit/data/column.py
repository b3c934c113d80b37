"""A column of names."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit import notices
from dpaudit.data.names import DASHES, MISSING, name_key, sort_names, trimmed
from dpaudit.data.spellings import typed_key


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

    def hashes(self) -> np.ndarray:
        """A 64-bit hash of each row's name, whatever its spelling."""
        digests = b"".join(hashlib.sha256(name_key(name).encode(errors="replace")).digest()[:8] for name in self.names)
        return np.frombuffer(digests, "<i8")[self.codes]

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

    def match(self, names: Sequence[str], keep_case: bool = False) -> np.ndarray:
        """As `lookup`, for names that another program may have written: `True` also finds `1`."""
        own = Column(np.arange(len(self.names)), self.names).lookup(names, keep_case)
        by_value = {typed_key(name): index for index, name in enumerate(names)}
        for position in np.flatnonzero(own < 0):
            own[position] = by_value.get(typed_key(self.names[position]), -1)
        return own[self.codes]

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
