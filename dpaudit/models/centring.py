"""Centring a record's features, so that a clipped gradient is not spent on what all records share."""

import torch
from pydantic import Field
from torch import Tensor, nn

from dpaudit.record import Record


class Centring(Record):
    """(features - mean) / scale. Until it has been learnt it changes nothing."""

    mean: list[float] = Field(default_factory=lambda: [0.0], min_length=1)
    scale: float = Field(default=1.0, gt=0)
    before_head: bool = False  # It takes the last layer's inputs, and not the first one's.


class Centre(nn.Module):
    """The layer that applies a `Centring`."""

    mean: Tensor

    def __init__(self, centring: Centring) -> None:
        super().__init__()
        self.scale = centring.scale
        self.register_buffer("mean", torch.tensor(centring.mean), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        mean = self.mean if len(self.mean) == 1 else self.mean.view(x.shape[1:])
        return (x - mean.to(x.dtype)).div_(self.scale)
