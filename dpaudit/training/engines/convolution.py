"""Per-example weight gradients of convolutions, as products of output gradients and input windows."""

import threading
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv1d_weight, conv2d_weight

from dpaudit.training.engines.pieces import Explicit, Factored, Piece, is_cheaper_factored

# Windows are unfolded a few records at a time into one reused buffer. Fresh memory of this size would cost
# more in page faults than the copy itself.
_BUFFER_SIZE = {"cpu": 2**20, "cuda": 2**26}
_buffers = threading.local()


class Windows:
    """The input values under the kernel at each output position, ordered (row, column, channel)."""

    def __init__(self, layer: nn.Conv1d | nn.Conv2d, a: Tensor, g: Tensor) -> None:
        if any(layer._reversed_padding_repeated_twice):
            mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
            a = functional.pad(a, layer._reversed_padding_repeated_twice, mode)
        self.padded = a
        one = (1,) if a.ndim == 3 else ()  # A 1-D convolution is a 2-D one of height 1.
        self.kernel, stride, dilation = one + layer.kernel_size, one + layer.stride, one + layer.dilation
        size, out = one + a.shape[2:], one + g.shape[2:]
        # Each group is treated as a record of its own.
        self.pixels = a.reshape(len(a) * layer.groups, -1, *size).permute(0, 2, 3, 1).contiguous()
        self.channels = self.pixels.shape[3]
        self.positions, self.width = out[0] * out[1], self.kernel[0] * self.kernel[1] * self.channels
        # Without dilation a window's row is one run of memory, and is copied whole.
        self.run = self.kernel[1] if dilation[1] == 1 else 1
        self.geometry = (
            (*out, self.kernel[0], self.kernel[1] // self.run),
            (size[1] * stride[0], stride[1], size[1] * dilation[0], dilation[1]),
        )

    def unfold(self, start: int, stop: int, out: Tensor) -> Tensor:
        """The windows of these records, written into `out`."""
        pixels = self.pixels[start:stop]
        area = pixels.shape[1] * pixels.shape[2]
        runs = pixels.as_strided((len(pixels) * area - self.run + 1, self.run * self.channels), (self.channels, 1))
        starts = _run_starts(1 << (len(pixels) - 1).bit_length(), area, *self.geometry, pixels.device)[: len(pixels)]
        out = out[: len(pixels) * self.positions * self.width]
        torch.index_select(runs, 0, starts.view(-1), out=out.view(-1, runs.shape[1]))
        return out.view(len(pixels), self.positions, self.width)


@lru_cache(maxsize=64)
def _run_starts(
    records: int, area: int, shape: tuple[int, ...], steps: tuple[int, ...], device: torch.device
) -> Tensor:
    pixels = torch.arange(records * area, dtype=torch.int32, device=device)
    return pixels.as_strided((records, *shape), (area, *steps)).reshape(records, -1).contiguous()


def _buffer(size: int, like: Tensor) -> Tensor:
    held = getattr(_buffers, "held", None)
    if held is None or len(held) < size or (held.dtype, held.device) != (like.dtype, like.device):
        _buffers.held = held = like.new_empty(size)
    return held


class _FactoredKernel(Factored):
    """A factored gradient whose input axis is the flattened kernel."""

    def __init__(
        self, inputs: Tensor, gradients: Tensor, layer: nn.Conv1d | nn.Conv2d, padded: Tensor, g: Tensor
    ) -> None:
        super().__init__(inputs, gradients)
        self.layer, self.padded, self.g = layer, padded, g

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        """By the layer's own backward pass, which is faster than a product with the windows."""
        layer, g = self.layer, self.g
        by_row = factors.repeat_interleave(len(g) // len(factors))  # A record may have several views.
        scaled = g * by_row.view(-1, *[1] * (g.ndim - 1))
        gradient_of = conv1d_weight if g.ndim == 3 else conv2d_weight
        total += gradient_of(self.padded, total.shape, scaled, layer.stride, dilation=layer.dilation)

    def explicit(self) -> Tensor:
        return super().explicit().unflatten(2, (*self.layer.kernel_size, -1)).movedim(-1, 2)


def convolution_weight(layer: nn.Conv1d | nn.Conv2d, a: Tensor, g: Tensor) -> Piece:
    """Each record's gradient of the kernel, from the layer's input `a` and output gradient `g`."""
    windows = Windows(layer, a, g)
    count, each = len(windows.pixels), windows.positions * windows.width
    rows = g.reshape(count, -1, windows.positions)
    if layer.groups == 1 and is_cheaper_factored(windows.positions, windows.width, rows.shape[1]):
        return _FactoredKernel(windows.unfold(0, count, a.new_empty(count * each)), rows.mT, layer, windows.padded, g)
    threads = torch.get_num_threads()
    step = min(count, max(1, _BUFFER_SIZE.get(a.device.type, 2**20) // each // threads) * threads)
    buffer = _buffer(step * each, a)
    gradients = a.new_empty(count, rows.shape[1], windows.width)
    for start in range(0, count, step):
        stop = start + step
        torch.bmm(rows[start:stop], windows.unfold(start, stop, buffer), out=gradients[start:stop])
    return Explicit(gradients.view(len(a), g.shape[1], *layer.kernel_size, -1).movedim(-1, 2))
