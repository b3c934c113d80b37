"""The two ways to run a text encoder: through sentence-transformers, or by pooling a bare transformer's tokens."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpaudit.models.encoder_files import EncoderFiles, download

_MOST_TOKENS = 512  # For a bare transformer.
_BATCH = 64


class Encoder(ABC):
    """A loaded encoder."""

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


class SentenceEncoder(Encoder):
    """An encoder that lists its modules. sentence-transformers applies them, with its length and default prompt."""

    def __init__(self, files: EncoderFiles) -> None:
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


class PooledTransformer(Encoder):
    """The mean of a transformer's last states, or its first token's if its folder asks for that."""

    def __init__(self, files: EncoderFiles) -> None:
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
        path = download(files.name, files.revision, "1_Pooling/config.json")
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
                digest.update(parameters[name].detach().numpy().tobytes())
            digests.add(digest.hexdigest()[:32])
        return digests
