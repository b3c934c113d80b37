"""A text encoder's files, in a folder or at one revision on the hub."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor

_SAFETENSORS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
_PICKLED = re.compile(r"(adapter|pytorch)_model(-\d+-of-\d+)?\.bin")


@dataclass(frozen=True)
class EncoderFiles:
    """Where an encoder is. Only one on the hub has a revision."""

    name: str
    revision: str | None
    folder: Path  # The hub's files appear in it as they are downloaded.
    modules: list[str]  # The subfolder of each sentence-transformers module, if it lists any.

    @classmethod
    def find(cls, name: str, revision: str | None) -> Self:
        """The encoder of this name. Without a revision, the hub's latest."""
        if Path(name).is_dir():
            folder, revision = Path(name), None
        else:
            found = download(name, revision, "modules.json") or download(name, revision, "config.json")
            if found is None:
                raise FileNotFoundError("it has neither modules.json nor config.json")
            folder, revision = found.parent, found.parent.name  # The hub's cache names a folder after its commit.
        listed = folder / "modules.json"
        modules = [each["path"] for each in json.loads(listed.read_bytes())] if listed.is_file() else []
        return cls(name, revision, folder, modules)

    def weights_digest(self) -> bytes:
        """Identifies the values in the weight files, whatever their format, names and order. Call it once loaded.

        A loaded network would not do: releases of transformers order, split and add to its weights differently.
        """
        subfolders = {self.folder / each for each in self.modules} - {self.folder}
        nested = {path for each in subfolders for path in each.rglob("*") if path.is_dir()}
        digests = {
            hashlib.sha256(tensor.detach().float().numpy().tobytes()).digest()
            for folder in {self.folder, *subfolders, *nested}
            for tensor in _tensors_in(folder)
            if tensor.is_floating_point()
        }
        if not digests:
            raise FileNotFoundError("it has no model.safetensors or pytorch_model.bin")
        return hashlib.sha256(b"".join(sorted(digests))).digest()


def download(name: str, revision: str | None, file: str) -> Path | None:
    """The path of one of an encoder's files, or None if it has no such file."""
    from transformers.utils import cached_file

    path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def _tensors_in(folder: Path) -> Iterator[Tensor]:
    """As the libraries do, it prefers safetensors where a folder has both formats."""
    paths = list(folder.glob("*"))
    if safetensors := [path for path in paths if _SAFETENSORS.fullmatch(path.name)]:
        for path in safetensors:
            with safe_open(path, "pt") as file:
                yield from map(file.get_tensor, file.keys())
    else:
        for path in (path for path in paths if _PICKLED.fullmatch(path.name)):
            yield from torch.load(path, map_location="cpu", weights_only=True).values()
