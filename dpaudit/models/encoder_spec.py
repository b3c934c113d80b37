"""Which text encoder a model was trained on, and loading that one again."""

import functools
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import Field

from dpaudit.errors import InputError, brief
from dpaudit.models.encoder_files import EncoderFiles
from dpaudit.models.encoders import Encoder, PooledTransformer, SentenceEncoder
from dpaudit.record import Record

# Their embeddings show a change of pooling, prompt or tokenising, however a library writes those down.
_SAMPLE_TEXTS = ["Is it a GOOD film, or a bad one?", "We paid 25 euros on Monday; the card hasn't come."]
_SAMPLE_WIDTH = 8
_ROUNDING = 1e-3  # Between processors and library releases, in a unit vector's components.


class EncoderSpec(Record):
    """Which encoder a model was trained on. Its weights are not stored with the model."""

    name: str  # On the hub, or a folder.
    digest: str = Field(pattern="^[0-9a-f]+$")  # Of its weights, vocabulary and length.
    width: int = Field(ge=1, le=2**16)
    revision: str | None = Field(default=None, pattern="^[0-9a-f]+$")  # The hub's commit.
    # How the sample texts' embeddings begin. A file of format 3 has none, and its encoder is a `PooledTransformer`.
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


def load_encoder(spec: EncoderSpec) -> Encoder:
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
def _load(name: str, revision: str | None) -> tuple[Encoder, EncoderSpec]:
    with _loading(name):
        files = EncoderFiles.find(name, revision)
        if files.revision == revision:
            encoder = SentenceEncoder(files) if files.modules else PooledTransformer(files)
            return encoder, _described(encoder, files)
    return _load(name, files.revision)  # A name and its latest revision share one loaded encoder.


@functools.cache
def _load_for_format_3(name: str) -> tuple[Encoder, set[str]]:
    with _loading(name):
        encoder = PooledTransformer(EncoderFiles.find(name, None))
    return encoder, encoder.parameter_digests()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # For any weights that the files lack, so that each load gives the same encoder.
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


def _described(encoder: Encoder, files: EncoderFiles) -> EncoderSpec:
    reading = json.dumps([encoder.vocabulary(), encoder.most_tokens])
    digest = hashlib.sha256(files.weights_digest() + reading.encode()).hexdigest()[:32]
    vectors = {text: each for part in encoder.embed(_SAMPLE_TEXTS, torch.device("cpu")) for text, each in part.items()}
    sample = [round(float(value), 4) for text in _SAMPLE_TEXTS for value in vectors[text][:_SAMPLE_WIDTH]]
    spec = EncoderSpec(name=files.name, digest=digest, width=encoder.width, sample=sample)
    return spec.with_known(revision=files.revision)
