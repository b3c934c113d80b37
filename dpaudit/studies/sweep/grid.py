"""From a sweep's `grid` and `methods` to its points, and from each point to its runs."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dpaudit import notices
from dpaudit.config.commands import AttackOptions, MembershipOptions, PublicOptions
from dpaudit.config.files import normal_key
from dpaudit.config.run import (
    DataOptions,
    ModelConfig,
    PrivacyConfig,
    RecipeOptions,
    RemedyOptions,
    RunConfig,
    TrainingConfig,
)
from dpaudit.config.settings import Settings, build_settings, refuse_code, without_rivals
from dpaudit.data.dataset import Dataset, Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.loading import load_source, training_dataset
from dpaudit.errors import InputError, suggest
from dpaudit.files import check_outputs
from dpaudit.privacy.charging import Price, open_tab
from dpaudit.studies.measuring import Measure
from dpaudit.studies.public_data import pretrain, shifted, split_public, start_from_donor
from dpaudit.tasks import task_of
from dpaudit.training.building import new_model
from dpaudit.training.plan import as_if_chosen, schedule_fit
from dpaudit.training.price import prices_of
from dpaudit.training.runs import Prepared, Run
from dpaudit.training.start import Donor, Start, starting_point

MAX_RUNS = 10_000
TWIN = "twin"  # The name of that run.
# The options that decide what a run computes.
RUN_OPTIONS = (
    *(
        name
        for group in (DataOptions, ModelConfig, PrivacyConfig, RecipeOptions, RemedyOptions, AttackOptions)
        for name in group.model_fields
        if name != "trust"
    ),
    *("precision", "engine", "chunk_size", "public_data", "public_fraction", "shift", "shift_kind", "twin_lr"),
)


class GridPoint(NamedTuple):
    """One combination of settings. `label` holds those that vary, and `runs` each seed and any twin, by name."""

    label: dict[str, str]
    dataset: Dataset
    runs: dict[str, Run]


def grid_points(settings: Settings, seeds: int, learns_classes: bool = False) -> list[GridPoint]:
    """Every point of the sweep. Each distinct data set is read once.

    A run that `learns_classes` names them within its ε, and so is refused where `train` would be.
    """
    expanded = _expand(settings, seeds)
    for _, own in expanded:
        check_outputs(settings.report, own.inputs_read())
        if len(own.shift) > 1:
            raise InputError("A sweep's run takes one shift. List several under `grid`.")
    if tab := open_tab():
        prices = [price for _, own in expanded for price in prices_of(own.run_config(), "study")]
        tab.require_room(prices * seeds, may_be_cached=True)
    keeps_sources = learns_classes or any(own.init for _, own in expanded)
    # If any point needs public rows, all give them up, so that they train on the same private ones.
    sets_public_aside = any(own.shift for _, own in expanded)
    loaded: dict[str, _Data] = {}
    points = []
    for label, own in expanded:
        config = own.run_config().with_options(workers=1, scheduler=None)  # A run has no workers of its own.
        if "attack" in settings.audits:
            task_of(config.data).require_label("--audits attack")
        if "fnr" in settings.audits:
            task_of(config.data).require_classes("--audits fnr")
        name = config.data.model_dump_json()
        if name not in loaded:
            source = load_source(config.data)
            is_kept = keeps_sources or kind_of(source).has_columns
            loaded[name] = _Data(training_dataset(source, config.data), source if is_kept else None, learns_classes)
        data = replace(loaded[name], public=own.section(PublicOptions) if sets_public_aside else None)
        measure = Measure(
            privacy=True,
            base=True,
            fnr="fnr" in settings.audits,
            membership=own.section(MembershipOptions) if "membership" in settings.audits else None,
            attack=own.section(AttackOptions) if "attack" in settings.audits else None,
        )
        runs: dict[str, Run] = {
            f"seed {repeat}": Repeat(data=data, config=config, repeat=repeat, measure=measure)
            for repeat in range(seeds)
        }
        if "twin" in settings.audits and config.is_private:
            runs[TWIN] = _Twin(data=data, config=config, lr=own.twin_lr, measure=Measure())
        points.append(GridPoint(label, data.dataset, runs))
    return points


@dataclass(frozen=True)
class _Data:
    """A point's rows. With `public`, some are set aside to pre-train on, or other data is named for that."""

    dataset: Dataset
    source: Source | None = field(compare=False)  # For --init and tables, where each run encodes the rows its own way.
    learns_classes: bool
    public: PublicOptions | None = None

    def start(self, config: RunConfig, donor_from: Callable[[Dataset, RunConfig], Donor] = pretrain) -> Start:
        if self.source and config.model.init:
            return starting_point(self.source, config)
        if self.public is None:
            if self.learns_classes and (start := self._as_in_train(config)):
                return start
            if self.source and kind_of(self.source).has_columns:
                # All runs are scored on the same rows, so they need the same classes. No model leaves a sweep.
                return starting_point(self.source, config.with_options(classes=self.dataset.layout.classes))
            return Start(self.dataset, new_model(self.dataset, config))
        private, public = split_public(self.dataset, config.data, self.public)
        donor = None
        if self.public.shift:
            rows = shifted(public.train, public.layout, self.public.shift[0], self.public, config.data)
            donor = donor_from(replace(public, train=rows), config)
        return start_from_donor(private, donor, config)

    def _as_in_train(self, config: RunConfig) -> Start | None:
        """None if that leaves out the rows of a rare class, since all runs are scored on the same rows."""
        assert self.source is not None
        start = starting_point(self.source, config)
        own, shared = start.dataset, self.dataset
        if len(own.layout.classes) != len(shared.layout.classes) or not np.array_equal(own.test.y, shared.test.y):
            return None
        if kind_of(self.source).has_columns or own.layout.shape != shared.layout.shape:
            return start
        return replace(start, dataset=replace(own, train=shared.train, test=shared.test))  # They keep costly features.


@dataclass(frozen=True, kw_only=True)
class Repeat(Run):
    """One of a point's seeds."""

    data: _Data
    config: RunConfig
    repeat: int
    measure: Measure

    def prepare(self) -> Prepared:
        config = self.config.for_repeat(self.repeat)
        if not config.is_private and config.privacy.preprocessing != "data":
            # Points must differ in nothing but their settings.
            config = replace(config, encodes_as_if_private=self.data.public is None)
        return Prepared.of(self.data.start(config), config)

    def prices(self) -> list[Price]:
        return prices_of(self.config, "study")


@dataclass(frozen=True, kw_only=True)
class _Twin(Run):
    data: _Data
    config: RunConfig
    lr: float | None

    def prepare(self, donor_from: Callable[[Dataset, RunConfig], Donor] = pretrain) -> Prepared:
        seed = self.config.audit_seed
        config = replace(self.config, seed=seed)
        start = self.data.start(config, donor_from)
        plan = as_if_chosen(schedule_fit(start, config), config)
        return Prepared(plan.twin(seed, self.lr), start.dataset, config)

    def identity(self) -> list[Any]:
        """Its plan stands for the privacy and training options, so points that differ only in privacy share a twin."""
        with notices.ignored():
            plan, _, config = self.prepare(_untrained_donor)
        rest = replace(config, privacy=PrivacyConfig(), training=TrainingConfig())
        return [self.data, rest, plan.model.spec, plan.recipe, self.measure]


def _untrained_donor(public: Dataset, config: RunConfig) -> Donor:
    """Enough to plan a twin with, since its plan does not depend on the values of the weights."""
    return Donor.of(new_model(public, config.with_options(tune=None, preprocessing="data")))


def _expand(settings: Settings, seeds: int) -> list[tuple[dict[str, str], Settings]]:
    """Each combination, as its label and its full settings."""
    axes: list[list[tuple[dict[str, str], dict[str, Any]]]] = []
    if settings.methods:
        axes.append([({"method": name}, changes or {}) for name, changes in settings.methods.items()])
    for key, values in settings.grid.items():
        if not values:
            raise InputError(f"The grid's {key!r} has no values. List some.")
        axes.append([({normal_key(key): _label(value)}, {key: value}) for value in values])
    if not axes:
        raise InputError(
            "Without --data, for which it would choose ε, a sweep needs `grid` or `methods` in a config, "
            "as in `grid: {epsilon: [1, 3, 8]}`."
        )
    if (runs := seeds * math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"The sweep has {runs:,} runs; the limit is {MAX_RUNS:,}. Use fewer values or seeds.")
    base = settings.model_dump(exclude_unset=True, by_alias=True, exclude={"grid", "methods"})
    points = []
    for combination in itertools.product(*axes):
        label: dict[str, str] = {}
        options = base
        for names, changes in combination:
            changes = _checked(changes, settings)
            label |= names
            options = without_rivals(options, changes) | changes
        try:
            points.append((label, build_settings(options).holding(settings.objects)))
        except InputError as error:
            raise InputError(f"In the sweep at {describe(label)}: {error}") from None
    return points


def describe(settings: dict[str, str]) -> str:
    """A point's settings in words, such as `averaging, epsilon 3`."""
    return ", ".join(value if key == "method" else f"{key} {value}" for key, value in settings.items())


def _label(value: Any) -> str:
    return "none" if value is None else str(value)


def _checked(changes: dict[str, Any], settings: Settings) -> dict[str, Any]:
    changes = {normal_key(key): value for key, value in changes.items()}
    refuse_code(changes, "The sweep", settings.trust)
    for key, value in list(changes.items()):
        if key not in RUN_OPTIONS:
            raise InputError(f"A sweep cannot vary {key!r}. {suggest(key, RUN_OPTIONS)}")
        if key in ("epsilon", "sigma") and _label(value).lower() in ("none", "inf", ".inf"):
            del changes[key]
            changes["no_privacy"] = True
        elif key == "shift" and _label(value).lower() in ("none", "scratch"):
            changes[key] = []
    return changes
