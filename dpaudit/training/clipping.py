"""Clipping rules: from a record's gradient norm to its factor. None lets a norm exceed the bound."""

import math

import numpy as np
from torch import Tensor

from dpaudit.privacy.plan import Plan
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.recipe import Recipe


class FlatClipping:
    """Scale a gradient down to the bound if it is longer."""

    def __init__(self, bound: float) -> None:
        self.bound = bound
        self.state: dict[str, float] = {}  # Whatever a resumed run needs.

    def __call__(self, norms: Tensor) -> Tensor:
        return norms.clamp_min(self.bound).div_(self.bound).reciprocal_()

    def end_step(self, plan: Plan, recipe: Recipe, randomness: Randomness) -> None:
        pass


class AutomaticClipping(FlatClipping):
    """Bring every gradient close to the bound (Bu et al. 2023), so that the bound needs no tuning."""

    def __call__(self, norms: Tensor) -> Tensor:
        return self.bound / (norms + 0.01)


class GlobalAdapt(FlatClipping):
    """Scale all gradients alike, by bound / Z, and clip only those beyond Z (Esipova et al. 2023).

    Flat clipping shortens the long gradients of rare, hard records most; this keeps their proportions.
    Z follows a noised count of the long gradients, which the plan accounts jointly with the gradient.
    """

    START, THRESHOLD = 50.0, 0.7

    def __init__(self, bound: float) -> None:
        super().__init__(bound)
        self.state = {"z": max(self.START, bound)}
        self.long = 0

    def __call__(self, norms: Tensor) -> Tensor:
        self.long += int((norms > self.THRESHOLD * self.state["z"]).sum())
        return self.bound / norms.clamp_min(self.state["z"])

    def end_step(self, plan: Plan, recipe: Recipe, randomness: Randomness) -> None:
        assert plan.count_noise is not None
        noise = np.empty(1)
        randomness.fill_normal(noise)
        share = (self.long + plan.count_noise * noise[0]) / plan.batch_size
        z = self.state["z"] * math.exp(min(1.0, max(-1.0, share - recipe.adapt_rate)))
        # Once most records are fitted, Z would sink toward zero and blow their tiny gradients up.
        self.state["z"], self.long = min(1e12, max(self.bound, z)), 0


CLIPPING_RULES = {"flat": FlatClipping, "automatic": AutomaticClipping, "global-adapt": GlobalAdapt}
