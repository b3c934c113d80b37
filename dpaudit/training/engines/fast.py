"""Exact clipping in one forward and one backward pass.

Autograd is asked only for the gradient at each layer's output, so it never computes a weight gradient.
Those come from the layer's input and that output gradient, once every record's norm is known.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from dpaudit.training.engines.base import Masks, Scale, Unsupported
from dpaudit.training.engines.layers import RULES
from dpaudit.training.engines.pieces import Explicit, Piece
from dpaudit.training.losses import Loss, cross_entropy


class FastEngine:
    """An `Engine` for models whose weights are all in layers that `RULES` knows."""

    def __init__(self, model: nn.Module, loss: Loss = cross_entropy) -> None:
        self.model, self.loss = model, loss
        self.is_paused = False
        self.trained: dict[nn.Module, list[tuple[str, nn.Parameter]]] = {}
        for layer in model.modules():
            own = [(name, p) for name, p in layer.named_parameters(recurse=False) if p.requires_grad]
            if any(name not in RULES.get(type(layer), ()) for name, _ in own):
                raise Unsupported(f"it has no rule for the weights of {type(layer).__name__}")
            if own:
                self.trained[layer] = own
        self.calls: list[tuple[nn.Module, Tensor, int, GradientEdge]] = []
        self.hooks = [layer.register_forward_hook(self._record, prepend=True) for layer in self.trained]

    def _record(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.requires_grad and not self.is_paused:
            # An edge keeps pointing at this output even if an in-place operation follows, unless it is a view.
            output = output.clone() if output._is_view() else output
            self.calls.append((layer, inputs[0].detach(), inputs[0]._version, get_gradient_edge(output)))
        return output

    def add(self, x: Tensor, y: Tensor, scale: Scale, views: int = 1, masks: Masks | None = None) -> Tensor:
        self.calls.clear()
        loss = self.loss(self.model(x), y)
        if views > 1:
            loss = loss / views
        calls, self.calls = self.calls, []
        edges: Any = [call[3] for call in calls]
        gradients = list(torch.autograd.grad(loss, edges, allow_unused=True))
        del loss, edges
        with torch.no_grad():
            pieces: dict[nn.Parameter, Piece] = {}
            while calls:  # Popping frees each layer's tensors as soon as they are used.
                (layer, a, version, _), g = calls.pop(), gradients.pop()
                if g is None:
                    continue
                if a.shape[0] != x.shape[0] or a._version != version:
                    raise Unsupported("a layer's first axis is not the batch, or its input is changed in place")
                for name, parameter in self.trained[layer]:
                    live = g
                    if masks and parameter in masks:
                        live = g * masks[parameter].view(-1, *[1] * (0 if isinstance(layer, nn.Linear) else g.ndim - 2))
                    piece = RULES[type(layer)][name](layer, a, live)
                    piece = piece.merged(views) if views > 1 else piece
                    if parameter in pieces:  # A weight used twice has one gradient: the sum of both.
                        piece = Explicit(piece.explicit() + pieces[parameter].explicit())
                    pieces[parameter] = piece
            norms = functools.reduce(torch.hypot, [piece.norms() for piece in pieces.values()])
            factors = scale(norms)
            for parameter, piece in pieces.items():
                assert parameter.grad is not None
                piece.add_to(parameter.grad, factors)
        return norms

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()
