"""Reference models: trained like the target, on rows that exclude every record under attack."""

from dataclasses import replace

import numpy as np

from dpaudit import notices
from dpaudit.audits.membership.spec import MembershipSpec
from dpaudit.data.dataset import Rows
from dpaudit.evaluation.predict import predict
from dpaudit.runs import cache
from dpaudit.runs.executor import execute_cached
from dpaudit.subject.portable import PortablePlan, identity_of
from dpaudit.subject.subject import Subject
from dpaudit.training.devices import find_device
from dpaudit.training.fit import fit
from dpaudit.training.mechanisms import Mechanism, PoissonRecords
from dpaudit.training.spec import OwnCode


def reference_confidences(
    subject: Subject, train: Rows, scored: Rows, spec: MembershipSpec, distilled: bool = False
) -> np.ndarray:
    """Each reference model's confidence in each scored row, from the cache where possible.

    `distilled` models learn the target's probabilities in place of the labels.
    """
    mechanism = _imitating(subject, train) if distilled else _like_target(subject, train)
    if distilled:
        probabilities = predict(subject.model, train, subject.device).scores
        assert probabilities is not None
        train = train.relabelled(probabilities)
    plan = replace(subject.fit_spec(), rows=train, mechanism=mechanism)
    if distilled:
        plan = replace(plan, code=OwnCode(optimizer=plan.code.optimizer))
    identity = [identity_of(plan), cache.digest_of(scored.hashes(), scored.y)]
    seeds = [subject.stated.audit_seed * 1000 + 500 + index for index in range(spec.references)]
    jobs = {cache.cache_key("reference", identity, seed): seed for seed in seeds}
    entries = execute_cached(_train, (PortablePlan.of(plan), scored), jobs, spec.executor, "Training reference models")
    return np.array([entry["confidence"] for entry in entries])


def _train(shared: tuple[PortablePlan, Rows], seed: int) -> cache.Entry:
    template, scored = shared[0].opened(), shared[1]
    plan = template.afresh(template.mechanism, seed)
    fit(plan)
    return {"confidence": predict(plan.model, scored, find_device(plan.compute.device)).confidence}


def _on_fewer_rows(subject: Subject, train: Rows) -> Mechanism:
    """The target's mechanism without noise, making as many passes over each row."""
    target = subject.fit_spec().mechanism
    units = target.count_units(train)
    batch_size = min(target.recipe.batch_size, units)
    return replace(target, units=units).with_recipe(steps=target.steps_on(units), batch_size=batch_size)


def _like_target(subject: Subject, train: Rows) -> Mechanism:
    mechanism = _on_fewer_rows(subject, train)
    if subject.stated.code.trainer:
        return mechanism
    if private := subject.with_its_noise(mechanism):
        return private
    if not subject.privacy.is_non_private:
        notices.warn("references-not-private")
    return mechanism


def _imitating(subject: Subject, train: Rows) -> Mechanism:
    """An attacker needs no privacy to imitate the target."""
    recipe = _on_fewer_rows(subject, train).recipe
    lr = recipe.lr if subject.privacy.is_non_private else None
    return PoissonRecords(
        recipe.replace(
            lr=lr, batches=PoissonRecords.batches, freeze=0.0, balance=False, class_weight={}, adversarial=0.0
        ),
        len(train),
    )
