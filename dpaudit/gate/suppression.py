"""Choosing the slices to hide, so that no small count can be worked out from the figures that remain."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from scipy import linalg

from dpaudit.gate.sums import ALL_ROWS, Key, Sums

Counts = Mapping[Key, float]
_MOST_SOLVED = 1500  # Hidden slices. Beyond this, each sum is only judged by itself.
_ROUNDING = 1e-6


def slices_to_hide(
    sizes: Mapping[Key, int],
    least: int,
    hidden_elsewhere: Iterable[Key] = (),
    sums: Sums | None = None,
    hits: Sequence[Counts] = (),
    spared: Collection[Key] = (),
) -> set[Key]:
    """Those with some rows but fewer than `least`, and others that would give them away.

    Each of `hits` counts some of every slice's rows, such as those that a model gets right. Neither those nor the rest
    may be few. A slice in `spared` is the last choice for covering another.
    """
    sums = sums or Sums(sizes)
    counts = [sizes, *hits, *({key: sizes[key] - n for key, n in each.items()} for each in hits)]
    search = _Search(sums, sizes, counts, least, spared)
    hidden = {key for each in counts for key, n in each.items() if key and search.is_few(n)}
    hidden |= set(hidden_elsewhere) & set(sizes)
    while more := search.by_each_sum(hidden) or search.by_all_sums(hidden):
        hidden |= more
    # An empty part of a hidden slice would name it, and say what its rows are not.
    return hidden | {key for key, n in sizes.items() if not n and any(frozenset([pair]) in hidden for pair in key)}


class _Search:
    def __init__(
        self, sums: Sums, sizes: Mapping[Key, int], counts: list[Counts], least: int, spared: Collection[Key]
    ) -> None:
        self.sums, self.sizes, self.counts, self.least, self.spared = sums, sizes, counts, least, spared

    def is_few(self, count: float) -> bool:
        return _ROUNDING < count < self.least - _ROUNDING

    def _cover(self, keys: Iterable[Key], hidden: set[Key]) -> set[Key]:
        """The one of these slices that is least missed, if any is still shown."""
        shown = [key for key in keys if key and key not in hidden]
        order = self.sums.position
        return {min(shown, key=lambda key: (key in self.spared, self.sizes[key], order[key]))} if shown else set()

    def by_each_sum(self, hidden: set[Key]) -> set[Key]:
        """What the shown parts leave over of a shown total must be neither one hidden slice, nor few itself."""
        found = set(hidden)
        for total, parts in self.sums.sums:
            unknown = [key for key in (total, *parts) if key in found]
            shown = [key for key in parts if key not in found]
            left = [self._of(total, parts, each) - sum(each.get(key, 0) for key in shown) for each in self.counts]
            is_whole = sum(self.sizes[key] for key in parts) == self._of(total, parts, self.sizes)
            if (len(unknown) == 1 and is_whole) or (total not in found and any(map(self.is_few, left))):
                found |= self._cover(parts, found) or self._cover([total], found)
        return found - hidden

    @staticmethod
    def _of(total: Key, parts: list[Key], counts: Counts) -> float:
        return sum(counts.get(key, 0) for key in parts) if total == ALL_ROWS else counts.get(total, 0)

    def by_all_sums(self, hidden: set[Key]) -> set[Key]:
        """Several sums together can fix a slice that no one of them does."""
        unknown = [key for key in self.sums.keys if key in hidden]
        if not 0 < len(unknown) <= _MOST_SOLVED:
            return set()
        equations = self.sums.equations(unknown)
        for weights in _solutions(equations[:, [self.sums.position[key] for key in unknown]].toarray()):
            used = np.flatnonzero(abs(equations.T @ weights) > _ROUNDING)
            if more := self._cover((self.sums.keys[index] for index in used), hidden):
                return more
        return set()


def _solutions(equations: np.ndarray) -> np.ndarray:
    """For each unknown that the equations fix, the mix of them that does so."""
    if not equations.size:
        return np.zeros((0, len(equations)))
    inverse = linalg.pinv(equations, atol=_ROUNDING)
    return inverse[np.einsum("ij,ji->i", inverse, equations) > 1 - _ROUNDING]
