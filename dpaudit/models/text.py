"""Free text, as the embedding that a frozen Hugging Face encoder gives it."""

import contextlib
import functools
import hashlib
import io
import json
import secrets
from collections import ChainMap
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from dpaudit import notices, progress
from dpaudit.data.packed_text import TEXT_WIDTH, unpack
from dpaudit.errors import InputError, brief
from dpaudit.files import cache_folder, write_atomically
from dpaudit.record import Record

# Small enough for a CPU, trained so that distances mean something, and narrow, which leaves the noise few weights.
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_LENGTH = 3.0  # Of an embedding, beside the other columns' 2.
_MOST_TOKENS = 512
_BATCH = 64


class EncoderSpec(Record):
    """Which encoder a model was trained on. Its weights are not stored with the model."""

    name: str  # On the hub, or a folder.
    digest: str = Field(pattern="^[0-9a-f]+$")
    width: int = Field(ge=1, le=2**16)


class _Encoder:
    """A loaded encoder."""

    def __init__(self, name: str) -> None:
        try:
            import transformers
        except ImportError:
            raise InputError('--text needs transformers. Install it with `pip install "dpaudit[text]"`.') from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # For any unused head that the files lack, so that the digest repeats.
                self.network = transformers.AutoModel.from_pretrained(name, trust_remote_code=False).float().eval()
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.pooling = _pooling(name)
        except Exception as error:  # The hub client and transformers raise many types.
            raise InputError(
                f"Could not load the text encoder {name} ({brief(error)}). Check its name and your connection, "
                "or pass a folder that holds it as --backbone."
            ) from None
        if self.network.config.is_encoder_decoder:
            self.network = self.network.get_encoder()
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        positions = getattr(self.network.config, "max_position_embeddings", _MOST_TOKENS)
        self.most_tokens = min(_MOST_TOKENS, positions, self.tokenizer.model_max_length)
        digest = hashlib.sha256(self.pooling.encode())
        for parameter in self.network.parameters():
            digest.update(parameter.detach().numpy().tobytes())
        self.spec = EncoderSpec(name=name, digest=digest.hexdigest()[:32], width=self.network.config.hidden_size)

    @torch.no_grad()
    def embed(self, texts: list[str], device: torch.device) -> np.ndarray:
        """A unit vector for each text."""
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.most_tokens, return_tensors="pt")
        states = self.network.to(device)(**tokens.to(device)).last_hidden_state
        pooled = states[:, 0] if self.pooling == "first" else (states * tokens["attention_mask"][..., None]).sum(1)
        return functional.normalize(pooled, dim=1).cpu().numpy()


def _pooling(name: str) -> Literal["first", "mean"]:
    """A sentence encoder says how its tokens are pooled."""
    from transformers.utils import cached_file

    path = cached_file(name, "1_Pooling/config.json", _raise_exceptions_for_missing_entries=False)
    return "first" if path and json.loads(Path(path).read_text()).get("pooling_mode_cls_token") else "mean"


@functools.cache
def _load(name: str) -> _Encoder:
    return _Encoder(name)


def fetch_encoder(name: str) -> EncoderSpec:
    """The description of the encoder of this name on the hub, or in this folder."""
    return _load(str(Path(name).resolve()) if Path(name).is_dir() else name).spec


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
    store = _store(cache_folder() / "embeddings" / spec.digest)
    known = ChainMap(store.saved, store.unsaved)
    keys = [hashlib.sha256(text.encode()).digest() for text in texts]
    if missing := {key: text for key, text in zip(keys, texts, strict=True) if key not in known}:
        store.unsaved |= _embed_all(spec, missing, device)
    found = np.array([known[key] for key in keys])
    if save:
        store.save()
    return found


def _embed_all(spec: EncoderSpec, texts: dict[bytes, str], device: torch.device) -> dict[bytes, np.ndarray]:
    encoder = _load(spec.name)
    if encoder.spec.digest != spec.digest:
        raise InputError(
            f"{spec.name} is not the encoder that the model was trained on. Name that one with --backbone."
        )
    keys = sorted(texts, key=lambda key: len(texts[key]))  # Texts of one length need little padding.
    found: dict[bytes, np.ndarray] = {}
    with progress.task("Embedding texts", len(keys)) as update:
        for start in range(0, len(keys), _BATCH):
            part = keys[start : start + _BATCH]
            found |= zip(part, encoder.embed([texts[key] for key in part], device), strict=True)
            update(len(found), "")
    return found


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
