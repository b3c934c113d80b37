"""How slices add up to each other, which is what a reader could use to work a hidden one out."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from scipy import sparse

from dpaudit.data.column import Column
from dpaudit.evaluation.slices import Keyed

Key = frozenset[tuple[str | None, str]]  # A slice, as its column and value pairs. A class has the column None.
Columns = frozenset[str | None]
Sum = tuple[Key, list[Key]]  # A slice, and slices of one table that lie within it.
ALL_ROWS: Key = frozenset()
_MOST_RELATED = 1500  # Slices. Beyond this, only the sums relate them.
_MOST_MEMBERSHIPS = 10**8


def key_of(each: Keyed) -> Key:
    """What makes two records be about one slice."""
    return frozenset([*([] if each.class_name is None else [(None, each.class_name)]), *(each.group or {}).items()])


def columns_of(key: Key) -> Columns:
    """The table that a slice is in."""
    return frozenset(column for column, _ in key)


def without_class(key: Key) -> Key:
    """The group that a cell is a part of. For a class, that is all rows."""
    return frozenset(pair for pair in key if pair[0] is not None)


class Sums:
    """The relations between some slices. Their names give some. `groups` gives more, as when clinics lie in regions."""

    def __init__(self, sizes: Mapping[Key, int], groups: Mapping[str, Column] | None = None) -> None:
        self.keys = sorted({ALL_ROWS, *(key for key, n in sizes.items() if n)}, key=lambda key: sorted(map(str, key)))
        self.position = {key: index for index, key in enumerate(self.keys)}
        parts = _parts_by_name(self.keys)
        whole = [(total, list(keys)) for (total, _), keys in parts.items()]
        others = np.zeros((0, len(self.keys)))
        if groups and len(groups) > 1:
            members = _members(self.keys, sizes, groups)
            whole += _add_nested(parts, members)
            others = self._relations_among(members)
        # The smallest come first: a slice that is covered within a small total leaves the larger ones showing.
        self.sums: list[Sum] = sorted(
            ((total, keys) for (total, _), keys in parts.items()),
            key=lambda each: sizes[each[0]] if each[0] else math.inf,
        )
        equations = sparse.lil_array((len(whole), len(self.keys)))
        for row, (total, keys) in enumerate(whole):
            equations[row, [self.position[key] for key in (total, *keys)]] = [-1, *[1] * len(keys)]
        self._equations = sparse.vstack([equations, sparse.csr_array(others)], "csr")

    def equations(self, unknown: list[Key]) -> sparse.csr_array:
        """Each equation that involves one of these slices, as coefficients of `keys` whose counts add up to zero."""
        weight = abs(self._equations[:, [self.position[key] for key in unknown]]).sum(1)
        return self._equations[np.flatnonzero(weight > 1e-9)]

    def _relations_among(self, members: dict[Key, np.ndarray]) -> np.ndarray:
        """Such as two regions that together are two health boards."""
        kinds = 1 + max((int(each.max()) for each in members.values()), default=0)
        if len(members) > _MOST_RELATED or len(members) * kinds > _MOST_MEMBERSHIPS:
            return np.zeros((0, len(self.keys)))
        matrix = np.zeros((len(members), kinds), np.float32)
        for row, each in zip(matrix, members.values(), strict=True):
            row[each] = 1
        values, vectors = np.linalg.eigh((matrix @ matrix.T).astype(float))
        relations = np.zeros((int((values < 1e-6).sum()), len(self.keys)))
        relations[:, [self.position[key] for key in members]] = vectors[:, values < 1e-6].T
        return relations


def _parts_by_name(keys: list[Key]) -> dict[tuple[Key, Columns], list[Key]]:
    """Slices on the same columns add up to each coarser slice that is listed, and to all rows."""
    parts: dict[tuple[Key, Columns], list[Key]] = defaultdict(list)
    listed = set(keys)
    for key in filter(None, keys):
        for total in [ALL_ROWS, *(frozenset([pair]) for pair in sorted(key, key=str))]:
            if total != key and total in listed:
                parts[total, columns_of(key)].append(key)
    return parts


def _members(keys: list[Key], sizes: Mapping[Key, int], groups: Mapping[str, Column]) -> dict[Key, np.ndarray]:
    """The kinds of row in each slice. A kind is a class with a combination of groups that some row has."""
    combinations = np.unique([column.codes for column in groups.values()], axis=1)
    classes = sorted({name for key in sizes for column, name in key if column is None}) or [""]
    values: dict[str | None, Column] = {
        None: Column(np.repeat(range(len(classes)), combinations.shape[1]), tuple(classes))
    }
    for (title, column), codes in zip(groups.items(), combinations, strict=True):
        values[title] = Column(np.tile(codes, len(classes)), column.names)
    kinds_with = {
        (title, name): kinds
        for title, column in values.items()
        for name, kinds in zip(column.names, column.members(), strict=True)
    }

    def kinds_in(key: Key) -> np.ndarray:
        found = np.arange(len(values[None])) if not key else kinds_with[next(iter(key))]
        for pair in key:
            found = np.intersect1d(found, kinds_with[pair], assume_unique=True)
        return found

    is_possible = np.ones(len(values[None]), bool)
    for key in (key for key, n in sizes.items() if not n and key <= kinds_with.keys()):
        is_possible[kinds_in(key)] = False
    found = {key: kinds_in(key) for key in keys if key <= kinds_with.keys()}
    return {key: kinds[is_possible[kinds]] for key, kinds in found.items() if is_possible[kinds].any()}


def _add_nested(parts: dict[tuple[Key, Columns], list[Key]], members: dict[Key, np.ndarray]) -> list[Sum]:
    """List each slice under any other that holds all of its rows. Returns those new sums that leave nothing over."""
    owners: dict[Columns, np.ndarray] = {}
    keys, named = list(members), set(parts)
    for index, (key, kinds) in enumerate(members.items()):
        owners.setdefault(columns_of(key), np.full(members[ALL_ROWS].max() + 1, -1))[kinds] = index
    for key, kinds in members.items():
        for owner in owners.values():
            first = owner[kinds[0]]
            is_within = first >= 0 and keys[first] != key and (owner[kinds] == first).all()
            if key and is_within and (keys[first], columns_of(key)) not in named:
                parts[keys[first], columns_of(key)].append(key)
    return [
        (total, within)
        for (total, columns), within in parts.items()
        if (total, columns) not in named and sum(len(members[key]) for key in within) == len(members[total])
    ]
