"""Clipping rules: from a record's gradient norm to its factor. None lets a norm exceed the bound."""

from torch import Tensor


class FlatClipping:
    """Scale a gradient down to the bound if it is longer."""

    def __init__(self, bound: float) -> None:
        self.bound = bound

    def __call__(self, norms: Tensor) -> Tensor:
        return norms.clamp_min(self.bound).div_(self.bound).reciprocal_()
