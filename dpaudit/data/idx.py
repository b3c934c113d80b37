"""Folders of IDX files, as MNIST and Fashion-MNIST are published."""

import hashlib
import math
import re
from pathlib import Path

import numpy as np

from dpaudit.data.column import Column
from dpaudit.data.dataset import Part, Source
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError, listing
from dpaudit.files import read_bytes

_NAME = re.compile(r"(.*?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
# The SHA-256 of the training images and labels of MNIST and Fashion-MNIST. A copy is as public as the download.
_PUBLISHED = (
    "edc0d1098aa497be14ace79ddd5171e5a3dcf9c4d196c015389203eb3ba1f59b",
    "16d82e2b505296aa2b78bd5ea0992634f30419a4c97def7c907d154a35ac6157",
)


def find_idx(folder: Path) -> list[Path]:
    """The IDX files in the folder, or where torchvision puts them below it."""
    for pattern in ("*", "raw/*", "*/raw/*"):
        files = [path for path in folder.glob(pattern) if _NAME.fullmatch(path.name) and path.is_file()]
        if files := sorted(path for path in files if not path.name.startswith(".")):
            return files
    return []


def parse_idx(content: bytes, name: str, dimensions: int) -> np.ndarray:
    """The bytes of one IDX file, as an array with so many dimensions."""
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) < 4 + 4 * dimensions:
        raise InputError(f"{name} is not an IDX file of {dimensions}-dimensional bytes. Download it again.")
    shape = np.frombuffer(content, ">u4", dimensions, 4).tolist()
    body = memoryview(content)[4 + 4 * dimensions :]
    if len(body) != math.prod(shape) or not len(body):
        raise InputError(f"{name} declares the shape {shape} but holds {len(body):,} bytes. Download it again.")
    return np.frombuffer(body, np.uint8).reshape(shape)


def read_idx(folder: Path, spec: DataSpec) -> Source:
    """The images and labels of each split in a folder."""
    found = [(match, path) for path in find_idx(folder) if (match := _NAME.fullmatch(path.name))]
    if len(sets := {str(path.parent / match[1]) for match, path in found}) > 1:
        raise InputError(f"{folder} holds several IDX data sets: {listing(sorted(sets))}. Point --data at one.")
    files = {(match[2].lower() == "train", match[3].lower()): path for match, path in found}
    parts, digests = [], []
    for is_train in (True, False):
        images, labels = files.get((is_train, "images")), files.get((is_train, "labels"))
        if images and labels:
            x, y = (
                parse_idx(read_bytes(images), str(images), 3),
                parse_idx(read_bytes(labels), str(labels), 1),
            )
            if len(x) != len(y):
                raise InputError(f"{images} has {len(x):,} images but {labels} has {len(y):,} labels.")
            parts.append(Part(x[:, None], Column.of(y)))
            digests.append(hashlib.sha256(x.tobytes() + y.tobytes()).hexdigest())
        elif images or labels:
            raise InputError(f"{images or labels} has no matching {'labels' if images else 'images'} file. Add it.")
    return Source("image", parts[0], parts[1] if len(parts) > 1 else None, is_standard=digests[0] in _PUBLISHED)
