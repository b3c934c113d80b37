"""Text as a row of numbers, so that a record with text is split, hashed and sent to workers like any other."""

import unicodedata

import numpy as np

from dpaudit.data.column import Column

TEXT_WIDTH = 340  # Numbers. They hold 2,040 bytes, about as much as an encoder reads.
_BYTES = 6  # In each number. A float64 holds them exactly.


def pack(column: Column) -> np.ndarray:
    """A row for each text, cut to its first 2,040 bytes. Spaces and line ends count alike."""
    content = np.zeros((len(column.names), TEXT_WIDTH * _BYTES), np.uint8)
    for row, text in zip(content, column.names, strict=True):
        encoded = " ".join(unicodedata.normalize("NFC", text).split()).encode(errors="replace")[: len(row)]
        row[: len(encoded)] = np.frombuffer(encoded, np.uint8)
    words = np.zeros((len(content), TEXT_WIDTH, 8), np.uint8)
    words[..., :_BYTES] = content.reshape(len(content), TEXT_WIDTH, _BYTES)
    return words.view("<i8")[..., 0].astype(float)[column.codes]


def unpack(rows: np.ndarray) -> list[str]:
    """The texts again."""
    content = np.ascontiguousarray(rows, "<i8").view(np.uint8).reshape(len(rows), TEXT_WIDTH, 8)[..., :_BYTES]
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in content]
