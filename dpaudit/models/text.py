"""Free text, as the embedding that a frozen Hugging Face encoder gives it.

A model stores an `EncoderSpec` in place of the encoder's weights, and any encoder that does not match it is refused.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from dpaudit import notices, progress
from dpaudit.data.texts import TEXT_WIDTH, flattened, unpack
from dpaudit.disk import Shelf
from dpaudit.errors import InputError, brief
from dpaudit.files import cache_folder
from dpaudit.record import Record

# Small enough for a CPU, trained so that distances mean something, and narrow, which leaves the noise few weights.
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_EMBEDDING_NORM = 3.0  # Of an embedding, beside the other columns' 2.
_MOST_TOKENS = 512  # For a bare transformer.
_BATCH = 64  # Texts.
_SORTED_AT_ONCE = 8192  # Texts, into batches of one length.

# Their embeddings show a change of pooling, prompt or tokenising, however a library writes those down.
_SAMPLE_TEXTS = ["Is it a GOOD film, or a bad one?", "We paid 25 euros on Monday; the card hasn't come."]
_SAMPLE_WIDTH = 8
_ROUNDING = 1e-3  # Between processors and library releases, in a unit vector's components.

_SAFETENSORS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
_PICKLED = re.compile(r"(adapter|pytorch)_model(-\d+-of-\d+)?\.bin")


class EncoderSpec(Record):
    """Which encoder a model was trained on. Its weights are not stored with the model."""

    name: str  # On the hub, or a folder.
    digest: str = Field(pattern="^[0-9a-f]+$")  # Of its weights, vocabulary and length.
    width: int = Field(ge=1, le=2**16)
    revision: str | None = Field(default=None, pattern="^[0-9a-f]+$")  # The hub's commit.
    # How the sample texts' embeddings begin. A file of format 3 has none, and its encoder is a `_PooledTransformer`.
    sample: list[float] | None = None

    @property
    def cache_key(self) -> str:
        """Specs that share it give a text the same embedding."""
        if self.sample is None:
            return self.digest
        return hashlib.sha256(json.dumps([self.digest, self.sample]).encode()).hexdigest()[:32]

    def moved_to(self, name: str) -> Self:
        """The same encoder under this name, whose revisions are its own."""
        return self.replace(name=name).with_optional(revision=None)


def fetch_encoder(name: str) -> EncoderSpec:
    """The description of the encoder of this name on the hub, or in this folder."""
    return _load(str(Path(name).resolve()) if Path(name).is_dir() else name, None)[1]


class TextAndColumns(nn.Module):
    """A record's encoded columns, if it has any, and then the embedding of its text."""

    def __init__(self, encoder: EncoderSpec, columns: Any) -> None:
        super().__init__()
        self.encoder, self.columns = encoder, columns
        self.width = encoder.width + (columns.width if columns else 0)

    def warm(self, x: np.ndarray, device: torch.device) -> None:
        """Embed these records many at a time, which is quickest, and keep the result for later commands."""
        with progress.task("Embedding texts", len(x)) as update:
            for start in range(0, len(x), _SORTED_AT_ONCE):
                texts = _flat_texts(x[start : start + _SORTED_AT_ONCE])
                embeddings(self.encoder, texts, device, save=True, report=functools.partial(_report, update, start))

    def forward(self, x: Tensor) -> Tensor:
        texts = _flat_texts(x[:, -TEXT_WIDTH:].detach().cpu().numpy())
        embedded = _EMBEDDING_NORM * torch.from_numpy(embeddings(self.encoder, texts, x.device)).to(x.device)
        return torch.cat([self.columns(x[:, :-TEXT_WIDTH]), embedded], 1) if self.columns else embedded


def _flat_texts(x: np.ndarray) -> list[str]:
    return [flattened(text) for row in range(0, len(x), _BATCH) for text in unpack(x[row : row + _BATCH])]


def _report(update: Callable[[int, str], None], before: int, done: int) -> None:
    update(before + done, "")


def embeddings(
    spec: EncoderSpec,
    texts: list[str],
    device: torch.device,
    save: bool = False,
    report: Callable[[int], None] = lambda done: None,
) -> np.ndarray:
    """A row for each text, from the cache where possible. Without `save`, new ones are not written to it."""
    store = _store(cache_folder().absolute() / "embeddings" / f"{spec.cache_key}.sqlite")
    keys = [hashlib.sha256(text.encode()).digest() for text in texts]
    saved = store.saved(keys)
    new = store.unsaved.get(key for key in keys if key not in saved)
    if missing := {text: key for key, text in zip(keys, texts, strict=True) if key not in saved and key not in new}:
        new |= _embed_all(spec, missing, device, report)
    if new and not (save and store.save(new)):
        store.unsaved.put(new.items())
    found = saved | new
    return np.array([np.frombuffer(found[key], "<f4") for key in keys])


def _embed_all(
    spec: EncoderSpec, keys: dict[str, bytes], device: torch.device, report: Callable[[int], None]
) -> dict[bytes, bytes]:
    found: dict[bytes, bytes] = {}
    for part in _load_encoder(spec).embed(list(keys), device):
        found |= {keys[text]: vector.astype("<f4").tobytes() for text, vector in part.items()}
        report(len(found))
    return found


class _EmbeddingCache:
    """One encoder's embeddings, by their texts' hashes. They give their texts away, so the file is private."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.unsaved = Shelf()

    def saved(self, keys: list[bytes]) -> dict[bytes, bytes]:
        try:
            return Shelf(self._path).get(keys) if os.path.exists(self._path) else {}
        except InputError:  # A damaged file's texts are embedded again.
            with contextlib.suppress(OSError):
                self._path.unlink()
            return {}

    def save(self, vectors: dict[bytes, bytes]) -> bool:
        try:
            Shelf(self._path).put(vectors.items())
        except InputError:
            notices.warn("cache-unwritable", folder=cache_folder())
            return False
        return True


_store = functools.cache(_EmbeddingCache)


# An encoder's files, and the two ways to run it.


@dataclass(frozen=True)
class _EncoderFiles:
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
            found = _download(name, revision, "modules.json") or _download(name, revision, "config.json")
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


def _download(name: str, revision: str | None, file: str) -> Path | None:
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


class _Encoder(ABC):
    """A loaded encoder, which runs through sentence-transformers or pools a bare transformer's tokens."""

    tokenizer: Any
    most_tokens: float | None
    width: int

    @abstractmethod
    def _count_tokens(self, text: str) -> int: ...

    @abstractmethod
    def _run(self, texts: list[str], device: torch.device) -> Tensor: ...

    def embed(self, texts: list[str], device: torch.device) -> Iterator[dict[str, np.ndarray]]:
        """Each text's unit vector, a batch at a time. A text with no tokens gets zeros.

        A batch holds texts of one length. Padding would let the longest text change the others' vectors, since it
        moves positions where it is on the left, and some networks take no mask.
        """
        by_length = defaultdict(list)
        for text in texts:
            by_length[self._count_tokens(text)].append(text)
        yield {text: np.zeros(self.width, np.float32) for text in by_length.pop(0, [])}
        for alike in by_length.values():
            for start in range(0, len(alike), _BATCH):
                part = alike[start : start + _BATCH]
                with torch.no_grad():
                    vectors = functional.normalize(self._run(part, device), dim=1)
                yield dict(zip(part, vectors.cpu().numpy(), strict=True))

    def vocabulary(self) -> list[tuple[str, int]]:
        """Its tokens and their ids, but for the special ones, which a release of transformers may add to."""
        special = set(getattr(self.tokenizer, "all_special_tokens", ()))
        vocabulary = self.tokenizer.get_vocab()
        pairs = (
            vocabulary.items() if isinstance(vocabulary, dict) else zip(vocabulary, range(len(vocabulary)), strict=True)
        )
        return sorted(pair for pair in pairs if pair[0] not in special)


class _SentenceEncoder(_Encoder):
    """An encoder that lists its modules. sentence-transformers applies them, with its length and default prompt."""

    def __init__(self, files: _EncoderFiles) -> None:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(files.name, revision=files.revision, device="cpu", trust_remote_code=False)
        if media := sorted({"audio", "image", "video"}.intersection(model.modalities)):
            raise ValueError(f"it also reads {media[0]} files, and would open any that a text names")
        self.model, self.tokenizer, self.most_tokens = model.float().eval(), model.tokenizer, model.max_seq_length
        self.prompt = model.prompts.get(model.default_prompt_name)
        if getattr(self.tokenizer, "pad_token", "") is None:  # Nothing is padded, but the tokenizer insists on one.
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.width = self._run(["a"], torch.device("cpu")).shape[1]

    def _count_tokens(self, text: str) -> int:
        return self.model.preprocess([text], prompt=self.prompt)["input_ids"].numel()

    def _run(self, texts: list[str], device: torch.device) -> Tensor:
        return self.model.encode(
            texts, batch_size=len(texts), device=str(device), convert_to_tensor=True, show_progress_bar=False
        )


class _PooledTransformer(_Encoder):
    """The mean of a transformer's last states, or its first token's if its folder asks for that."""

    def __init__(self, files: _EncoderFiles) -> None:
        import transformers

        where = {"revision": files.revision, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(files.name, **where)
        # A T5 that was saved without its decoder no longer says that it has one.
        is_half = "T5Encoder" in "".join(config.architectures or ())
        loader = transformers.AutoModelForTextEncoding if is_half else transformers.AutoModel
        self.network = loader.from_pretrained(files.name, **where).float().eval()
        if self.network.config.is_encoder_decoder:
            self.network = self.network.get_encoder()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(files.name, **where)
        path = _download(files.name, files.revision, "1_Pooling/config.json")
        self.pooling = "first" if path and json.loads(path.read_bytes()).get("pooling_mode_cls_token") else "mean"
        positions = getattr(self.network.config, "max_position_embeddings", _MOST_TOKENS)
        padding = getattr(getattr(self.network, "embeddings", None), "padding_idx", None)
        positions -= 0 if padding is None else padding + 1  # RoBERTa counts its positions from there.
        self.most_tokens = min(_MOST_TOKENS, positions, self.tokenizer.model_max_length)
        self.width = self.network.config.hidden_size

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer(text, truncation=True, max_length=self.most_tokens)["input_ids"])

    def _run(self, texts: list[str], device: torch.device) -> Tensor:
        tokens = self.tokenizer(texts, truncation=True, max_length=self.most_tokens, return_tensors="pt")
        states = self.network.to(device)(**tokens.to(device)).last_hidden_state
        return states[:, 0] if self.pooling == "first" else states.mean(1)

    def parameter_digests(self) -> set[str]:
        """What a model file of format 3 may know this encoder by: a digest of its parameters, in order.

        In the RoBERTa family, transformers 4 had the positions' embedding right after the words'.
        """
        parameters = dict(self.network.named_parameters())
        first = ["embeddings.word_embeddings.weight", "embeddings.position_embeddings.weight"]
        orders = {tuple(parameters), tuple(sorted(parameters, key=lambda name: name not in first))}
        digests = set()
        for order in orders:
            digest = hashlib.sha256(self.pooling.encode())
            for name in order:
                digest.update(parameters[name].detach().cpu().numpy().tobytes())
            digests.add(digest.hexdigest()[:32])
        return digests


# Loading an encoder, and telling whether it is the one that a model was trained on.


def _load_encoder(spec: EncoderSpec) -> _Encoder:
    """The encoder that `spec` describes. Any other is refused."""
    another = InputError(
        f"{spec.name} is not the encoder that the model was trained on. Name that one with --backbone."
    )
    if spec.sample is None:
        pooled, digests = _load_for_format_3(spec.name)
        if spec.digest not in digests:
            raise another
        return pooled
    encoder, found = _load(spec.name, spec.revision)
    if found.digest != spec.digest:
        raise another
    sample = found.sample or []
    is_same_size = (found.width, len(sample)) == (spec.width, len(spec.sample))
    if not (is_same_size and np.allclose(sample, spec.sample, rtol=0, atol=_ROUNDING)):
        raise InputError(
            f"{spec.name} has the right weights, but embeds a text otherwise than when the model was trained. "
            "Restore its pooling, prompt and tokenizer settings, or name the original with --backbone."
        )
    return encoder


@functools.cache
def _load(name: str, revision: str | None) -> tuple[_Encoder, EncoderSpec]:
    with _loading(name):
        files = _EncoderFiles.find(name, revision)
        if files.revision == revision:
            encoder = _SentenceEncoder(files) if files.modules else _PooledTransformer(files)
            return encoder, _described(encoder, files)
    return _load(name, files.revision)  # A name and its latest revision share one loaded encoder.


@functools.cache
def _load_for_format_3(name: str) -> tuple[_Encoder, set[str]]:
    with _loading(name):
        encoder = _PooledTransformer(_EncoderFiles.find(name, None))
    return encoder, encoder.parameter_digests()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Load quietly and repeatably. Any failure becomes an error that says what to do."""
    try:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # For any weights that the files lack, so that each load is alike.
            yield
    except ImportError as error:
        raise InputError(
            f'--text needs the `text` extra ({brief(error)}). In dpaudit\'s folder, run `pip install ".[text]"`.'
        ) from None
    except Exception as error:  # The hub client and the two libraries raise many types.
        raise InputError(
            f"Could not load the text encoder {name} ({brief(error)}). Check its name and your connection, "
            "or pass a folder that holds it as --backbone."
        ) from None


def _described(encoder: _Encoder, files: _EncoderFiles) -> EncoderSpec:
    reading = json.dumps([encoder.vocabulary(), encoder.most_tokens])
    digest = hashlib.sha256(files.weights_digest() + reading.encode()).hexdigest()[:32]
    vectors = {text: each for part in encoder.embed(_SAMPLE_TEXTS, torch.device("cpu")) for text, each in part.items()}
    sample = [round(float(value), 4) for text in _SAMPLE_TEXTS for value in vectors[text][:_SAMPLE_WIDTH]]
    spec = EncoderSpec(name=files.name, digest=digest, width=encoder.width, sample=sample)
    return spec.with_known(revision=files.revision)
