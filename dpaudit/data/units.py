"""The units of image arrays, which are settled once for both splits."""

from dataclasses import replace

import numpy as np

from dpaudit.data.dataset import Layout, Part, Source
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError


def refuse_if_few(is_beyond: np.ndarray, what: str) -> None:
    """Raise if only a few images are `what`, since they alone would decide how all the others are read."""
    count, total = int(is_beyond.sum()), len(is_beyond)
    if 0 < count <= max(3, total / 100) and count < total:
        raise InputError(
            f"Only {count:,} of {total:,} images have {what}, and they would change how all the others are read. "
            "Correct them, or declare the range with --bounds LOW,HIGH."
        )


def extremes(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each image's least and greatest value."""
    lows = np.concatenate([x.min((1, 2, 3)) for x in arrays])
    highs = np.concatenate([x.max((1, 2, 3)) for x in arrays])
    return lows, highs


def settle_units(source: Source, spec: DataSpec, layout: Layout | None) -> Source:
    """Read whole-numbered images alike: as bytes, which stand for 0 to 1, or as the numbers that they are."""
    parts = [part for part in (source.main, source.test) if part and part.is_whole_numbered and len(part)]
    if source.kind != "image" or not parts:
        return source
    are_bytes = False
    if spec.bounds in (None, (0, 1)):
        lows, highs = extremes([part.array for part in parts])
        refuse_if_few(highs > 1, "a pixel above 1")
        is_wide = (lows < 0) | (highs > 255)
        if layout is None:
            refuse_if_few(is_wide, "a pixel outside 0 to 255")
        are_bytes = highs.max() > 1 and not is_wide.any()

    def settled(part: Part) -> Part:
        if not part.is_whole_numbered:
            return part
        return replace(part, features=part.array.astype(np.uint8 if are_bytes else np.float32, copy=False))

    return replace(source, main=settled(source.main), test=source.test and settled(source.test))
