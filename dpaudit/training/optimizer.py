"""SGD and Adam on one flat tensor of weights, with an optional moving average."""

import torch
from torch import Tensor, nn

from dpaudit.training.recipe import Recipe


class Optimizer:
    """Makes every parameter a view of one tensor, so a step costs the same few operations for any model."""

    def __init__(self, parameters: list[nn.Parameter], gradient: Tensor, recipe: Recipe) -> None:
        assert recipe.lr is not None
        self.parameters, self.decay, self.steps = parameters, recipe.average, 0
        self.weights = torch.empty_like(gradient)
        for parameter in parameters:
            assert parameter.grad is not None
            view = self.weights.as_strided(parameter.shape, parameter.grad.stride(), parameter.grad.storage_offset())
            parameter.data = view.copy_(parameter.detach())
        self.weights.grad = gradient
        self.average = self.weights.clone() if recipe.average else None
        self.inner: torch.optim.Optimizer
        if recipe.optimizer == "adam":
            betas = (recipe.momentum, 0.999)
            self.inner = torch.optim.Adam([self.weights], recipe.lr, betas, weight_decay=recipe.weight_decay, fused=True)
        else:
            self.inner = torch.optim.SGD(
                [self.weights], recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay, fused=True
            )

    def step(self) -> None:
        self.inner.step()
        self.steps += 1
        if self.average is not None:
            # The decay starts low, or the random initial weights would linger in a short run.
            self.average.lerp_(self.weights, 1 - min(self.decay, self.steps / (self.steps + 9)))

    def finish(self) -> None:
        if self.average is not None:
            self.weights.copy_(self.average)

    def release(self) -> None:
        """Give each parameter its own memory again."""
        for parameter in self.parameters:
            parameter.data, parameter.grad = parameter.detach().clone(), None
