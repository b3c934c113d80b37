"""A Hugging Face transformer as a network: a text encoder, a vision model or a causal language model.

A model stores a `PretrainedSpec` in place of its base's weights, and any base that does not match it is refused.
"""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, PrivateAttr
from torch import Tensor, nn
from torch.nn import functional

from dpaudit.data.dataset import Layout
from dpaudit.data.texts import TEXT_WIDTH, unpack
from dpaudit.errors import InputError, listing, type_and_brief
from dpaudit.models.backbones import Pixels, Resize, backbone_size
from dpaudit.models.bases import Base, Purpose, loading
from dpaudit.record import Record

PADDING = -1
DEFAULT_RANK = 8
_MOST_TOKENS = 512
_LORA_SCALE = 2  # Its alpha over its rank.
_PEFT_TASKS = {"text": "SEQ_CLS", "next-token": "CAUSAL_LM", "image": None}


class PretrainedSpec(Record):
    """Which base a model begins from, and what of it is tuned. The base's weights are not stored with the model."""

    name: str  # On the hub, or a folder.
    digest: str = Field(pattern="^[0-9a-f]+$")  # Of its config, weights and tokenizer.
    revision: str | None = Field(default=None, pattern="^[0-9a-f]+$")  # The hub's commit.
    tune: Literal["lora", "all"] | None = None  # None for a model from elsewhere.
    rank: int | None = Field(default=None, ge=1, le=1024)
    layers: list[str] | None = None  # Those that LoRA adapts.
    most_tokens: int | None = Field(default=None, ge=2, le=2**20)  # A longer text is cut.
    pixels: Pixels | None = None
    _trust: bool = PrivateAttr(False)  # It is no field, so that no file can grant it.

    def located(self, name: str | None, trust: bool) -> Self:
        """The same base under this `name`, if it has moved. With `trust`, code that comes with it may run."""
        spec = self.replace()
        if name and name != self.name:
            base = Base.find(name)
            spec = spec.replace(name=base.name).with_optional(revision=base.revision)
        spec._trust = trust
        return spec

    def base(self) -> Base:
        """Where the base is. Only a fixed revision is ever downloaded."""
        if self.revision is None and not Base.is_folder(self.name):
            raise InputError(f"The model's base was in {self.name}, which is gone. Say where it is with --backbone.")
        return Base.find(self.name, self.revision, self._trust)


def purpose_of(layout: Layout) -> Purpose:
    """What a transformer for this data and task does."""
    if layout.task == "next-token":
        return "next-token"
    return "text" if layout.text else "image"


class PretrainedNetwork(nn.Module):
    """From token ids or images to a row of scores for each record. A language model's one score is its mean loss.

    Its `state_dict()` holds only the weights that train. It never drops anything out: noise regularises enough.
    """

    def __init__(self, transformer: Any, spec: PretrainedSpec, purpose: Purpose, tokenizer: Any = None) -> None:
        super().__init__()
        self.transformer, self.tokenizer = transformer.eval(), tokenizer
        self.spec, self.purpose = spec, purpose
        self.resize = Resize(spec.pixels) if spec.pixels else None
        self.outputs: int | None = None  # Known if `spec` can build it again.
        self.trained = {name for name, each in self.named_parameters() if each.requires_grad}
        if tokenizer is not None and purpose == "text" and getattr(transformer.config, "pad_token_id", None) is None:
            transformer.config.pad_token_id = tokenizer.pad_token_id  # A decoder finds each text's end by it.
        self.register_state_dict_post_hook(_keep_trained)
        self.register_load_state_dict_post_hook(_miss_only_trained)

    @classmethod
    def around(cls, transformer: Any, spec: PretrainedSpec, layout: Layout, tokenizer: Any = None) -> Self:
        """A transformers or peft model that is loaded already. Its weights that require a gradient count as trained."""
        return cls(transformer, spec, purpose_of(layout), tokenizer)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        if self.resize:
            return self.transformer(pixel_values=self.resize(x)).logits
        if self.purpose == "text":
            return self.logits(x)
        scored = (x[:, 1:] != PADDING).sum(1, keepdim=True)
        return self.token_losses(x).sum(1, keepdim=True) / scored.clamp_min(1)

    def logits(self, x: Tensor) -> Tensor:
        """The transformer's logits for these padded ids. A language model's are for the token after each position."""
        is_real = x != PADDING
        ids = torch.where(is_real, x, max(0, getattr(self.transformer.config, "pad_token_id", None) or 0))
        no_cache = {"use_cache": False} if self.purpose == "next-token" else {}
        return self.transformer(input_ids=ids, attention_mask=is_real.long(), **no_cache).logits

    def token_losses(self, x: Tensor) -> Tensor:
        """The loss of each token but the first, so that column j is that of `x[:, j + 1]`. Padding's is 0."""
        logits, targets = self.logits(x[:, :-1]), x[:, 1:]
        losses = functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="none"
        )
        return losses.view(targets.shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.tokenizer)] = self.tokenizer
        clone.__setstate__(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A worker is sent only the trained weights, and loads the base itself."""
        if self.outputs is None:
            return super().__reduce_ex__(protocol)
        weights = {name: each.cpu().clone() for name, each in self.state_dict().items()}
        return _with_weights, (self.spec, self.purpose, self.outputs, weights)


def _keep_trained(network: PretrainedNetwork, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in network.trained]:
        del state[key]


def _miss_only_trained(network: PretrainedNetwork, problems: Any) -> None:
    problems.missing_keys[:] = [key for key in problems.missing_keys if key.endswith(tuple(network.trained))]


def _with_weights(spec: PretrainedSpec, purpose: Purpose, outputs: int, weights: dict[str, Tensor]) -> nn.Module:
    network = pretrained_network(spec, purpose, outputs)
    network.load_state_dict(weights)
    return network


class Tokenise(nn.Module):
    """From records to their texts' token ids, padded on the right.

    For a language model a text begins and ends with a mark, so that its first token and its end are predicted too.
    """

    def __init__(self, network: PretrainedNetwork) -> None:
        super().__init__()
        self.tokenizer, self.most_tokens = network.tokenizer, network.spec.most_tokens
        self.adds_marks = network.purpose == "next-token"

    def ids(self, texts: list[str]) -> list[list[int]]:
        """The tokens of each text. Even an empty text gets one."""
        tokenizer, most = self.tokenizer, self.most_tokens
        found = tokenizer(texts, add_special_tokens=not self.adds_marks, truncation=True, max_length=most)["input_ids"]
        if not self.adds_marks:
            return [each or [tokenizer.pad_token_id] for each in found]
        first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return [[first, *each, tokenizer.eos_token_id][:most] for each in found]

    def ids_of_records(self, x: np.ndarray) -> list[list[int]]:
        """The same, of the texts that these records hold."""
        return self.ids(unpack(x[:, -TEXT_WIDTH:]))

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(padded(self.ids_of_records(x.detach().cpu().numpy()))).to(x.device)


def padded(texts: Sequence[Any]) -> np.ndarray:
    """Each text's ids as a row, as long as the longest."""
    x = np.full((len(texts), max(map(len, texts))), PADDING, np.int64)
    for row, ids in zip(x, texts, strict=True):
        row[: len(ids)] = ids
    return x


# Describing a base, and building the network that a description stands for.


def describe_base(
    base: Base, purpose: Purpose, outputs: int, tune: Literal["lora", "all"], rank: int | None, size: int | None
) -> PretrainedSpec:
    """The description of a model that tunes this base. `size` is that of its images, if the user chose one."""
    transformer, missing = base.transformer(purpose, outputs)
    tokenizer = None if purpose == "image" else base.tokenizer()
    spec = PretrainedSpec(name=base.name, digest=base.digest(tokenizer), tune=tune).with_known(revision=base.revision)
    if tokenizer is None:
        spec = spec.replace(pixels=pixels_of(base, transformer, size))
    else:
        spec = spec.replace(most_tokens=most_tokens_of(transformer, tokenizer))
    if tune == "lora":
        new_weights = missing | _pooler_weights(transformer)
        layers = _adaptable(transformer, _new_parts(transformer, purpose, new_weights, base.name))
        spec = spec.replace(rank=rank or DEFAULT_RANK, layers=layers)
    require_usable(PretrainedNetwork(transformer, spec, purpose, tokenizer))
    return spec.located(None, base.trust)


def most_tokens_of(transformer: Any, tokenizer: Any) -> int:
    """How much of a text the model reads."""
    positions = getattr(transformer.config, "max_position_embeddings", None) or _MOST_TOKENS
    padding = getattr(getattr(transformer.base_model, "embeddings", None), "padding_idx", None)
    positions -= 0 if padding is None else padding + 1  # RoBERTa counts its positions from there.
    return int(min(_MOST_TOKENS, positions, tokenizer.model_max_length))


def pixels_of(base: Base, transformer: Any, size: int | None) -> Pixels:
    """What the base's image processor says, but at this `size` if one is given."""
    if transformer.config.model_type == "timm_wrapper":
        config = transformer.config.pretrained_cfg
        size = backbone_size(base.name, config, transformer.config.model_args or {}, size)
        return Pixels(size=size, mean=config["mean"], std=config["std"])
    processor = base.image_processor()
    sides = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    size = size or sides.get("height") or sides.get("shortest_edge")
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    return Pixels(size=size, mean=np.ravel(mean).tolist(), std=np.ravel(std).tolist())


@torch.no_grad()
def require_usable(network: PretrainedNetwork) -> None:
    """Try it on made-up records, so that a base that does not suit the task is refused with the reason."""
    name, pixels, tokenizer = network.spec.name, network.spec.pixels, network.tokenizer
    is_language_model = network.purpose == "next-token"
    try:
        if pixels:
            network(torch.zeros(1, 3, pixels.size, pixels.size))
            return
        ids = torch.tensor([[3, 4, 5], [3, 4, len(tokenizer) - 1]])
        logits, is_padded = network.logits(ids), network.logits(functional.pad(ids, (0, 2), value=PADDING))
    except Exception as error:  # Each architecture objects in its own way.
        advice = "Check --backbone-size." if pixels else "Check that its tokenizer is its own."
        raise InputError(f"{name} fails on a made-up record ({type_and_brief(error)}). {advice}") from None
    if is_language_model and (tokenizer.eos_token is None or not _are_close(logits[0, :2], logits[1, :2])):
        raise InputError(f"{name} is not a causal language model, so it cannot predict a next token. Try distilgpt2.")
    if not _are_close(logits, is_padded[:, :3] if is_language_model else is_padded):
        raise InputError(f"Padding changes what {name} returns, so one text would change the others'. Use another.")


def _are_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= 1e-4 * first.abs().max() + 1e-6)


def pretrained_network(spec: PretrainedSpec, purpose: Purpose, outputs: int) -> PretrainedNetwork:
    """The base that `spec` describes, ready to be tuned. Any other base is refused."""
    base = spec.base()
    transformer, missing = base.transformer(purpose, outputs)
    tokenizer = None if purpose == "image" else base.tokenizer()
    if base.digest(tokenizer) != spec.digest:
        raise InputError(
            f"{spec.name} is not the base that the model was trained on: its weights, config or tokenizer differ. "
            "Name that one with --backbone."
        )
    # A stored model whose adapter covers the pooler was trained on the base's own.
    missing |= {name for name in _pooler_weights(transformer) if not _is_within(name, spec.layers or [])}
    new_parts = _new_parts(transformer, purpose, missing, spec.name)
    head = None if purpose == "next-token" else _last_layer(transformer)
    _start_new_layers(transformer, missing, head)
    if spec.tune == "lora":
        transformer = _with_lora(transformer, spec, purpose, new_parts, head)
    else:
        transformer.requires_grad_(spec.tune == "all")
    network = PretrainedNetwork(transformer, spec, purpose, tokenizer)
    network.outputs = outputs
    return network


def _last_layer(transformer: Any) -> str:
    return [name for name, each in transformer.named_modules() if isinstance(each, nn.Linear | nn.Conv2d)][-1]


def _pooler_weights(transformer: Any) -> set[str]:
    """BERT's pooler was trained for another task, and squeezes out what this one needs. So it counts as new."""
    pooler = getattr(transformer.base_model, "pooler", None)
    layers = transformer.named_modules()
    dense = [name for name, each in layers if each in (pooler, getattr(pooler, "dense", None)) and _is_square(each)]
    return {f"{name}.{kind}" for name in dense for kind in ("weight", "bias")}


def _is_square(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and layer.in_features == layer.out_features


def _new_parts(transformer: Any, purpose: Purpose, missing: set[str], name: str) -> list[str]:
    """The modules that an adapter must hold whole: the head and any pooler."""
    parts = []
    if transformer.config.model_type == "timm_wrapper":
        parts = [_last_layer(transformer)]
    elif purpose != "next-token":
        children = transformer.named_children()
        parts = [path for path, each in children if each is not transformer.base_model and list(each.parameters())]
        parts += sorted({key.rpartition(".")[0] for key in missing if ".pooler." in key})
    if lacking := sorted(key for key in missing if not _is_within(key, parts)):
        raise InputError(f"{name} is not a model for this data and task: it lacks {listing(lacking, 3)}.")
    return parts


def _is_within(path: str, parts: list[str]) -> bool:
    return any(f"{path}.".startswith(f"{part}.") for part in parts)


@torch.no_grad()
def _start_new_layers(transformer: Any, missing: set[str], head: str | None) -> None:
    """The last layer begins at zero, and a new layer before it passes its input on. So every load gives the same."""
    for name, weight in transformer.named_parameters():
        if name.rpartition(".")[0] == head or (name in missing and name.endswith("bias")):
            weight.zero_()
        elif name in missing:
            (nn.init.eye_ if weight.ndim == 2 else nn.init.ones_)(weight)


def _adaptable(transformer: Any, new_parts: list[str]) -> list[str]:
    """Every linear layer of the base. A network that has none has convolutions."""
    from transformers.pytorch_utils import Conv1D

    own = {name: each for name, each in transformer.named_modules() if not _is_within(name, new_parts)}
    output = transformer.get_output_embeddings()
    linear = [name for name, each in own.items() if type(each) in (nn.Linear, Conv1D) and each is not output]
    return linear or [name for name, each in own.items() if type(each) is nn.Conv2d and each.groups == 1]


def _with_lora(transformer: Any, spec: PretrainedSpec, purpose: Purpose, parts: list[str], head: str | None) -> Any:
    """Of the new parts, only the last layer trains. The others are large, and noise would swamp them."""
    with loading(spec.name), warnings.catch_warnings(action="ignore"):
        import peft

        rank = spec.rank or DEFAULT_RANK
        config = peft.LoraConfig(
            task_type=_PEFT_TASKS[purpose],
            r=rank,
            lora_alpha=_LORA_SCALE * rank,
            target_modules=spec.layers,
            modules_to_save=parts or None,
        )
        adapted = peft.get_peft_model(transformer, config, revision=spec.revision)
    for name, weight in adapted.get_base_model().named_parameters():
        if ".modules_to_save.default" in name:
            weight.requires_grad_(name.replace(".modules_to_save.default", "").rpartition(".")[0] == head)
    return adapted
