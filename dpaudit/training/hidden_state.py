"""Training a regularised logistic model so that the hidden-state bounds apply to it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dpaudit.config import Settings
from dpaudit.errors import InputError
from dpaudit.models.classifier import Classifier
from dpaudit.privacy import hidden_state
from dpaudit.privacy.accounting import solve_noise
from dpaudit.privacy.plan import AUDIT_CAVEAT, Plan, Privacy
from dpaudit.training.loop import Trainer
from dpaudit.training.recipe import DEFAULT_EPSILON, Recipe, batch_size_of, delta_of


class CyclicTrainer(Trainer):
    """Shuffles once and then visits the same batches in the same order. Rows that fill no batch are unused."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        size = self.recipe.batch_size
        order = self.randomness.permutation(len(self.inputs))
        self.batches = order[: len(order) // size * size].reshape(-1, size)

    def sample(self) -> np.ndarray:
        return self.batches[self.optimizer.steps % len(self.batches)]

    def running_bound(self) -> None:
        return None


def refuse_conflicts(settings: Settings) -> None:
    conflicts = {
        "--no-privacy": settings.no_privacy,
        "--momentum": settings.momentum,
        "--optimizer adam": settings.optimizer == "adam",
        "--average": settings.average,
        "--steps": settings.steps,
        "a fraction of an epoch": (settings.epochs or 1) % 1,
        "--clipping other than flat": settings.clipping != "flat",
        "--freeze": settings.freeze,
        "--augment": settings.augment,
        "--user": settings.has_users,
        "--init": settings.init,
        "--resume": settings.resume,
        "--tune all": settings.tune == "all",
        f"--arch {settings.arch}": settings.arch not in (None, "linear", "scatter-linear"),
        "--weight-decay 0": settings.given("weight_decay") and not settings.weight_decay,
    }
    if found := [name for name, present in conflicts.items() if present]:
        raise InputError(
            "--hidden-state needs whole epochs of plain noisy descent on a regularised logistic model, "
            f"so its bound does not hold with {' or '.join(found)}. Leave that out."
        )


def resolve_hidden(
    settings: Settings, model: Classifier, records: int, caveats: list[str], notes: list[str]
) -> tuple[Recipe, Plan, Privacy]:
    assert model.spec.feature_norm is not None
    squared = model.spec.feature_norm**2 + 1  # With the bias.
    unclipped = math.sqrt(2 * squared)  # No softmax gradient is longer.
    is_binary = len(model.spec.layout.classes) == 2
    clip = settings.clip or (math.sqrt(squared) / 2 if is_binary else unclipped)
    if not is_binary and clip < unclipped * (1 - 1e-9):
        raise InputError(
            f"Clipping a softmax gradient breaks convexity, so with over two classes --hidden-state needs "
            f"--clip of at least √(2(R²+1)) = {math.ceil(unclipped * 1e4) / 1e4}. Raise it, or lower --feature-norm."
        )
    decay = settings.weight_decay or 1e-4
    smoothness = squared / 2 + decay
    size, delta = batch_size_of(settings, 2048, records, notes), delta_of(settings, records, notes)
    run = hidden_state.Descent(
        1.0, records // size, int(settings.epochs or 100), settings.lr or 1 / smoothness, decay, smoothness
    )
    hidden_state.check(run)

    def spent(z: float) -> tuple[float, str]:
        return hidden_state.least(hidden_state.bounds(replace(run, noise_multiplier=z), delta))

    z = settings.sigma or solve_noise(lambda z: spent(z)[0], settings.epsilon or DEFAULT_EPSILON, 10.0)
    steps = run.epochs * run.batches
    recipe = Recipe(
        steps=steps, batch_size=size, lr=run.lr, momentum=0, optimizer="sgd", weight_decay=decay, batches="cyclic"
    )
    plan = Plan(
        records=records, sample_rate=size / records, steps=steps, noise_multiplier=z, max_grad_norm=clip, delta=delta
    )
    privacy = Privacy(
        epsilon=spent(z)[0],
        delta=delta,
        noise_multiplier=z,
        max_grad_norm=clip,
        sample_rate=plan.sample_rate,
        steps=steps,
        batch_size=size,
        accountant=f"hidden-state ({spent(z)[1]})",
        neighbours=hidden_state.NEIGHBOURS,
        caveats=[AUDIT_CAVEAT, "ε holds only because no iterate but the last was kept or shown.", *caveats],
    )
    return recipe, plan, privacy
