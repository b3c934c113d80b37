"""The fixed steps between a record in the user's units and the first trainable layer."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dpaudit.data.dataset import Feature
from dpaudit.errors import InputError

SCATTERING_CHANNELS = 81  # For J = 2 scales and 8 angles.


class Standardise(nn.Module):
    """(x - center) / scale, with one value for all or one for each index of the second axis."""

    center: Tensor
    scale: Tensor

    def __init__(self, center: Sequence[float], scale: Sequence[float], shape: tuple[int, ...]) -> None:
        super().__init__()
        for name, values in (("center", center or [0.0]), ("scale", scale or [1.0])):
            if len(values) not in (1, shape[0]):
                raise InputError(f"--mean and --std take one value, or {shape[0]} for this data; got {len(values)}.")
            tensor = torch.tensor(values, dtype=torch.float64).reshape(-1, *[1] * (len(shape) - 1))
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.center.to(x.dtype)) / self.scale.to(x.dtype)


class Limit(nn.Module):
    """Keeps values within a size, so that a fill value such as 1e37 cannot overflow a gradient."""

    def __init__(self, size: float) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(-self.size, self.size)


class TableEncoder(nn.Module):
    """Scaled numbers and one-hot categories. Every column has a slot for a missing value, used or not,
    so that the model's shape does not reveal where values were missing."""

    numeric: Tensor
    categorical: Tensor
    slot_of_code: Tensor
    offsets: Tensor
    missing: Tensor

    def __init__(self, features: Sequence[Feature]) -> None:
        super().__init__()
        numbers = [feature for feature in features if feature.categories is None]
        lists = [feature for feature in features if feature.categories is not None]
        slots = [_slots_of(feature) for feature in lists]
        sizes = [int(each.max()) + 1 for each in slots]
        is_number = torch.tensor([feature.categories is None for feature in features])
        self.standardise = Standardise([f.center for f in numbers], [f.scale for f in numbers], (len(numbers),))
        self.slots = sum(sizes)
        self.width = 2 * len(numbers) + self.slots
        self.register_buffer("numeric", is_number.nonzero()[:, 0], persistent=False)
        self.register_buffer("categorical", (~is_number).nonzero()[:, 0], persistent=False)
        shifted = [start + each for start, each in zip(np.cumsum([0, *sizes]), slots, strict=False)]
        self.register_buffer("slot_of_code", torch.tensor(np.concatenate([[], *shifted])).long(), persistent=False)
        self.register_buffer("offsets", torch.tensor([0, *map(len, slots)]).cumsum(0)[:-1], persistent=False)
        self.register_buffer("missing", torch.tensor(list(map(len, slots)), dtype=torch.int64) - 1, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        numbers = self.standardise(x[:, self.numeric])
        missing = numbers.isnan()
        one_hot = torch.zeros(len(x), self.slots, device=x.device)
        codes = x[:, self.categorical].long().minimum(self.missing)
        one_hot.scatter_(1, self.slot_of_code[codes + self.offsets], 1.0)
        return torch.cat([numbers.masked_fill(missing, 0).float(), missing.float(), one_hot], 1)


def _slots_of(feature: Feature) -> np.ndarray:
    """The slot of each category, and then of a missing value. A category that was not named counts as missing."""
    categories = feature.categories or []
    slots = {name: slot for slot, name in enumerate(categories if feature.named is None else feature.named)}
    return np.array([*(slots.get(name, len(slots)) for name in categories), len(slots)])


class Arrange(nn.Module):
    """Puts a batch in the form that a network takes: as it is, channels last, without channels, or flat."""

    def __init__(self, form: str, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.form, self.dtype = form, dtype

    def forward(self, x: Tensor) -> Tensor:
        if "last" in self.form:
            x = x.movedim(1, -1)
        if "flat" in self.form:
            x = x.flatten(1)
        if self.form == "squeezed":
            x = x.squeeze(1)
        if self.form == "unsqueezed":
            x = x.unsqueeze(1)
        return x.to(self.dtype).contiguous()


class FixedLength(nn.Module):
    """Scales each record's features to one length, which bounds a logistic loss's smoothness."""

    def __init__(self, length: float) -> None:
        super().__init__()
        self.length = length

    def forward(self, x: Tensor) -> Tensor:
        return self.length * functional.normalize(x, dim=1)


class Scattering(nn.Module):
    """The wavelet scattering transform, then a group norm without weights. Gradients reach the pixels."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        if len(shape) != 3 or min(shape[1:]) < 8:
            raise InputError("--arch scatter-linear needs images of at least 8×8 pixels. Use linear.")
        # `kymatio.torch` fails to import beside SciPy 1.17; the 2-D front end alone works.
        from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

        self.transform = ScatteringTorch2D(J=2, shape=shape[1:])
        self.shape = (shape[0] * SCATTERING_CHANNELS, shape[1] // 4, shape[2] // 4)
        self.chunk = max(1, 2**16 // math.prod(shape))

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.transform(part.contiguous()).flatten(1, 2) for part in x.split(self.chunk)]
        return functional.group_norm(torch.cat(parts), 27)
