"""Finished runs, kept under a digest of all that determines them.

A key is made from every field of a run, so none can be forgotten. A class leaves a field out with `compare=False`, or
names all that counts in an `identity` method. Entries hold per-record results, so only their owner may read them.
"""

import dataclasses
import functools
import hashlib
import io
import json
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from dpaudit import notices
from dpaudit.config.commands import PublicOptions
from dpaudit.config.run import OwnCode, RunConfig
from dpaudit.data.dataset import Dataset, Rows
from dpaudit.disk import DiskArray, blocks_of, digest_of_blocks
from dpaudit.errors import InputError
from dpaudit.files import cache_folder, sha256_of, write_atomically
from dpaudit.models.classifier import Classifier
from dpaudit.models.model_files import factory_file
from dpaudit.version import __version__

Entry = dict[str, np.ndarray]
_LAYOUT = 5  # Raised whenever entries hold something new, so that older ones are passed over.


class Keys:
    """Gives runs their keys. What they share, such as their rows or a file, is read once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # By id. The value is kept too, so that its id is not reused.
        self._file = functools.cache(lambda path: path and sha256_of(path))

    def of(self, run: Any) -> str:
        """Another version of dpaudit gets other keys."""
        return self._digest([__version__, _LAYOUT, run])

    def _code(self, arch: str | None, code: OwnCode) -> list[Any]:
        """The user's code: the contents of its files, or the token of a call that gave Python objects."""
        return [code.token, code.files, [self._file(factory_file(each)) for each in (arch, *code.files)]]

    def _digest(self, value: Any) -> str:
        if value is None or isinstance(value, bool | int | float | str | np.generic):
            return repr(value)
        if id(value) not in self._known:
            kind = np.ndarray if isinstance(value, DiskArray) else type(value)  # Where the rows lie does not count.
            if issubclass(kind, np.ndarray) and value.dtype != object:
                content = digest_of_blocks(blocks_of(value) if value.ndim else [value])
                parts = [str(value.dtype), str(value.shape), content.hex()]
            else:
                parts = [self._digest(part) for part in self._parts(value)]
            text = json.dumps([kind.__module__, kind.__qualname__, *parts])
            self._known[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        """What tells a value from others of its type. A type that is not known here is an error, and never a guess."""
        match value:
            case list() | tuple():
                return list(value)
            case Mapping():
                return list(value.items())
            case RunConfig(model=model):
                return [
                    value.key(),
                    value.runtime.precision,  # A sweep may vary it.
                    self._file(model.init),
                    self._file(model.backbone),
                    self._code(model.arch, value.code),
                ]
            case PublicOptions():
                return [value.model_dump_json(), self._file(value.public_data)]
            case BaseModel():
                return [value.model_dump_json()]
            case Rows():  # No model sees the groups.
                return _fields(value, "groups", "origin")
            case Dataset():  # Its contents count, and not where they lie.
                return [*_fields(value, "name", "test_name"), value.train.groups, value.test.groups]
            case Classifier():
                return [value.spec, value.digest(), repr(value.net), self._code(value.spec.arch, OwnCode())]
            case torch.Tensor():
                return [str(value.dtype), value.detach().cpu().double().numpy()]
            case FunctionType() if "<" not in value.__qualname__:  # A closure or a lambda has no name of its own.
                return [value.__module__, value.__qualname__]
        if hasattr(value, "identity"):
            return value.identity()
        if dataclasses.is_dataclass(value):
            return _fields(value)
        raise TypeError(f"A cache key cannot hold a {type(value).__name__}")


def _fields(value: Any, *left_out: str) -> list[Any]:
    return [
        getattr(value, each.name) for each in dataclasses.fields(value) if each.compare and each.name not in left_out
    ]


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


def _path(key: str) -> Path:
    return cache_folder() / "runs" / f"{key}.npz"
