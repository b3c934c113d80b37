"""The values that a run takes where the user gave none. They see the number of units only as it may be released."""

import math
from typing import Literal, NamedTuple

from dpaudit import notices
from dpaudit.config.run import TrainingConfig
from dpaudit.data.kinds import kind_of
from dpaudit.engine.mechanism import DEFAULT_CLIP, Recipe, batch_size_for, steps_for
from dpaudit.errors import InputError
from dpaudit.models.classifier import ModelSpec
from dpaudit.tasks import task_of

_ADVERSARIAL_AVERAGE = 0.99  # The last noisy steps cost more robustness than accuracy.


class _Usual(NamedTuple):
    epochs: float
    batch_size: int
    momentum: float
    # The default learning rate lets the noise move each weight by `drift` over the whole run,
    # as long as a full step, lr × clip / (1 - momentum), stays below `longest_step`.
    drift: float
    longest_step: float
    clip: float = DEFAULT_CLIP
    average: float = 0.0
    steps: int | None = None  # In place of epochs.
    optimizer: Literal["sgd", "adam"] = "sgd"
    plain_rate: float | None = None  # Adam's learning rate without privacy, where a search would cost too much.


_PAPER = _Usual(20, 128, 0.0, math.inf, 20.0)
_HEAD = _Usual(40, 2048, 0.9, 0.05, 4.0)
_CENTRED_HEAD = _Usual(40, 2048, 0.9, 0.08, 4.0, clip=4.0, average=0.98)
_TEXT = _Usual(40, 2048, 0.9, 0.08, 4.0, clip=8.0, average=0.98)
# A clip norm near the longest gradient keeps the probabilities honest. A small one would drive them to 0 and 1.
_KNOTS = _Usual(0, 2048, 0.9, 0.4, 50.0, clip=2.3, average=0.99, steps=400)
# A transformer's step is costly, so it takes few of them, on batches that grow with the data and so drown the noise.
# With so few steps, more momentum would lag behind.
_TUNED = {
    # The first gradients are short, since the head is zero. Under a high clip norm, noise would drown them.
    "lora": _Usual(1.25, 512, 0.7, 0.024, 1.0, average=0.9, steps=64, optimizer="adam", plain_rate=2e-3),
    "all": _Usual(1.25, 512, 0.7, 0.003, 0.1, average=0.9, steps=64, optimizer="adam", plain_rate=1e-4),
}
# A language model's step is costlier still.
_LANGUAGE_LORA = _Usual(1, 400, 0.6, 0.03, 1.0, average=0.9, steps=25, optimizer="adam", plain_rate=5e-3)
_LARGEST_TUNED_BATCH = 8192
_BY_ARCHITECTURE = {
    # It may be chosen in place of the additive model, so its batches and steps, which ε depends on, are the same.
    "interactions": _KNOTS._replace(drift=0.3, longest_step=8.0),
    "cnn": _Usual(15, 512, 0.9, 0.08, 1.0),
    "deep-cnn": _Usual(15, 512, 0.9, 0.04, 1.0),
    "mlp": _Usual(20, 512, 0.9, 0.06, 1.0),
    "linear": _Usual(20, 512, 0.9, 0.2, 2.0),
    "scatter-linear": _Usual(20, 4096, 0.9, 0.1, 16.0),
    "two-layer-cnn": _Usual(15, 512, 0.9, 1.0, 20.0),
    "backbone": _Usual(3, 512, 0.9, 0.001, 0.05),
}

_CENTRED = {
    "scatter-linear": _Usual(20, 4096, 0.9, 0.05, 16.0, average=0.95),
    "mlp": _Usual(20, 1024, 0.9, 0.12, 4.0, average=0.98),
    "linear": _Usual(20, 1024, 0.9, 0.06, 2.0, average=0.98),
}


def _usual(model: ModelSpec) -> _Usual:
    if model.pretrained and model.pretrained.tune == "lora" and not task_of(model.layout).has_label:
        return _LANGUAGE_LORA
    if model.pretrained:
        return _TUNED[model.pretrained.tune or "all"]
    if model.arch == "two-layer-cnn" and kind_of(model.layout).has_known_features:
        return _PAPER
    if model.text_encoder and model.arch == "linear":
        return _TEXT if model.centring else _HEAD
    if model.head_only:
        return _CENTRED_HEAD if model.centring else _HEAD
    if model.arch == "linear" and model.has_knots:
        return _KNOTS
    if model.centring and model.arch in _CENTRED:
        return _CENTRED[model.arch]
    return _BY_ARCHITECTURE.get(model.arch, _BY_ARCHITECTURE["mlp"])


def keeps_confidence(given_clip: float | None, model: ModelSpec) -> bool:
    """Whether the recipe leaves a model no surer than it should be."""
    return _usual(model) is _KNOTS and clip_for(given_clip, model) >= _KNOTS.clip


def clip_for(given: float | None, model: ModelSpec) -> float:
    """The clip norm to use on this model."""
    return given or _usual(model).clip


def complete_recipe(training: TrainingConfig, model: ModelSpec, units: int, unit: str) -> Recipe:
    """The recipe with all filled in but the learning rate, whose default follows the noise."""
    usual = _for_units(_usual(model), units) if model.pretrained else _usual(model)
    batch_size = batch_size_for(training.batch_size, usual.batch_size, units, unit)
    momentum = training.momentum
    if momentum is None:
        momentum = usual.momentum if training.optimizer in (None, "sgd") else 0.9
    recipe = Recipe(
        steps=_steps(training, usual, units, batch_size),
        batch_size=batch_size,
        lr=training.lr,
        momentum=momentum,
        optimizer=training.optimizer or usual.optimizer,
        weight_decay=training.weight_decay or 0.0,
        average=_average(training, usual),
        clipping=training.clipping,
    )
    recipe = recipe.with_known(
        warmup=training.warmup or None, decay=None if training.decay == "none" else training.decay
    )
    return _with_remedies(recipe, training, model)


def _for_units(usual: _Usual, units: int) -> _Usual:
    """A transformer's recipe on this much data: at least its usual steps, and at least its usual epochs."""
    assert usual.steps
    batch_size = min(_LARGEST_TUNED_BATCH, max(usual.batch_size, round(usual.epochs * units / usual.steps)))
    return usual._replace(batch_size=batch_size, steps=max(usual.steps, round(usual.epochs * units / batch_size)))


def rough_schedule(training: TrainingConfig, units: int, has_columns: bool) -> tuple[float, int]:
    """About the sample rate and the steps that a run will have, before its model is known."""
    usual = _KNOTS if has_columns else _BY_ARCHITECTURE["mlp"]
    with notices.ignored():
        batch_size = batch_size_for(training.batch_size, usual.batch_size, units, "record")
    return batch_size / units, _steps(training, usual, units, batch_size)


def _average(training: TrainingConfig, usual: _Usual) -> float:
    if training.average is not None:
        return training.average
    return usual.average or (_ADVERSARIAL_AVERAGE if training.adversarial else 0.0)


def _steps(training: TrainingConfig, usual: _Usual, units: int, batch_size: int) -> int:
    if usual.steps and not (training.steps or training.epochs):
        return usual.steps
    return steps_for(training.steps, training.epochs, usual.epochs, units, batch_size)


def _with_remedies(recipe: Recipe, training: TrainingConfig, model: ModelSpec) -> Recipe:
    recipe = recipe.replace(
        balance=training.balance, class_weight=training.class_weight, adversarial=training.adversarial
    )
    if training.clipping == "global-adapt":
        recipe = recipe.replace(adapt_rate=training.adapt_rate)
    if training.freeze:
        recipe = recipe.replace(freeze=training.freeze, freeze_at=training.freeze_at or [0.25, 0.5])
    if training.augment:
        usual_views = kind_of(model.layout).default_views(model.layout)
        if not usual_views:
            raise InputError("--augment needs images. Leave it out.")
        recipe = recipe.replace(views=training.augment, augment=training.augment_with or usual_views)
    return recipe


def private_learning_rate(recipe: Recipe, model: ModelSpec, noise_multiplier: float, clip: float) -> float:
    """The default learning rate under this much noise, to three figures."""
    usual = _usual(model)
    if recipe.is_adam:
        least_steps = usual.steps if model.pretrained else None  # A shorter run's higher rate would harm the base.
        lr = min(0.03, 1.5 * usual.drift / math.sqrt(max(recipe.steps, least_steps or 1)))
    else:
        step = usual.drift * recipe.batch_size / noise_multiplier / math.sqrt(recipe.steps)
        lr = min(usual.longest_step, step) * (1 - recipe.momentum) / clip
    return float(f"{lr:.3g}")


def plain_learning_rate(recipe: Recipe, model: ModelSpec) -> float | None:
    """The default learning rate without privacy. None means that it is searched for."""
    return _usual(model).plain_rate if recipe.is_adam else None
