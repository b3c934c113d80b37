"""The rule for each layer that the fast engine knows: from input and output gradient to pieces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpaudit.training.engines.base import Unsupported
from dpaudit.training.engines.convolution import convolution_weight
from dpaudit.training.engines.pieces import Explicit, Factored, Outer, Piece, Scattered

Rule = Callable[[Any, Tensor, Tensor], Piece]


def _linear_weight(layer: nn.Linear, a: Tensor, g: Tensor) -> Piece:
    if a.ndim == 2:
        return Outer(a, g)
    return Factored(a.flatten(1, -2), g.flatten(1, -2)).cheapest()


def _linear_bias(layer: nn.Linear, a: Tensor, g: Tensor) -> Piece:
    return Explicit(g if g.ndim == 2 else g.flatten(1, -2).sum(1))


def _channel_sums(values: Tensor) -> Piece:
    return Explicit(values if values.ndim == 2 else values.sum(tuple(range(2, values.ndim))))


def _channel_bias(layer: nn.Module, a: Tensor, g: Tensor) -> Piece:
    return _channel_sums(g)


def _group_norm_weight(layer: nn.GroupNorm, a: Tensor, g: Tensor) -> Piece:
    return _channel_sums(functional.group_norm(a, layer.num_groups, eps=layer.eps).mul_(g))


def _layer_norm_bias(layer: nn.LayerNorm, a: Tensor, g: Tensor) -> Piece:
    return Explicit(torch.sum(g.reshape(len(g), -1, *layer.normalized_shape), 1))


def _layer_norm_weight(layer: nn.LayerNorm, a: Tensor, g: Tensor) -> Piece:
    return _layer_norm_bias(layer, a, functional.layer_norm(a, layer.normalized_shape, eps=layer.eps).mul_(g))


def _embedding_weight(layer: nn.Embedding, ids: Tensor, g: Tensor) -> Piece:
    if layer.scale_grad_by_freq:
        raise Unsupported("it has no rule for an Embedding with scale_grad_by_freq")
    ids = ids.reshape(len(ids), -1).long()
    g = g.reshape(*ids.shape, -1)
    if layer.padding_idx is not None:
        g = g * (ids != layer.padding_idx)[..., None]
    return Scattered(ids, g, layer.num_embeddings)


def whole_gradient(layer: None, a: Tensor, g: Tensor) -> Piece:
    """For a weight that was repeated for each record."""
    return Explicit(g[:, None])


# Looked up by exact type, since a subclass may compute something else.
RULES: dict[type[nn.Module], dict[str, Rule]] = {
    nn.Linear: {"weight": _linear_weight, "bias": _linear_bias},
    nn.Embedding: {"weight": _embedding_weight},
    nn.Conv1d: {"weight": convolution_weight, "bias": _channel_bias},
    nn.Conv2d: {"weight": convolution_weight, "bias": _channel_bias},
    nn.GroupNorm: {"weight": _group_norm_weight, "bias": _channel_bias},
    nn.LayerNorm: {"weight": _layer_norm_weight, "bias": _layer_norm_bias},
}
