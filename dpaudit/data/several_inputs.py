"""Records of several arrays, as for `forward(x_num, x_cat)`. They are kept side by side in one flat row."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from dpaudit.data.dataset import NetworkInput
from dpaudit.errors import InputError

_LARGEST_ID = 2**24  # A 32-bit float holds every whole number up to this.


def packed(arrays: Mapping[str, np.ndarray], name: str) -> tuple[np.ndarray, tuple[NetworkInput, ...]]:
    """One row for each record, and where each input lies in it. `name` is for messages."""
    if len({each.shape[:1] for each in arrays.values()}) > 1:
        shapes = ", ".join(f"{key} {each.shape}" for key, each in arrays.items())
        raise InputError(f"In {name}, the inputs differ in their number of rows: {shapes}.")
    parts, inputs, start = [], [], 0
    for key, array in arrays.items():
        if array.dtype.kind not in "buif" or array.ndim < 1 or not array.size:
            raise InputError(f"In {name}, {key} must be a numeric array with rows; it is {array.dtype} {array.shape}.")
        if array.dtype == np.uint8 and array.ndim == 4:
            array = array / np.float32(255)
        if _type_of(array) == "integer" and np.abs(array).max() > _LARGEST_ID:
            raise InputError(f"In {name}, {key} holds ids above {_LARGEST_ID:,}, the limit. Renumber them.")
        parts.append(array.reshape(len(array), -1).astype(np.float32))
        columns = list(range(start, start + parts[-1].shape[1]))
        inputs.append(NetworkInput(name=key, shape=array.shape[1:], type=_type_of(array), columns=columns))
        start += len(columns)
    return np.hstack(parts), tuple(inputs)


def _type_of(array: np.ndarray) -> Literal["float", "integer", "boolean"]:
    if array.dtype.kind == "b":
        return "boolean"
    return "float" if array.dtype.kind == "f" else "integer"
