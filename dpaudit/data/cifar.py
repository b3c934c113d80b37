"""CIFAR-10 as published: the Python batches or the binary ones."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.data.column import Column
from dpaudit.data.dataset import Part, Source
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError, brief
from dpaudit.files import read_bytes

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class _ArraysOnly(pickle.Unpickler):
    """The Python batches are pickles. This one can build arrays and run nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("._core", ".core"), name) not in {
            ("numpy.core.multiarray", "_reconstruct"),
            ("numpy.core.numeric", "_frombuffer"),
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("_codecs", "encode"),
        }:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def find_batches(folder: Path) -> list[Path]:
    """The training batches in the folder, or where torchvision puts them below it."""
    return sorted(folder.glob("data_batch_*")) or sorted(folder.glob("cifar-10-batches-*/data_batch_*"))


def _read_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    content = read_bytes(path)
    try:
        if path.suffix == ".bin":
            records = np.frombuffer(content, np.uint8).reshape(-1, 3073)
            x, y = records[:, 1:], records[:, 0]
        else:
            batch = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            x, y = np.asarray(batch["data"], np.uint8), np.asarray(batch["labels"], np.uint8)
        if y.max() > 9:
            raise ValueError("a label is above 9")
        return x.reshape(len(y), 3, 32, 32), y
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is not a CIFAR-10 batch ({brief(error)}). Download it again.") from None


def read_cifar(folder: Path, spec: DataSpec) -> Source:
    """The training and test batches in a folder."""

    def part(paths: list[Path]) -> Part:
        x, y = zip(*map(_read_batch, paths), strict=True)
        return Part(np.concatenate(x), Column(np.concatenate(y).astype(np.int32), CLASSES))

    batches = find_batches(folder)
    batches = [path for path in batches if path.parent == batches[0].parent]
    test = sorted(batches[0].parent.glob("test_batch*"))
    return Source("image", part(batches), part(test) if test else None, is_standard=True)
