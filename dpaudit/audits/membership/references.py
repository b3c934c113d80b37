"""Reference models: trained like the target, on rows that exclude every record under attack."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from dpaudit import notices
from dpaudit.audits.membership.spec import MembershipSpec
from dpaudit.data.dataset import Rows
from dpaudit.evaluation.predict import predict
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.models.factory import call_factory, factory_file, is_factory
from dpaudit.runs import cache
from dpaudit.runs.executor import execute
from dpaudit.subject.subject import Subject
from dpaudit.training.building import untrained_copy
from dpaudit.training.clipping import CLIPPING_RULES, Noise
from dpaudit.training.devices import find_device
from dpaudit.training.fit import fit
from dpaudit.training.mechanisms import Mechanism, PoissonRecords
from dpaudit.training.plan import FitSpec
from dpaudit.training.spec import Compute


@dataclass(frozen=True)
class _Shared:
    # The user's own class cannot be sent to a worker, so there the factory is called instead.
    template: Classifier | ModelSpec
    public_weights: Mapping[str, Tensor] | None
    train: Rows
    scored: Rows
    mechanism: Mechanism
    compute: Compute


def reference_confidences(
    subject: Subject, train: Rows, scored: Rows, spec: MembershipSpec, distilled: bool = False
) -> np.ndarray:
    """Each reference model's confidence in each scored row, from the cache where possible.

    `distilled` models learn the target's probabilities in place of the labels.
    """
    mechanism = _imitating(subject, train) if distilled else _like_target(subject, train)
    seeds = [subject.stated.audit_seed * 1000 + 500 + index for index in range(spec.references)]
    identity = _identity(subject, train, scored, mechanism, distilled)
    keys = {seed: cache.cache_key("reference", identity, seed) for seed in seeds}
    found = {seed: entry["confidence"] for seed in seeds if (entry := cache.load(keys[seed]))}
    missing = [seed for seed in seeds if seed not in found]
    if distilled and missing:
        probabilities = predict(subject.model, train, subject.device).scores
        assert probabilities is not None
        train = train.relabelled(probabilities)
    shared = _Shared(_template(subject.model), subject.public_weights, train, scored, mechanism, subject.stated.compute)
    for index, outcome in execute(_train, shared, missing, spec.executor, "Training reference models"):
        if outcome.error:
            raise outcome.error
        cache.store(keys[missing[index]], {"confidence": outcome.value})
        found[missing[index]] = outcome.value
    return np.array([found[seed] for seed in seeds])


def _train(shared: _Shared, seed: int) -> np.ndarray:
    template = shared.template
    if isinstance(template, ModelSpec):
        template = build_classifier(template, call_factory(template.arch))
    model = untrained_copy(template, seed, shared.public_weights)
    fit(FitSpec(model, shared.train, shared.mechanism, shared.compute, seed))
    return predict(model, shared.scored, find_device(shared.compute.device)).confidence


def _template(model: Classifier) -> Classifier | ModelSpec:
    spec = model.spec
    return spec if is_factory(spec.arch) and not (spec.head_only or spec.folded) else model


def _on_fewer_rows(subject: Subject, train: Rows) -> Mechanism:
    """The target's mechanism without noise, making as many passes over each row."""
    target = subject.fit_spec().mechanism
    units = target.count_units(train)
    batch_size = min(target.recipe.batch_size, units)
    return replace(target, units=units).with_recipe(steps=target.steps_on(units), batch_size=batch_size)


def _like_target(subject: Subject, train: Rows) -> Mechanism:
    mechanism, privacy = _on_fewer_rows(subject, train), subject.privacy
    z, clip = privacy.noise_multiplier, privacy.max_grad_norm
    if z and clip and mechanism.recipe.lr:
        count_multiplier = CLIPPING_RULES[mechanism.recipe.clipping].count_multiplier(z)
        noise = Noise(multiplier=z, clip=clip, delta=privacy.delta or 1e-5, count_multiplier=count_multiplier)
        return replace(mechanism, noise=noise)
    if not privacy.is_non_private:
        notices.warn("references-not-private")
    return mechanism


def _imitating(subject: Subject, train: Rows) -> Mechanism:
    """An attacker needs no privacy to imitate the target."""
    recipe = _on_fewer_rows(subject, train).recipe
    lr = recipe.lr if subject.privacy.is_non_private else None
    return PoissonRecords(recipe.replace(lr=lr, batches=PoissonRecords.batches, freeze=0.0), len(train))


def _identity(subject: Subject, train: Rows, scored: Rows, mechanism: Mechanism, distilled: bool) -> dict[str, object]:
    """All that determines a reference model but its seed."""
    model = subject.model
    # Only a built-in network with fresh weights is fully described by its spec.
    is_generic = model.spec.is_builtin and not (distilled or model.spec.head_only or subject.public_weights)
    return {
        "rows": [cache.digest_of(rows.hashes(), rows.y) for rows in (train, scored)],
        "users": train.users and cache.digest_of(train.users.codes),
        "model": model.spec.to_dict(),
        "weights": None if is_generic else model.digest(),
        "code": cache.file_digest(factory_file(model.spec.arch)),
        "recipe": mechanism.recipe.to_dict(),
        "noise": mechanism.noise and mechanism.noise.to_dict(),
        "distilled": distilled,
    }
