"""Unclipped gradients need a learning rate of their own, so a run without privacy searches for one."""

import copy
import functools
import math
from dataclasses import replace

import numpy as np
import torch

from dpaudit import progress
from dpaudit.errors import DivergedError
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Loop
from dpaudit.training.plan import FitSpec
from dpaudit.training.recipe import Recipe

_RUNG = math.sqrt(10)
_PROBE_STEPS = 60
_AVERAGE = 0.99
_JUDGED_SHARE, _LEAST_ROWS, _CLEAR_GAIN = 0.2, 100, 0.02


def fit_with_best_rate(spec: FitSpec, inputs: Inputs, title: str) -> tuple[Recipe, float]:
    """Train in place. Returns the recipe that was used, and the seconds that its run took."""
    assert spec.mechanism.noise is None, "A search looks at the rows without noise."
    model = spec.model
    first_weights = copy.deepcopy(model.net.state_dict())
    model.eval()
    first_loss = _loss(spec, inputs)
    lr = _search(spec, inputs)
    for _ in range(3):
        # Averaging removes the jitter of a high rate, which would show up as a false cost to some class.
        attempt = spec.with_recipe(lr=float(f"{lr:.2g}"), average=spec.recipe.average or _AVERAGE)
        model.net.load_state_dict(first_weights)
        try:
            seconds = Loop(attempt, inputs).run(title)
            if _loss(spec, inputs) <= first_loss * 1.01:
                return attempt.recipe, seconds
        except DivergedError:
            pass
        lr /= _RUNG
    raise DivergedError("Training without privacy diverged at every learning rate tried. Set --lr or --twin-lr.")


def _search(spec: FitSpec, inputs: Inputs) -> float:
    """Climb a ladder of rates, by the loss after a short run. No test row is looked at."""
    recipe = spec.recipe
    first_weights = copy.deepcopy(spec.model.net.state_dict())
    first_rate = 0.003 if recipe.is_adam else 0.3 * (1 - recipe.momentum)
    short = replace(spec, seed=0).with_recipe(
        steps=min(recipe.steps, _PROBE_STEPS), batch_size=min(recipe.batch_size, 128), average=_AVERAGE
    )

    fitted, judged = _fitted_and_judged(spec, inputs)
    accuracies: dict[int, float] = {}

    @functools.cache
    def loss_at(rung: int) -> float:
        spec.model.net.load_state_dict(first_weights)
        try:
            with progress.listen(None):
                Loop(short.with_recipe(lr=first_rate * _RUNG**rung), fitted).run()
        except DivergedError:
            return math.inf
        if judged is not inputs:
            accuracies[rung] = float((judged.logits().argmax(1) == judged.rows.y).mean())
        return _loss(spec, judged)

    best = 0
    while best < 5 and loss_at(best + 1) < loss_at(best):
        best += 1
    while -10 < best <= 0 and (loss_at(best - 1) < loss_at(best) or loss_at(best) == math.inf):
        best -= 1
    # Growing surer lowers the loss even while a network forgets.
    while (
        accuracies
        and best > -10
        and loss_at(best - 1) < math.inf
        and accuracies[best - 1] > accuracies.get(best, 0) + _CLEAR_GAIN
    ):
        best -= 1
    return first_rate * _RUNG**best


def _fitted_and_judged(spec: FitSpec, inputs: Inputs) -> tuple[Inputs, Inputs]:
    """Given weights are judged on rows that the short run left out, since a high rate fits rows by forgetting."""
    if spec.public_weights is None or len(inputs) < _LEAST_ROWS or inputs.rows.y.ndim > 1:
        return inputs, inputs
    is_judged = np.random.default_rng(0).random(len(inputs)) < _JUDGED_SHARE
    fitted, judged = (inputs.rows.take(np.flatnonzero(each)) for each in (~is_judged, is_judged))
    return Inputs(inputs.model, fitted, inputs.device), Inputs(inputs.model, judged, inputs.device)


@torch.no_grad()
def _loss(spec: FitSpec, inputs: Inputs) -> float:
    """The mean loss on up to 2,000 of the rows."""
    rows = np.unique(np.linspace(0, len(inputs) - 1, 2000).astype(int))
    network = inputs.model.trainable().eval()
    total, loss = 0.0, spec.loss()
    for chunk in np.array_split(rows, math.ceil(len(rows) / 200)):
        x, y = inputs.get(chunk)
        total += loss(network(x), y).item()
    return total / len(rows) if math.isfinite(total) else math.inf
