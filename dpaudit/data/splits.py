"""Choosing rows: the held-out split, and thinned classes."""

from collections.abc import Mapping

import numpy as np

from dpaudit.data.column import Column
from dpaudit.errors import InputError, suggest


def _ranks(labels: np.ndarray, seed: list[int]) -> np.ndarray:
    """Each row's place in a random order of its class.

    Stored models find their held-out rows through this. It uses PCG64's raw bits, which NumPy never changes.
    """
    order = np.lexsort((np.random.PCG64(seed).random_raw(len(labels)), labels))
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def stratified_split(labels: np.ndarray, share: float, seed: int, stream: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and the rows held out. Every class of two or more rows is on both sides."""
    counts = np.bincount(labels)
    quota = np.minimum(np.maximum(np.round(counts * share), 1), counts - 1)
    held = _ranks(labels, [seed, 10 + stream]) < quota[labels]
    return np.flatnonzero(~held), np.flatnonzero(held)


def thinned(labels: Column, shares: Mapping[str, float], seed: int) -> np.ndarray:
    """The rows that remain when each named class keeps only its share."""
    quota = labels.counts().astype(float)
    for name, share in shares.items():
        index = Column.of([name]).lookup(labels.names)[0]
        if index < 0:
            raise InputError(f"--thin names the class {name!r}, which the data lacks. {suggest(name, labels.names)}")
        quota[index] = round(quota[index] * share)
    return np.flatnonzero(_ranks(labels.codes, [seed, 9]) < quota[labels.codes])
