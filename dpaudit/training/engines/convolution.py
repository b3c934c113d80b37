"""Per-example weight gradients of convolutions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpaudit.training.engines.pieces import Explicit, Piece


def convolution_weight(layer: nn.Conv1d | nn.Conv2d, a: Tensor, g: Tensor) -> Piece:
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    if any(layer._reversed_padding_repeated_twice):
        a = functional.pad(a, layer._reversed_padding_repeated_twice, mode)
    kernel, stride, dilation = layer.kernel_size, layer.stride, layer.dilation
    if a.ndim == 3:
        a, g, kernel, stride, dilation = a[:, :, None], g[:, :, None], (1, *kernel), (1, *stride), (1, *dilation)
    n, groups = len(a), layer.groups
    ins, outs = a.shape[1] // groups, g.shape[1] // groups
    a = a.contiguous(memory_format=torch.channels_last)
    sn, sc, sh, sw = a.stride()
    windows = a.as_strided(
        (n, groups, *g.shape[2:], *kernel, ins),
        (sn, sc * ins, sh * stride[0], sw * stride[1], sh * dilation[0], sw * dilation[1], sc),
    ).reshape(n * groups, -1, kernel[0] * kernel[1] * ins)
    gradients = torch.bmm(g.reshape(n * groups, outs, -1), windows)
    gradients = gradients.view(n, groups * outs, *kernel, ins).permute(0, 1, 4, 2, 3)
    return Explicit(gradients.squeeze(3) if isinstance(layer, nn.Conv1d) else gradients)
