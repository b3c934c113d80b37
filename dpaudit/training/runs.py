"""`run_many`: the one way to train several models. A caller says which runs, and what to measure of each.

@dataclass(frozen=True, kw_only=True)
class Seeded(Run):
    dataset: Dataset
    config: RunConfig

    def prepare(self) -> Prepared:
        return Prepared.of(Start(self.dataset, new_model(self.dataset, self.config)), self.config)

runs = [Seeded(dataset=dataset, config=config.with_options(seed=seed), measure=Measure()) for seed in range(3)]
outcomes = run_many(runs, config.runtime, "Training")
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from dpaudit.config.run import RunConfig, Runtime
from dpaudit.data.dataset import Dataset
from dpaudit.engine.devices import find_device, has_bfloat16
from dpaudit.models.classifier import ModelSpec, build_classifier
from dpaudit.models.model_files import call_factory, is_factory
from dpaudit.notices import Notice
from dpaudit.privacy.charging import Price, Spend, charge, collecting, open_tab, reserved
from dpaudit.training import cache
from dpaudit.training.executor import Outcome, execute
from dpaudit.training.fit import Fitted, fit
from dpaudit.training.plan import FitSpec, plan_fit
from dpaudit.training.start import Start

_WARNINGS = TypeAdapter(tuple[Notice, ...])
_SPENDS = TypeAdapter(list[Spend])


class Prepared(NamedTuple):
    """A plan that is ready to be trained, with the data and the config that its model is then measured by."""

    plan: FitSpec
    dataset: Dataset
    config: RunConfig

    @classmethod
    def of(cls, start: Start, config: RunConfig) -> "Prepared":
        """The run that `config` describes, from this start."""
        return cls(plan_fit(start, config), start.dataset, config)


@dataclass(frozen=True, kw_only=True)
class Run(ABC):
    """One model to train. A subclass's fields are all that determines it: they go to a worker, and make its key.

    `measure` is a module's function or a dataclass. It is called beside the trained model, and returns named arrays.
    """

    measure: Callable[[Prepared, Fitted], Any]
    is_charged: ClassVar[bool] = True  # To an account. Not on public rows, nor if it claims no privacy.

    @abstractmethod
    def prepare(self) -> Prepared:
        """Build the model and its plan."""

    def prices(self) -> list[Price]:
        """What an account holds for it beforehand. Its real cost is charged in any case, before its outcome is seen."""
        return []


class _Done(NamedTuple):
    """What a job hands back. A run that fails has spent something too."""

    value: Any
    error: BaseException | None
    spends: list[Spend]


def run_many(
    runs: Sequence[Run],
    runtime: Runtime,
    title: str,
    tolerated: type[Exception] | tuple[()] = (),
    cached: bool = True,
) -> list[Outcome]:
    """Train and measure each run, where `runtime` says. The outcomes are in order, and equal runs share one.

    Each run is kept in the cache as soon as it ends. An error of the `tolerated` type is that run's outcome, and is not
    kept; any other is raised at once. Runs that are not `cached` may measure anything that can be pickled.
    An account is charged for each private run once, whether it is trained now or comes from the cache.
    """
    keys: list[str] = []
    found: dict[str, Outcome] = {}
    missing: dict[str, Run] = {}
    known, precision = cache.Keys(), _precision_of(runtime)
    for position, run in enumerate(runs):
        key = f"run {position}"
        try:
            key = known.of((run, precision)) if cached else key
        except tolerated as error:  # A key may rest on the run's plan, which may not suit the data.
            found[key] = Outcome(error=error)
        keys.append(key)
        if key in found or key in missing:
            continue
        if cached and (loaded := _load(key)):
            found[key], spends = loaded
            for spend in spends:
                charge(spend)
        else:
            missing[key] = run
    # A worker is sent all runs at once, so that what they share is sent only once. A job is a run's key.
    jobs = list(missing)
    with reserved([price for run in missing.values() for price in run.prices()] if open_tab() else []):
        for index, job in execute(_train_and_measure, missing, jobs, runtime, title):
            value, failure, spends = job.value or _Done(None, job.error, [])
            for spend in spends:
                charge(spend)
            if failure and not isinstance(failure, tolerated):
                raise failure
            if cached and not failure:
                notes = {"warnings": _WARNINGS.dump_json(job.warnings), "spends": _SPENDS.dump_json(spends)}
                cache.store(jobs[index], value | {name: np.array(text) for name, text in notes.items()})
            found[jobs[index]] = Outcome(error=failure) if failure else Outcome(value, job.warnings)
    return [found[key] for key in keys]


def _precision_of(runtime: Runtime) -> str:
    """The precision changes the weights, so a key holds it. Without a GPU for bfloat16, `auto` is float32."""
    if runtime.precision != "auto" or runtime.scheduler or has_bfloat16(find_device(runtime.device)):
        return runtime.precision
    return "float32"


def _load(key: str) -> tuple[Outcome, list[Spend]] | None:
    entry = cache.load(key)
    if not entry:
        return None
    warnings = _WARNINGS.validate_json(entry.pop("warnings").item())
    spends = _SPENDS.validate_json(entry.pop("spends").item())
    return Outcome(entry, warnings, is_reused=True), spends


def _train_and_measure(runs: dict[str, Run], key: str) -> _Done:
    """A worker may not reach the account, so it only notes what is spent."""
    run, value, error = runs[key], None, None
    spends: list[Spend] = []
    try:
        with collecting(spends):
            prepared = run.prepare()
            plan = replace(prepared.plan, user_column=prepared.dataset.user_column)
            value = run.measure(prepared, fit(prepared.plan, on_start=lambda _: plan.charge("study")))
    except Exception as raised:  # `run_many` says which errors are tolerated.
        error = raised
    return _Done(value, error, spends if run.is_charged else [])


@dataclass(frozen=True)
class Template:
    """A trained model's plan, for runs that train fresh models like it. They are measured on the data's test rows."""

    plan: FitSpec
    dataset: Dataset
    config: RunConfig
    spec: ModelSpec
    network: tuple[str, str, str] | None  # Its layers, weights and code, unless `spec` says all of a fresh one.

    @classmethod
    def of(cls, plan: FitSpec, dataset: Dataset, config: RunConfig, code_key: str) -> "Template":
        """`code_key` tells the network's code from any other, where the architecture's name does not.

        A class from the user's file cannot be sent to a worker, so such a model is left out and built there. So is a
        fine-tuned transformer, whose fresh copies need only its base.
        """
        model, spec = plan.model, plan.model.spec
        is_generic = spec.is_builtin and not (spec.head_only or plan.public_weights)
        network = None if is_generic else (repr(model.net), model.digest(), code_key)
        if (is_factory(spec.arch) and not (spec.head_only or spec.folded)) or (
            spec.pretrained and spec.pretrained.tune
        ):
            plan = replace(plan, model=None)  # type: ignore[arg-type]
        return cls(plan, dataset, config, spec, network)

    def derive(self, change: Callable[[FitSpec], FitSpec]) -> Prepared:
        """A run whose plan `change` makes from this one. It must give a fresh model."""
        plan = self.plan
        if plan.model is None:
            net = None if self.spec.pretrained else call_factory(self.spec.arch)
            plan = replace(plan, model=build_classifier(self.spec, net))
        return Prepared(change(plan), self.dataset, self.config)

    def identity(self) -> list[Any]:
        """For the cache: what a fresh model is made from, and what it is measured on."""
        plan, config = self.plan, self.config
        code = RunConfig(code=plan.code).with_options(arch=self.spec.arch)
        model = [self.spec, self.network, plan.public_weights, code]
        measured_on = [self.dataset.test, self.dataset.layout, config.audit_seed, config.data.split_seed]
        return [plan.rows, plan.mechanism, model, measured_on]
