"""The one way to train a model: `fit(plan_fit(start, asked))`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dpaudit.data.survey import unit_weights
from dpaudit.errors import InputError
from dpaudit.privacy.looks import Look
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.balance import BALANCE, CLIPPED, HONEST, balancing_shift, count_classes
from dpaudit.training.calibration import LEVEL, calibrate_model
from dpaudit.training.devices import torch_seeded
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Loop, inputs_for
from dpaudit.training.own_code import train_by_function
from dpaudit.training.plan import FitSpec
from dpaudit.training.rate_search import fit_with_best_rate
from dpaudit.training.recipe import Recipe
from dpaudit.training.resume import open_saver
from dpaudit.training.spec import SavingSpec


@dataclass(frozen=True)
class Fitted:
    """How a run went. Its weights are in the spec's model."""

    recipe: Recipe  # With the learning rate that was used.
    seconds: float
    engine: str
    was_seeded: bool = False  # Some attempt at this run, perhaps an interrupted one, had a seed.


def fit(
    spec: FitSpec,
    title: str = "Training",
    saving: SavingSpec | None = None,
    watch: Callable[[Loop], None] | None = None,
) -> Fitted:
    """Train `spec.model` in place, by any mechanism.

    With `saving`, a private run saves itself now and then, so that it can be resumed. `watch` sees every step.
    """
    saving = saving or SavingSpec()
    is_resumable = spec.mechanism.noise is not None and spec.mechanism.may_be_saved_midway
    if saving.resume and not is_resumable:
        raise InputError("--resume applies neither to --no-privacy nor to --hidden-state. Leave it out.")
    spec.model.set_shift(None)  # An earlier run's would not fit the new weights.
    inputs = inputs_for(spec)
    if spec.code.trainer and spec.mechanism.noise is None:
        with torch_seeded(Randomness(spec.seed).torch_seed):
            train_by_function(spec.code.trainer, spec.model, *inputs.get(np.arange(len(inputs))))
        return Fitted(spec.recipe.replace(lr=None), 0.0, "own")
    if spec.recipe.lr is None:
        recipe, seconds = fit_with_best_rate(spec, inputs, title)
        fitted = Fitted(recipe, seconds, "plain")
    else:
        loop = Loop(spec, inputs)
        saver = open_saver(loop, saving) if is_resumable else None
        seconds = loop.run(title, [observer for observer in (saver, watch) if observer])
        fitted = Fitted(spec.recipe, seconds, loop.engine_name, was_seeded=bool(saver and saver.seeded))
    spec.mechanism.finish(inputs)
    if spec.recipe.balance or spec.pays_for(LEVEL):
        _adjust_outputs(spec, inputs)
    return fitted


def _adjust_outputs(spec: FitSpec, inputs: Inputs) -> None:
    """Calibrate and balance the trained model. The noise is read from the ledger; without entries there is none."""
    randomness = Randomness(spec.noise_seed(), purpose="outputs")
    looks = {entry.name: Look(entry.noise_multiplier, randomness) for entry in spec.preprocessing}
    labels, weights, logits = inputs.rows.y, unit_weights(inputs.rows), inputs.logits()
    if LEVEL in looks:
        logits = calibrate_model(spec.model, logits, labels, weights, looks)
    if spec.recipe.balance:
        counts = spec.class_counts
        counts = count_classes(labels, weights, logits.shape[1], None) if counts is None else counts
        usual = HONEST if LEVEL in looks else CLIPPED if spec.mechanism.noise else (HONEST[0], CLIPPED[1])
        shift = balancing_shift(logits, labels, weights, counts, looks.get(BALANCE, Look()), usual)
        spec.model.set_shift(shift.tolist())
