"""Where a run starts: its data, and a new model or the one that --init names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from dpaudit import notices
from dpaudit.config.run import RunConfig
from dpaudit.data.dataset import Dataset, Layout, Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.loading import training_dataset
from dpaudit.data.provenance import was_split_by_position
from dpaudit.data.survey import Survey
from dpaudit.engine.devices import torch_seeded
from dpaudit.engine.loop_state import LoopState
from dpaudit.engine.mechanism import DEFAULT_EPSILON
from dpaudit.errors import InputError
from dpaudit.models.backbones import fold_batch_norm
from dpaudit.models.classifier import Classifier, build_classifier, output_layers
from dpaudit.models.hub import RECORD
from dpaudit.models.model_files import ModelFile, is_factory, open_model_file
from dpaudit.privacy.accounting import spent
from dpaudit.privacy.charging import Price, expect
from dpaudit.privacy.ledger import Budget, Entries, spent_by
from dpaudit.privacy.randomness import Randomness, keyed
from dpaudit.privacy.statement import default_delta, foreign_privacy, history_behind, refuse_accountant
from dpaudit.tasks import task_of
from dpaudit.tasks.classes import declared_classes
from dpaudit.training.building import new_model, numbered_classes
from dpaudit.training.checkpoint import Stored, is_ours, restore
from dpaudit.training.defaults import rough_schedule
from dpaudit.training.header import read_header
from dpaudit.training.mechanisms import MECHANISMS
from dpaudit.training.stages import Inheritance, Stage, inherit, spent_by_stages
from dpaudit.training.tuning import text_alone, tunes_on_text


class Donor(NamedTuple):
    """A model's weights and classes. Unlike a user's own class, these can be sent to any worker."""

    weights: dict[str, Tensor]
    classes: list[str]

    @classmethod
    def of(cls, model: Classifier) -> "Donor":
        """What `model` has to give."""
        return cls({key: value.cpu() for key, value in model.net.state_dict().items()}, model.spec.layout.classes)

    def give_to(self, model: Classifier) -> None:
        """If the donor learnt other classes, the last layer keeps its own fresh weights."""
        weights = dict(self.weights)
        if self.classes != model.spec.layout.classes:
            heads = [name for name, layer in model.net.named_modules() if layer in output_layers(model.net)]
            own = model.net.state_dict()
            weights |= {key: value for key, value in own.items() if key.rpartition(".")[0] in heads}
        model.net.load_state_dict(weights)


_LEAST_LEFT = 0.04  # Of μ². With less, a new stage would have over five times the noise of a whole run.
_LEAST_SURVEYED_EPSILON = 1.0  # Under --sigma. With less, few classes could be named.
_SURVEY_OF_LEAST = 0.5  # The ε that a survey takes of that, at most.


def _delta(config: RunConfig, units: int | None) -> float:
    return config.privacy.delta or default_delta(units or 1)


def budget_of(config: RunConfig, earlier: Entries, units: int | None) -> Budget:
    """That of the target ε, less what `earlier` stages spent. `units` is None until they are counted."""
    delta = _delta(config, units)
    replaces = MECHANISMS[config.mechanism].replaces
    budget = Budget(config.privacy.epsilon or DEFAULT_EPSILON, delta, replaces, earlier, config.is_charged)
    if earlier and budget.mu**2 < _LEAST_LEFT * budget.whole_mu**2:
        raise InputError(
            f"Earlier training has spent ε = {spent_by(earlier, delta).epsilon:.3g} already, which leaves too little "
            f"of ε = {budget.epsilon:.4g} to learn from. Raise --epsilon, which is for all stages together. If that "
            "training saw none of these people, say so with --other-people."
        )
    return budget


def budget_on_top(config: RunConfig, epsilon: float, units: int | None) -> Budget:
    """For a run that names its noise: queries take their usual shares of `epsilon`, on top of what its steps cost."""
    replaces = MECHANISMS[config.mechanism].replaces
    return Budget(max(epsilon, 1e-6), _delta(config, units), replaces, is_charged=config.is_charged)


def survey_for(config: RunConfig, earlier: Entries, has_columns: bool) -> Survey | None:
    """What learns the data's shape within ε. None if the run may read it exactly."""
    if not config.learns_preprocessing:
        return None

    def budget_for(units: int | None) -> Budget:
        if config.privacy.sigma is None:
            return budget_of(config, earlier, units)
        if units is None or MECHANISMS[config.mechanism].replaces:  # No cost of the steps is known to go by.
            return budget_on_top(config, DEFAULT_EPSILON, units)
        # The model is not known yet, and with it the usual recipe.
        sample_rate, steps = rough_schedule(config.training, units, has_columns)
        epsilon = spent(((config.privacy.sigma, sample_rate, steps),), _delta(config, units)).epsilon
        expect(Price(max(epsilon, _SURVEY_OF_LEAST), _delta(config, units)))
        return budget_on_top(config, max(epsilon, _LEAST_SURVEYED_EPSILON), units)

    return Survey(budget_for, keyed(seed_for_queries(config), "survey"), config.privacy.records)


@dataclass(frozen=True)
class Start:
    """A model before this run, with the data to train it on."""

    dataset: Dataset
    model: Classifier
    inherited: Inheritance = field(default_factory=Inheritance)
    is_pretrained: bool = False

    @property
    def is_public(self) -> bool:
        """Whether a twin begins from these weights too. It does not if they hold the noise of these rows."""
        spec = self.model.spec
        is_given = self.is_pretrained or spec.arch == "custom"  # A module has no factory to make it again.
        return spec.backbone is not None or (is_given and not self.inherited.steps_on_these_rows)


def starting_point(source: Source, config: RunConfig, net: nn.Module | None = None, accountant: Any = None) -> Start:
    """The start that `config` describes. `net` is a network of the user's own, which is copied.

    `accountant` is Opacus's or a `PrivateLoop`, and says how `net` or the --init model was trained.
    """
    if net is not None and not isinstance(net, nn.Module):
        raise InputError("The model to train must be a torch.nn.Module. To go on from a file, pass it as `init=`.")
    if net is not None and (config.model.init or config.model.backbone or config.model.arch):
        raise InputError("The module is the model to train, so leave out `init=`, `backbone=` and `arch=`.")
    if config.model.init:
        return _from_file(config.model.init, source, config, accountant)
    if config.model.backbone and os.path.isfile(os.path.join(config.model.backbone, RECORD)):
        notices.warn("backbone-exported", model=config.model.backbone)
    stages = list(net.stages) if isinstance(net, Classifier) else []
    if stages:
        refuse_accountant(accountant)
    elif accountant is not None:
        stages = [_earlier_stage(net, {}, accountant, config)]
    dataset = surveyed_dataset(source, config, stages, net=net)
    model = new_model(dataset, config, net)
    if accountant is not None or isinstance(net, Classifier):  # It has been trained, so it knows its units.
        model = build_classifier(model.spec.in_own_units(), model.net)
    return Start(dataset, model, _inherited(stages, dataset, config))


def surveyed_dataset(
    source: Source,
    config: RunConfig,
    stages: Sequence[Stage] = (),
    layout: Layout | None = None,
    net: nn.Module | None = None,
) -> Dataset:
    """The data to train on after these `stages`. A private run learns its shape with noise."""
    MECHANISMS[config.mechanism].check(config)
    task = task_of(config.data)
    about_classes = {
        "--balance": config.training.balance,
        "--class-weight": config.training.class_weight,
        "--hidden-state": config.privacy.hidden_state,
    }
    for flag in filter(about_classes.get, about_classes):
        task.require_classes(flag)
    if config.training.adversarial:
        task.require_label("--adversarial")
    if config.code.loss is not None or config.code.trainer:
        task.require_label("A loss or trainer of your own")
    survey = survey_for(config, spent_by_stages(stages, config.privacy.other_people), kind_of(source).has_columns)
    if (
        survey and task.has_classes and not (source.is_standard or declared_classes(config.data))
    ):  # Only then are the classes learnt.
        survey.expected_classes = layout.classes if layout else numbered_classes(source, config, net)
    is_text_alone = layout is None and tunes_on_text(config) and kind_of(source).has_columns
    return training_dataset(source, text_alone(source, config.data) if is_text_alone else config.data, layout, survey)


def _inherited(stages: Sequence[Stage], dataset: Dataset, config: RunConfig) -> Inheritance:
    return inherit(stages, dataset, MECHANISMS[config.mechanism].unit, config.is_private, config.privacy.other_people)


def _earlier_stage(net: nn.Module | None, extras: Mapping[str, Any], accountant: Any, config: RunConfig) -> Stage:
    """The training that `accountant` tells of, or the `extras` of a model file."""
    if loop := LoopState.of(accountant):
        history_behind(extras, loop.header.privacy.history)  # It refuses a file that tells of other training.
        return Stage.foreign(loop.privacy_of(net))
    history = history_behind(extras, accountant)
    with notices.ignored():  # That δ is assumed means nothing here: the run has its own.
        return Stage.foreign(foreign_privacy(history, config.privacy.delta))


def _from_file(path: str, source: Source, config: RunConfig, accountant: Any) -> Start:
    MECHANISMS[config.mechanism].check(config)
    choice = config.model
    file = open_model_file(path, choice.trust)
    has_base = is_ours(file) and read_header(file.extras["dpaudit"], path).model.pretrained is not None
    if (choice.backbone and not has_base) or choice.initialisation:
        raise InputError("--init gives the first weights, so it cannot go with --backbone or --initialisation.")
    if (choice.tune == "lora" or choice.rank) and not has_base:
        raise InputError("LoRA adapts a base model. Name one with --backbone, in place of --init.")
    if is_ours(file):
        refuse_accountant(accountant)
        stored = restore(file, path, choice.arch, choice.trust, choice.backbone)
        dataset, model = _from_ours(stored, source, config)
        stages = stored.stages()
    else:
        stages = [_earlier_stage(None, file.extras, accountant, config)]
        dataset = surveyed_dataset(source, config, stages)
        model = _from_foreign(file, path, dataset, config)
    return Start(dataset, model, _inherited(stages, dataset, config), is_pretrained=True)


def _from_ours(stored: Stored, source: Source, config: RunConfig) -> tuple[Dataset, Classifier]:
    """The stored model's preprocessing is kept, since its weights mean nothing without it."""
    spec, choice = stored.model.spec, config.model
    if spec.personal:
        raise InputError(f"The --init model is a {spec.arch} with personal heads, which cannot be trained further.")
    if choice.arch not in (None, spec.arch) and not is_factory(choice.arch):
        raise InputError(f"The --init model is a {spec.arch}, which cannot change. Leave out --arch.")
    if (base := spec.pretrained) and (choice.tune not in (None, base.tune) or choice.rank not in (None, base.rank)):
        raise InputError("The --init model goes on training the weights that it trained. Leave out --tune and --rank.")
    if stored.provenance and was_split_by_position(stored.provenance, spec.layout, source, config.data):
        config = config.with_options(by_position=True)  # Or the model's own training rows would be among the test rows.
    dataset = surveyed_dataset(source, config, stored.stages(), spec.layout)
    layout = dataset.layout
    if layout.classes != spec.layout.classes and not spec.is_builtin:
        raise InputError("The data has other classes than the --init model, whose own architecture fixes them.")
    spec = spec.with_optional(shift=None)
    spec = spec.replace(layout=layout, head_only=choice.tune == "head" if choice.tune else spec.head_only)
    with torch_seeded(Randomness(config.seed).torch_seed):
        if spec.is_builtin:
            model = build_classifier(spec)
            Donor.of(stored.model).give_to(model)
        else:
            net = fold_batch_norm(stored.model.net).requires_grad_()
            model = build_classifier(spec.replace(folded=True), net)
    return dataset, model


def _from_foreign(file: ModelFile, path: str, dataset: Dataset, config: RunConfig) -> Classifier:
    choice = config.model
    wrapped = new_model(dataset, config, file.network(path, choice.arch))
    arch = choice.arch if is_factory(choice.arch) else "custom"
    spec = wrapped.spec.in_own_units().replace(arch=arch, folded=True, head_only=choice.tune == "head")
    return build_classifier(spec, fold_batch_norm(wrapped.net))


def seed_for_queries(config: RunConfig) -> int | None:
    """What keys the noise of the queries before training."""
    return keyed(config.seed, "queries") if config.query_key is None else config.query_key
