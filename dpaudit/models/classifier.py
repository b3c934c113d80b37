"""A network together with its preprocessing, and the description that rebuilds it."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from dpaudit.data.dataset import Layout
from dpaudit.errors import InputError, suggest
from dpaudit.models.architectures import ARCHITECTURES
from dpaudit.models.preprocessing import Arrange, Scattering, Standardise, TableEncoder
from dpaudit.record import Record

MAX_PARAMETERS = 300_000_000


class ModelSpec(Record):
    arch: str
    layout: Layout
    width: int | None = Field(None, ge=1)
    mean: list[float] = Field(default_factory=list)
    std: list[float] = Field(default_factory=list)
    # For networks that dpaudit did not build:
    input_form: str = "plain"
    outputs: Literal["logits", "probabilities"] = "logits"
    raw_columns: bool = False  # A table's columns go in unencoded.

    @property
    def is_builtin(self) -> bool:
        return self.arch in ARCHITECTURES


class AsLogits(nn.Module):
    """One logit a class, from logits or probabilities, for every class or for the positive one alone."""

    def __init__(self, outputs: str) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, scores: Tensor) -> Tensor:
        if not isinstance(scores, Tensor):
            scores = scores[0] if isinstance(scores, tuple | list) else scores["logits"]
        if scores.ndim != 2:
            scores = scores.reshape(len(scores), -1)
        single = scores.shape[1] == 1
        if self.outputs == "probabilities":
            scores = torch.cat([1 - scores, scores], 1) if single else scores
            return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        return torch.cat([torch.zeros_like(scores), scores], 1) if single else scores


class Classifier(nn.Module):
    """Maps records in the user's units to one logit a class. Only `net` has weights."""

    def __init__(self, spec: ModelSpec, steps: nn.Sequential, net: nn.Module) -> None:
        super().__init__()
        self.spec, self.steps, self.net = spec, steps, net
        self.as_logits = AsLogits(spec.outputs)

    def prepare(self, x: Tensor) -> Tensor:
        x = self.steps(x.float().div_(255) if x.dtype == torch.uint8 else x)
        return x.contiguous(memory_format=torch.channels_last) if self.spec.is_builtin and x.ndim == 4 else x

    @property
    def is_costly_to_prepare(self) -> bool:
        return any(isinstance(step, Scattering) for step in self.steps)

    def trainable(self) -> nn.Module:
        """The part that takes prepared inputs."""
        return nn.Sequential(self.net, self.as_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.as_logits(self.net(self.prepare(x)))


def build_steps(spec: ModelSpec, dtype: torch.dtype = torch.float32) -> tuple[nn.Sequential, tuple[int, ...]]:
    """The preprocessing, and the shape of one prepared record before any rearranging."""
    layout = spec.layout
    steps, shape = nn.Sequential(), layout.shape
    if layout.kind == "table" and not spec.raw_columns:
        encoder = TableEncoder(layout.features)
        steps.append(encoder)
        shape = (encoder.width,)
    elif layout.center and (layout.center, layout.scale) != ([0], [1]) and not (spec.mean or spec.std):
        steps.append(Standardise(layout.center, layout.scale, shape))
    if spec.mean or spec.std:
        steps.append(Standardise(spec.mean, spec.std, shape))
    if spec.arch == "scatter-linear":
        scattering = Scattering(shape)
        steps.append(scattering)
        shape = scattering.shape
    if not spec.is_builtin:
        steps.append(Arrange(spec.input_form, dtype))
    return steps, shape


def build_classifier(spec: ModelSpec, net: nn.Module | None = None) -> Classifier:
    """A built-in architecture with fresh weights, or `net` wrapped as `spec` says."""
    if net is not None:
        dtype = next((p.dtype for p in net.parameters() if p.is_floating_point()), torch.float32)
        return Classifier(spec, build_steps(spec, dtype)[0], net)
    if not spec.is_builtin:
        raise InputError(f"Unknown architecture {spec.arch!r}. {suggest(spec.arch, ARCHITECTURES)}")
    steps, shape = build_steps(spec)
    build, arguments = ARCHITECTURES[spec.arch], (shape, len(spec.layout.classes), spec.width)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in build(*arguments).parameters())
    if size > MAX_PARAMETERS:
        raise InputError(
            f"{spec.arch} would have {size:,} parameters on this data; the limit is {MAX_PARAMETERS:,}. "
            "Lower --width or --image-size."
        )
    net = build(*arguments).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Classifier(spec, steps, net)
