"""Choosing the slices to hide, so that no small one can be worked out from the totals that remain."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dpaudit.evaluation.slices import Keyed

Key = frozenset[tuple[str | None, str]]  # A slice, as its column and value pairs. A class has the column None.
Sum = tuple[Key, list[Key]]  # A slice, and the slices that add up to it.
_MOST_SOLVED = 1500  # Hidden slices. Beyond this, each sum is only judged by itself.


def key_of(each: Keyed) -> Key:
    """What makes two records be about one slice."""
    return frozenset([*([] if each.class_name is None else [(None, each.class_name)]), *(each.group or {}).items()])


def slices_to_hide(sizes: Mapping[Key, int], least: int, hidden_elsewhere: Iterable[Key] = ()) -> set[Key]:
    """Those with some rows but fewer than `least`, and others that would give them away."""
    hidden = {key for key, n in sizes.items() if key and 0 < n < least} | (set(hidden_elsewhere) & set(sizes))
    sums = _sums(sizes)
    while hidden and (more := _by_each_sum(sums, sizes, hidden, least) or _by_all_sums(sums, sizes, hidden)):
        hidden |= more
    # An empty part of a hidden slice would name it, and say what its rows are not.
    return hidden | {key for key, n in sizes.items() if not n and any(frozenset([pair]) in hidden for pair in key)}


def _sums(sizes: Mapping[Key, int]) -> list[Sum]:
    """Slices on the same columns add up to each coarser slice that is listed, and to all rows."""
    parts: dict[tuple[Key, frozenset[str | None]], list[Key]] = defaultdict(list)
    for key in filter(None, sizes):
        columns = frozenset(column for column, _ in key)
        for total in {frozenset(), *(frozenset([pair]) for pair in key)} - {key}:
            if not total or total in sizes:
                parts[total, columns].append(key)
    return [(total, keys) for (total, _), keys in parts.items()]


def _smallest(keys: Sequence[Key], sizes: Mapping[Key, int], hidden: set[Key]) -> set[Key]:
    shown = [key for key in keys if key and key not in hidden and sizes[key]]
    return {min(shown, key=lambda key: (sizes[key], sorted(map(str, key))))} if shown else set()


def _by_each_sum(sums: list[Sum], sizes: Mapping[Key, int], hidden: set[Key], least: int) -> set[Key]:
    """What a sum leaves over must be neither one hidden slice, nor small itself."""
    more: set[Key] = set()
    for total, parts in sums:
        unknown = [key for key in (total, *parts) if key in hidden or key in more]
        is_small_remainder = total not in unknown and 0 < sum(sizes[key] for key in unknown) < least
        if len(unknown) == 1 or is_small_remainder:
            more |= _smallest(parts, sizes, hidden | more) or _smallest([total], sizes, hidden | more)
    return more


def _by_all_sums(sums: list[Sum], sizes: Mapping[Key, int], hidden: set[Key]) -> set[Key]:
    """Several sums together can fix a slice that no one of them does."""
    if len(hidden) > _MOST_SOLVED:
        return set()
    position = {key: index for index, key in enumerate(sorted(hidden, key=lambda key: sorted(map(str, key))))}
    touching = [(total, parts) for total, parts in sums if not hidden.isdisjoint([total, *parts])]
    equations = np.zeros((len(touching), len(hidden)))
    for row, (total, parts) in zip(equations, touching, strict=True):
        row[[position[key] for key in parts if key in hidden]] = 1
        row[[position[total]] if total in hidden else []] = -1
    is_fixed = np.diag(np.linalg.pinv(equations) @ equations) > 1 - 1e-6
    for key in (key for key, index in position.items() if is_fixed[index]):
        around = [each for total, parts in touching if key == total or key in parts for each in (*parts, total)]
        if more := _smallest(around, sizes, hidden):
            return more
    return set()
