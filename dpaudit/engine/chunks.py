"""Ways to cut a sampled batch into chunks that fit in memory. Each record is in exactly one, so the sum is the same.

Padding repeats a record of its chunk. The model can take that wherever it can take the chunk, and at a weight of 0 its
gradient and its norm are 0.
"""

import math
from collections.abc import Iterator

import numpy as np

from dpaudit.engine.base import BatchedDataset
from dpaudit.errors import InputError

Chunks = Iterator[tuple[np.ndarray, int]]  # Each one's indices, and how many of the last ones are padding.

SHORTEST = 1 / 16  # Of the longest record's length. However short a record is, it needs some memory of its own.
_LEAST_FILLED = 16  # A chunk that fills less than one part in so many is not worth a pass of its own.


def split_evenly(batch: np.ndarray, chunk: int, multiple: int = 1) -> Chunks:
    """Chunks of about `chunk` indices, each padded to a `multiple`."""
    if not len(batch):
        return iter(())
    multiple = min(multiple, chunk)
    count = -(-len(batch) // (chunk + chunk // 4))  # A little over is better than one tiny chunk more.
    size = -(-len(batch) // (count * multiple)) * multiple
    return _split(batch, size, multiple)


def split_fixed(batch: np.ndarray, chunk: int, usual_limit: int) -> Chunks:
    """Chunks of one size, at most `chunk`, that cover `usual_limit` records with little padding.

    A larger batch takes more of them.
    """
    count = math.ceil(usual_limit / chunk)
    size = min(chunk, 8 * math.ceil(usual_limit / count / 8))
    return _split(batch, size, size)


def split_by_length(batch: np.ndarray, chunk: int, lengths: np.ndarray) -> Chunks:
    """Chunks of like length, with at most the tokens of `chunk` longest records. `lengths` are shares of theirs."""
    waiting = batch[np.argsort(-lengths[batch], kind="stable")]
    while len(waiting):
        longest = lengths[waiting[0]]
        fitting = int(chunk / max(longest, SHORTEST))
        # A GPU has room for the whole batch, and would spend most of its time on padding.
        alike = int(np.count_nonzero(lengths[waiting[:fitting]] >= longest / 2))
        count = max(alike, fitting // _LEAST_FILLED)
        yield waiting[:count], 0
        waiting = waiting[count:]


def relative_lengths(dataset: BatchedDataset) -> np.ndarray | None:
    """Each record's length as a share of the longest, if the data set gives `lengths`."""
    if (given := getattr(dataset, "lengths", None)) is None:
        return None
    lengths = np.asarray(given, float)
    if lengths.shape != (len(dataset),) or not (np.isfinite(lengths) & (lengths >= 0)).all():
        raise InputError("The data set's `lengths` must hold a number of tokens for each record.")
    return lengths / max(1, lengths.max())


def spread_by(sizes: np.ndarray) -> np.ndarray:
    """The indices of five records from the smallest to the largest, in no order."""
    ranks = (np.array([0.5, 0, 1, 0.25, 0.75]) * (len(sizes) - 1)).astype(int)
    return np.argsort(sizes, kind="stable")[ranks]


def _split(batch: np.ndarray, size: int, multiple: int) -> Chunks:
    for start in range(0, len(batch), size):
        part = batch[start : start + size]
        padding = -len(part) % multiple
        yield (np.concatenate([part, part[-1:].repeat(padding)]) if padding else part), padding
