"""Finished runs, kept by what determines them. Entries hold per-record results, so only their owner may read them."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit import notices
from dpaudit.errors import InputError
from dpaudit.files import cache_folder, sha256_of, write_atomically
from dpaudit.version import __version__

Entry = dict[str, np.ndarray]
_LAYOUT = 3  # Raised whenever entries hold something new, so that older ones are passed over.


def cache_key(*parts: Any) -> str:
    """A key from anything that JSON can hold. Another version of dpaudit gets other keys."""
    return hashlib.sha256(json.dumps([__version__, _LAYOUT, *parts], sort_keys=True, default=str).encode()).hexdigest()


def digest_of(*arrays: np.ndarray) -> str:
    """A short stand-in for some arrays, for use in a key."""
    return hashlib.sha256(b"|".join(array.tobytes() for array in arrays)).hexdigest()


def file_digest(path: str | None) -> str | None:
    """So that a changed file or folder is a new key."""
    return sha256_of(path) if path else None


def _path(key: str) -> Path:
    return cache_folder() / "runs" / f"{key}.npz"


def load(key: str) -> Entry | None:
    """None if the entry is absent or damaged, in which case the run is simply done again."""
    try:
        with np.load(_path(key), allow_pickle=False) as file:
            return dict(file)
    except Exception:
        return None


def store(key: str, entry: Entry) -> None:
    """Two runs may store one key at once: each write is whole, and either result will do."""
    content = io.BytesIO()
    np.savez_compressed(content, **entry)  # type: ignore[arg-type]
    try:
        write_atomically(_path(key), content.getvalue(), private=True)
    except InputError:
        notices.warn("cache-unwritable", folder=cache_folder())
