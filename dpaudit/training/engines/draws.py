"""Taming a model's random draws, so that two passes through it can be compared."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpaudit.training.devices import torch_seeded

_UNIFORM = (torch.rand, torch.rand_like)
_BERNOULLI = (torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_)


class FixedDraws(TorchFunctionMode):
    """Turns dropout off, and gives each of the records `x` its own lot in stochastic depth, alone or in a batch.

    One record's lot is the lowest and another's the highest, so every branch is both kept and dropped.
    """

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.records = x.reshape(len(x), -1)
        # They are out of order, or a model that shuffles its batch by them would seem to leave it alone.
        self.all_lots = self.lots = torch.linspace(0, 0.999, len(x)).roll(1).to(x.device)
        model.register_forward_pre_hook(self._look_up_lots)

    def _look_up_lots(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        is_same = (inputs[0].reshape(len(inputs[0]), 1, -1) == self.records).all(2)
        self.lots = self.all_lots[is_same.byte().argmax(1)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "dropout" in getattr(func, "__name__", ""):
            return args[0]
        kwargs = {name: 0.0 if name == "dropout_p" else value for name, value in (kwargs or {}).items()}
        if func in _UNIFORM or func in _BERNOULLI:
            chance = _chance(func, args, kwargs) if func in _BERNOULLI else None
            with torch_seeded(0):  # A draw that is replaced must leave no trace for `draws_at_random` to find.
                drawn = func(*args, **kwargs)
            if drawn.ndim and drawn.numel() == len(drawn) == len(self.lots):
                lots = self.lots.view(drawn.shape).to(drawn.device)
                return drawn.copy_(lots if chance is None else lots < chance)
        return func(*args, **kwargs)


def _chance(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | float:
    if len(args) > 1 or "p" in kwargs:
        return args[1] if len(args) > 1 else kwargs["p"]
    return 0.5 if func is Tensor.bernoulli_ else args[0] if args else kwargs["input"]


@contextmanager
def all_seeded(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and Python inside this block, and give the caller's generators back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with torch_seeded(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def draws_at_random(model: nn.Module, x: Tensor) -> bool:
    """Whether a pass takes numbers from a shared generator. Equal outputs would not tell: a rare draw seldom shows."""

    def next_numbers() -> tuple[float, ...]:
        return random.random(), np.random.random(), torch.rand(()).item(), torch.rand((), device=x.device).item()

    with all_seeded(0):
        untouched = next_numbers()
    with all_seeded(0):
        model(x.clone())
        return next_numbers() != untouched
