"""Reference models: trained like the target, on rows that exclude every record under attack."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.audits import cache
from dpaudit.audits.baselines import recipe_of
from dpaudit.audits.executor import execute
from dpaudit.audits.subject import Subject
from dpaudit.config import Settings
from dpaudit.data.dataset import Rows
from dpaudit.evaluation.predict import predict, probabilities
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.models.factory import call_factory, factory_file, is_factory
from dpaudit.privacy.plan import Plan
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.building import untrained_copy
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Trainer
from dpaudit.training.non_private import train_non_private
from dpaudit.training.recipe import Recipe
from dpaudit.training.run import TRAINERS, compute_of


@dataclass(frozen=True)
class _Shared:
    # The user's own class cannot be sent to a worker, so there the factory is called instead.
    template: Classifier | ModelSpec
    start: Mapping[str, Tensor] | None
    train: Rows
    scored: Rows
    recipe: Recipe
    plan: Plan | None
    soft_labels: np.ndarray | None
    settings: Settings


class _SoftInputs(Inputs):
    """Rows labelled with the target's probabilities."""

    soft: np.ndarray

    def get(self, indices: np.ndarray, views: int = 1, augment: list[str] | None = None) -> tuple[Tensor, Tensor]:
        x, _ = super().get(indices, views, augment)
        return x, torch.from_numpy(self.soft[indices]).to(x.device).repeat_interleave(views, 0)


def confidence(model: Classifier, rows: Rows, device: torch.device) -> np.ndarray:
    """ln(p / (1 - p)), from the loss, which keeps its precision when p is near 1."""
    loss = np.maximum(np.asarray(predict(model, rows, device).loss), 1e-300)
    return -loss - np.log(-np.expm1(-loss))


def _train(shared: _Shared, index: int) -> np.ndarray:
    seed, compute, template = (
        shared.settings.audit_seed * 1000 + 500 + index,
        compute_of(shared.settings),
        shared.template,
    )
    factory = None
    if isinstance(template, ModelSpec):
        factory = functools.partial(call_factory, template.arch)
        template = build_classifier(template, factory())
    model = untrained_copy(template, seed, factory, shared.start).to(compute.device)
    if shared.soft_labels is not None:
        soft = _SoftInputs(model, shared.train, compute.device)
        soft.soft = shared.soft_labels
        train_non_private(model, soft, shared.recipe, seed, compute, "", Trainer)
    else:
        inputs, kind = Inputs(model, shared.train, compute.device), TRAINERS[shared.recipe.batches]
        if shared.plan:
            kind(model, inputs, shared.recipe, shared.plan, Randomness(seed), compute).run()
        else:
            train_non_private(model, inputs, shared.recipe, seed, compute, "", kind)
    return confidence(model, shared.scored, compute.device)


def _like_target(subject: Subject, train: Rows, distilled: bool) -> tuple[Recipe, Plan | None]:
    """The target's recipe and noise, with as many passes over each row."""
    recipe, privacy = recipe_of(subject), subject.privacy
    units = len(train.users.present()) if recipe.batches == "users" and train.users else len(train)
    steps = (
        recipe.steps
        if recipe.batches == "users"
        else max(1, round(recipe.steps * len(train) / len(subject.dataset.train)))
    )
    recipe = recipe.model_copy(update={"steps": steps, "batch_size": min(recipe.batch_size, units)})
    if distilled:  # An attacker needs no privacy to imitate the target.
        lr = recipe.lr if privacy.is_non_private else None
        return recipe.model_copy(update={"lr": lr, "batches": "records", "freeze": 0.0}), None
    if not (privacy.noise_multiplier and privacy.max_grad_norm and recipe.lr):
        if not privacy.is_non_private:
            subject.warnings.append(
                "The reference models are not private, which may weaken the attacks. To train them like the model, "
                "state its --sigma, --clip and --lr."
            )
        return recipe, None
    z = privacy.noise_multiplier
    return recipe, Plan(
        records=units,
        sample_rate=recipe.batch_size / units,
        steps=steps,
        noise_multiplier=z,
        max_grad_norm=privacy.max_grad_norm,
        delta=privacy.delta or 1e-5,
        count_noise=max(10.0, 5 * z) if recipe.clipping == "global-adapt" else None,
    )


def reference_confidences(
    subject: Subject, train: Rows, scored: Rows, count: int, distilled: bool = False
) -> np.ndarray:
    """(models, rows), from the cache where possible."""
    model, spec = subject.model, subject.model.spec
    recipe, plan = _like_target(subject, train, distilled)
    # Only a built-in network with fresh weights is fully described by its spec.
    is_generic = spec.is_builtin and not (distilled or spec.head_only or subject.start)
    parts: list[Any] = [cache.digest_of(each.hashes(), each.y) for each in (train, scored)]
    parts += [spec.to_dict(), recipe.to_dict(), plan and plan.to_dict(), is_generic or model.digest(), distilled]
    parts += [subject.settings.audit_seed, cache.file_digest(factory_file(spec.arch))]
    parts += [train.users and cache.digest_of(train.users.codes)]
    keys = [cache.cache_key("reference", *parts, index) for index in range(count)]
    found = {index: entry["confidence"] for index, key in enumerate(keys) if (entry := cache.load(key))}
    todo = [index for index in range(count) if index not in found]
    soft = probabilities(model, train, subject.device) if distilled and todo else None
    template = spec if is_factory(spec.arch) and not (spec.head_only or spec.folded) else model
    shared = _Shared(template, subject.start, train, scored, recipe, plan, soft, subject.settings)
    for position, outcome in execute(_train, shared, todo, subject.settings, "Training reference models"):
        if isinstance(outcome, Exception):
            raise outcome
        cache.store(keys[todo[position]], {"confidence": outcome}, subject.warnings)
        found[todo[position]] = outcome
    return np.array([found[index] for index in range(count)])
