"""Training a subject's recipe again: as it was, with clipping alone, or without privacy."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from dpaudit.data.dataset import Rows
from dpaudit.errors import DivergedError, InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.predict import predict
from dpaudit.runs import cache
from dpaudit.runs.executor import ExecutorSpec, execute_cached
from dpaudit.subject.portable import PortablePlan, identity_of
from dpaudit.subject.subject import Subject
from dpaudit.training.defaults import DEFAULT_EPSILON
from dpaudit.training.devices import find_device
from dpaudit.training.fit import fit
from dpaudit.training.mechanisms import Mechanism
from dpaudit.training.plan import FitSpec

_SCORED_TRAINING_ROWS = 4000


@dataclass(frozen=True)
class Rerun:
    """One more run. `stride` multiplies the learning rate of a clipped one."""

    arm: Literal["private", "clipped", "twin"]
    repeat: int
    stride: float = 1.0
    twin_lr: float | None = None


class Retrained(NamedTuple):
    """A run's table on the test rows, its learning rate, and its mean accuracy over the classes in training."""

    examples: Examples
    lr: float
    training_accuracy: float


@dataclass(frozen=True)
class _Shared:
    plan: PortablePlan
    test: Rows
    epsilon: float
    first_seed: int


def retrain(subject: Subject, reruns: Sequence[Rerun], executor: ExecutorSpec, title: str) -> list[Retrained | None]:
    """Each run in order, from the cache where possible. One with a longer stride is None if it diverged."""
    plan = subject.fit_spec()
    if any(rerun.arm != "twin" for rerun in reruns) and not subject.privacy.is_non_private:
        plan = replace(plan, mechanism=_as_trained(subject, plan))
    test = subject.dataset.test
    epsilon = subject.privacy.epsilon or DEFAULT_EPSILON
    shared = _Shared(PortablePlan.of(plan), test, epsilon, subject.stated.audit_seed * 1000 + 100)
    identity = [identity_of(plan), cache.digest_of(test.hashes(), test.y), shared.first_seed, epsilon]
    jobs = {cache.cache_key("rerun", identity, asdict(rerun)): rerun for rerun in reruns}
    entries = execute_cached(_run, shared, jobs, executor, title)
    return [_retrained(entry, subject.examples) if "prediction" in entry else None for entry in entries]


def _as_trained(subject: Subject, plan: FitSpec) -> Mechanism:
    if len(subject.privacy.stages or ()) > 1 and subject.public_weights is None:
        raise InputError("The model was trained privately in several stages, so no one recipe can repeat it.")
    mechanism = subject.with_its_noise(plan.mechanism)
    if mechanism is None:
        raise InputError("Training this model again needs its noise and its steps. State --sigma, --clip and --lr.")
    return mechanism


def rerun_plan(plan: FitSpec, rerun: Rerun, seed: int, epsilon: float) -> FitSpec:
    """The plan of one arm. Without noise in the steps, there is none in the preprocessing either."""
    mechanism, noise = plan.mechanism, plan.mechanism.noise
    if rerun.arm == "twin":
        return plan.twin(seed, rerun.twin_lr)
    if noise is None:
        return plan.exactly_prepared(mechanism, seed)
    if rerun.arm == "private":
        return plan.privately_prepared(mechanism, seed, epsilon)
    assert plan.recipe.lr is not None
    silent = noise.replace(multiplier=0.0, count_multiplier=noise.count_multiplier and 0.0)
    return plan.exactly_prepared(replace(mechanism, noise=silent).with_recipe(lr=rerun.stride * plan.recipe.lr), seed)


def _run(shared: _Shared, rerun: Rerun) -> cache.Entry:
    plan = rerun_plan(shared.plan.opened(), rerun, shared.first_seed + rerun.repeat, shared.epsilon)
    try:
        fitted = fit(plan)
    except DivergedError:
        if rerun.stride == 1:
            raise
        return {"diverged": np.array(True)}
    device = find_device(plan.compute.device)
    tested = predict(plan.model, shared.test, device)
    sample = plan.rows.take(np.unique(np.linspace(0, len(plan.rows) - 1, _SCORED_TRAINING_ROWS).astype(int)))
    rows = np.bincount(sample.y)
    hits = np.bincount(sample.y, predict(plan.model, sample, device).correct)
    assert tested.loss is not None and tested.scores is not None
    return {
        "prediction": tested.prediction,
        "loss": tested.loss,
        "scores": tested.scores,
        "lr": np.array(fitted.recipe.lr),
        "training_accuracy": np.array((hits[rows > 0] / rows[rows > 0]).mean()),
    }


def _retrained(entry: cache.Entry, like: Examples) -> Retrained:
    table = Examples(
        like.classes, like.label, like.groups, entry["prediction"], entry["loss"], entry["scores"], like.users
    )
    return Retrained(table, float(entry["lr"]), float(entry["training_accuracy"]))
