"""The data sets known by name."""

import contextlib
import io
import shutil
import socket
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dpaudit.data.cifar import read_cifar
from dpaudit.data.column import Column
from dpaudit.data.dataset import Part, Source
from dpaudit.data.idx import read_idx
from dpaudit.data.spec import DataSpec
from dpaudit.data.synthetic import read_synthetic
from dpaudit.errors import InputError, brief
from dpaudit.files import cache_folder


def _digits(spec: DataSpec) -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x = np.round(digits.images[:, None] * 255 / 16).astype(np.uint8)
    return Source("image", Part(x, Column.of(digits.target)), is_standard=True)


def _downloaded(name: str, torchvision_class: str, read: Callable[[Path, DataSpec], Source], spec: DataSpec) -> Source:
    folder = cache_folder() / "data" / name
    if not folder.is_dir():
        try:
            _download(torchvision_class, folder)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Could not download {name} ({brief(error)}). If you have its files, pass their folder as --data."
            ) from None
    return replace(read(folder, spec), is_standard=True)


def _download(torchvision_class: str, folder: Path) -> None:
    """Fetch into a draft folder and rename it, so that the cache never holds half a data set."""
    from torchvision import datasets

    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(20)  # Behind a firewall, torchvision would wait for ever.
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            getattr(datasets, torchvision_class)(draft, download=True)
        if not folder.is_dir():  # Another run may have finished first.
            draft.rename(folder)
    finally:
        socket.setdefaulttimeout(timeout)
        shutil.rmtree(draft, ignore_errors=True)


BUILTIN: dict[str, Callable[[DataSpec], Source]] = {
    "synthetic": read_synthetic,
    "digits": _digits,
    "mnist": partial(_downloaded, "mnist", "MNIST", read_idx),
    "fashion-mnist": partial(_downloaded, "fashion-mnist", "FashionMNIST", read_idx),
    "cifar10": partial(_downloaded, "cifar10", "CIFAR10", read_cifar),
}
