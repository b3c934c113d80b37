"""Free text, as the embedding that a frozen Hugging Face encoder gives it."""

import contextlib
import functools
import hashlib
import io
import secrets
from collections import ChainMap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit import notices, progress
from dpaudit.data.packed_text import TEXT_WIDTH, unpack
from dpaudit.errors import InputError
from dpaudit.files import cache_folder, write_atomically
from dpaudit.models.encoder_spec import EncoderSpec, fetch_encoder, load_encoder

__all__ = ["DEFAULT_ENCODER", "EncoderSpec", "TextAndColumns", "embeddings", "fetch_encoder"]

# Small enough for a CPU, trained so that distances mean something, and narrow, which leaves the noise few weights.
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_LENGTH = 3.0  # Of an embedding, beside the other columns' 2.


class _Store:
    """One encoder's embeddings, by their texts' hashes. They give their texts away, so the files are private."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.saved: dict[bytes, np.ndarray] = {}
        self.unsaved: dict[bytes, np.ndarray] = {}
        for path in folder.glob("*.npz"):
            with contextlib.suppress(Exception), np.load(path) as file:  # A damaged file's texts are embedded again.
                self.saved |= zip(map(bytes, file["keys"]), file["vectors"], strict=True)

    def save(self) -> None:
        if not self.unsaved:
            return
        content = io.BytesIO()
        keys = np.frombuffer(b"".join(self.unsaved), np.uint8).reshape(len(self.unsaved), -1)
        np.savez(content, keys=keys, vectors=np.array(list(self.unsaved.values())))
        try:
            write_atomically(self.folder / f"{secrets.token_hex(8)}.npz", content.getvalue(), private=True)
        except InputError:
            notices.warn("cache-unwritable", folder=cache_folder())
        self.saved |= self.unsaved
        self.unsaved = {}


_store = functools.cache(_Store)


def embeddings(spec: EncoderSpec, texts: list[str], device: torch.device, save: bool = False) -> np.ndarray:
    """A row for each text, from the cache where possible. Without `save`, new ones are not written to it."""
    store = _store(cache_folder() / "embeddings" / spec.cache_key)
    known = ChainMap(store.saved, store.unsaved)
    keys = [hashlib.sha256(text.encode()).digest() for text in texts]
    if missing := {key: text for key, text in zip(keys, texts, strict=True) if key not in known}:
        store.unsaved |= _embed_all(spec, missing, device)
    found = np.array([known[key] for key in keys])
    if save:
        store.save()
    return found


def _embed_all(spec: EncoderSpec, texts: dict[bytes, str], device: torch.device) -> dict[bytes, np.ndarray]:
    encoder = load_encoder(spec)
    found: dict[str, np.ndarray] = {}
    with progress.task("Embedding texts", len(texts)) as update:
        for part in encoder.embed(list(texts.values()), device):
            found |= part
            update(len(found), "")
    return {key: found[text] for key, text in texts.items()}


class TextAndColumns(nn.Module):
    """A record's encoded columns, if it has any, and then the embedding of its text."""

    def __init__(self, encoder: EncoderSpec, columns: Any) -> None:
        super().__init__()
        self.encoder, self.columns = encoder, columns
        self.width = encoder.width + (columns.width if columns else 0)

    def warm(self, x: np.ndarray, device: torch.device) -> None:
        """Embed all of these records at once, which is quickest, and keep the result for later commands."""
        embeddings(self.encoder, unpack(x[:, -TEXT_WIDTH:]), device, save=True)

    def forward(self, x: Tensor) -> Tensor:
        texts = unpack(x[:, -TEXT_WIDTH:].detach().cpu().numpy())
        embedded = _LENGTH * torch.from_numpy(embeddings(self.encoder, texts, x.device)).to(x.device)
        return torch.cat([self.columns(x[:, :-TEXT_WIDTH]), embedded], 1) if self.columns else embedded
