"""Training without privacy. Unclipped gradients need a learning rate of their own, so one is searched for."""

import copy
import math

import numpy as np
import torch

from dpaudit import progress
from dpaudit.errors import DivergedError
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.engines.base import summed_loss
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Compute, Trainer
from dpaudit.training.recipe import Recipe

_RUNG = math.sqrt(10)
_PROBE_STEPS = 60
_AVERAGE = 0.99


def train_non_private(
    model: Classifier,
    inputs: Inputs,
    recipe: Recipe,
    seed: int | None,
    compute: Compute,
    title: str,
    kind: type[Trainer],
) -> tuple[Recipe, float]:
    """Train in place. Returns the recipe that was used, and the seconds that its run took."""
    if recipe.lr is not None:
        return recipe, kind(model, inputs, recipe, None, Randomness(seed), compute).run(title)
    start = copy.deepcopy(model.net.state_dict())
    before = _loss(model.to(compute.device).eval(), inputs)
    lr = _search(model, inputs, recipe, compute, kind)
    for _ in range(3):
        # Averaging removes the jitter of a high rate, which would show up as a false cost to some class.
        tried = recipe.model_copy(update={"lr": float(f"{lr:.2g}"), "average": recipe.average or _AVERAGE})
        model.net.load_state_dict(start)
        try:
            seconds = kind(model, inputs, tried, None, Randomness(seed), compute).run(title)
            if _loss(model, inputs) <= before * 1.01:
                return tried, seconds
        except DivergedError:
            pass
        lr /= _RUNG
    raise DivergedError("Training without privacy diverged at every learning rate tried. Set --lr or --twin-lr.")


def _search(model: Classifier, inputs: Inputs, recipe: Recipe, compute: Compute, kind: type[Trainer]) -> float:
    """Climb a ladder of rates, by the training loss after a short run. No test row is looked at."""
    start = copy.deepcopy(model.net.state_dict())
    short = {
        "steps": min(recipe.steps, _PROBE_STEPS),
        "batch_size": min(recipe.batch_size, 128),
        "average": _AVERAGE,
    }
    first = 0.003 if recipe.optimizer == "adam" else 0.3 * (1 - recipe.momentum)
    losses: dict[int, float] = {}

    def loss_at(rung: int) -> float:
        if rung not in losses:
            model.net.load_state_dict(start)
            probe = recipe.model_copy(update=short | {"lr": first * _RUNG**rung})
            try:
                with progress.listen(None):
                    kind(model, inputs, probe, None, Randomness(0), compute).run()
                losses[rung] = _loss(model, inputs)
            except DivergedError:
                losses[rung] = math.inf
        return losses[rung]

    best = 0
    while best < 5 and loss_at(best + 1) < loss_at(best):
        best += 1
    while -10 < best <= 0 and (loss_at(best - 1) < loss_at(best) or loss_at(best) == math.inf):
        best -= 1
    return first * _RUNG**best


@torch.no_grad()
def _loss(model: Classifier, inputs: Inputs) -> float:
    rows = np.unique(np.linspace(0, len(inputs) - 1, 2000).astype(int))
    network = model.trainable().eval()
    total = 0.0
    for chunk in np.array_split(rows, math.ceil(len(rows) / 200)):
        x, y = inputs.get(chunk)
        total += summed_loss(network(x), y).item()
    return total / len(rows) if math.isfinite(total) else math.inf
