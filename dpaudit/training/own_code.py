"""Running the optimizer or the training function that the user gave."""

from typing import Any

import torch
from torch import Tensor, nn

from dpaudit.errors import InputError, brief
from dpaudit.models.classifier import Classifier
from dpaudit.models.factory import load_object
from dpaudit.models.probing import plain_copy
from dpaudit.training.optimizer import Optimizer
from dpaudit.training.recipe import Recipe


def _made(factory: Any, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    factory = load_object(factory, "--optimizer") if isinstance(factory, str) else factory
    try:
        optimizer = factory(parameters)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(
            f"The optimizer could not be made ({type(error).__name__}: {brief(error)}). Give a function of the "
            "parameters, such as `lambda parameters: torch.optim.RMSprop(parameters, lr=0.01)`."
        ) from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"The optimizer's function returned {type(optimizer).__name__}, not a torch optimizer.")
    return optimizer


def own_learning_rate(factory: Any) -> float:
    """The rate that the user's optimizer starts with."""
    return float(_made(factory, [nn.Parameter(torch.zeros(2, 2))]).param_groups[0]["lr"])


class OwnOptimizer(Optimizer):
    """The user's optimizer. It sees the noised gradient alone, so it cannot change ε."""

    def __init__(self, parameters: list[nn.Parameter], gradient: Tensor, recipe: Recipe, factory: Any) -> None:
        super().__init__(parameters, gradient, recipe)
        self.own = _made(factory, parameters)
        factor = self.lr / self.own.param_groups[0]["lr"]
        for group in self.own.param_groups:
            group["lr"] *= factor

    def move(self) -> None:
        self.own.step()

    def state(self) -> dict[str, Any]:
        return super().state() | {"own": self.own.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.own.load_state_dict(state["own"])


def train_by_function(trainer: Any, model: Classifier, x: Tensor, y: Tensor) -> None:
    """Call `trainer(network, x, y)` on prepared records. It trains the network in place, or returns another."""
    arguments = model.caller.arguments(x)
    try:
        with torch.enable_grad():
            returned = trainer(model.net.train(), arguments[0] if len(arguments) == 1 else tuple(arguments), y)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"`trainer(model, x, y)` failed with {type(error).__name__}: {brief(error)}.") from error
    if isinstance(returned, nn.Module) and returned is not model.net:
        model.net.load_state_dict(plain_copy(returned).state_dict())
    model.eval().zero_grad()
