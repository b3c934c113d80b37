"""A checksum in a file's header, over the rest of that header and every tensor, so that damage is noticed."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dpaudit.errors import InputError


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def sealed(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The header with its checksum."""
    return {**header, "checksum": _checksum(header, tensors)}


def as_text(header: Mapping[str, Any]) -> str:
    """A header as a file holds it."""
    return json.dumps(header, ensure_ascii=False, separators=(",", ":"))


def as_safetensors(key: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """A file of these tensors, with the sealed header under `key`."""
    return safetensors.torch.save(dict(tensors), {key: as_text(sealed(header, tensors))})


def verify(text: Any, tensors: Mapping[str, Tensor], path: str) -> None:
    """Raise unless the header `text` and the tensors are as they were written."""
    try:
        header = json.loads(text)
        is_whole = header.pop("checksum") == _checksum(header, tensors)
    except (ValueError, TypeError, KeyError, AttributeError):
        is_whole = False
    if not is_whole:
        raise InputError(f"{path} is damaged: it does not match its own checksum. Copy it again.")
