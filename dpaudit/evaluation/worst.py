"""The one meaning of "worst slice": the lowest accuracy. Tables, plots, findings, sweeps and gates all use it."""

from collections.abc import Sequence

from dpaudit.evaluation.slices import Slice

HEADLINE_ROWS = 30


def worst_first(slices: Sequence[Slice]) -> list[int]:
    """The positions of the slices from the lowest accuracy up, with those that have no rows last."""
    return sorted(range(len(slices)), key=lambda index: (slices[index].accuracy is None, slices[index].accuracy or 0))


def worst_slice(slices: Sequence[Slice]) -> Slice:
    """The slice with the lowest accuracy."""
    return slices[worst_first(slices)[0]]


def large_enough(slices: Sequence[Slice]) -> list[Slice]:
    """The slices to pick a headline from, since a tiny one would be the worst by chance. All, if none is large."""
    return [each for each in slices if each.n >= HEADLINE_ROWS] or list(slices)
