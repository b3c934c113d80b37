"""A faster, exact input gradient for strided convolutions with few input channels.

On a CPU that one gradient can take half of an attack's time, because vector lanes run over input channels.
Treating each stride × stride block of pixels as channels fills those lanes.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: nn.Conv2d) -> Tensor:
        ctx.layer, ctx.size = layer, x.shape[2:]
        return functional.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        stride, (top, left), (height, width) = ctx.layer.stride[0], ctx.layer.padding, ctx.size
        kernel = functional.pixel_unshuffle(ctx.layer.weight, stride).flip(2, 3).transpose(0, 1)
        blocks = functional.conv2d(gradient, kernel, padding=(kernel.shape[2] - 1, kernel.shape[3] - 1))
        padded = functional.pixel_shuffle(blocks, stride)
        # Cut off the padding, and add zeros for any last pixels that no window reached.
        return functional.pad(
            padded, (-left, left + width - padded.shape[3], -top, top + height - padded.shape[2])
        ), None


def _applies(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and "forward" not in vars(layer)
        and layer.in_channels <= 4
        and layer.stride[0] == layer.stride[1] > 1
        and all(side % layer.stride[0] == 0 for side in layer.kernel_size)
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(layer.padding, str)
    )


@contextlib.contextmanager
def fast_stems(model: nn.Module) -> Iterator[None]:
    """Use the faster gradient inside this block, for each layer that it suits."""
    layers = [layer for layer in model.modules() if _applies(layer)]
    for layer in layers:
        vars(layer)["forward"] = lambda x, layer=layer: _Stem.apply(x, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
