"""Where a run starts: its data, and a new model or the one that --init names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dpaudit import notices
from dpaudit.data.assemble import training_dataset
from dpaudit.data.dataset import Dataset, Layout, Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.provenance import was_split_by_position
from dpaudit.data.spec import DataSpec
from dpaudit.data.table_source import declared_classes
from dpaudit.errors import InputError
from dpaudit.models.backbones import fold_batch_norm
from dpaudit.models.classifier import Classifier, build_classifier
from dpaudit.models.factory import is_factory
from dpaudit.models.model_files import ModelFile, open_model_file
from dpaudit.privacy.foreign import foreign_privacy, history_behind, read_history, refuse_accountant
from dpaudit.privacy.history import History
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.budget import survey_for
from dpaudit.training.building import new_model, numbered_classes
from dpaudit.training.checkpoint import Stored, is_ours, restore
from dpaudit.training.devices import torch_seeded
from dpaudit.training.mechanisms import MECHANISMS
from dpaudit.training.spec import TrainingSpec
from dpaudit.training.stages import Inheritance, Stage, inherit, spent_by_stages
from dpaudit.training.transfer import Donor


@dataclass(frozen=True)
class Start:
    """A model before this run, with the data to train it on."""

    dataset: Dataset
    model: Classifier
    inherited: Inheritance = field(default_factory=Inheritance)
    is_pretrained: bool = False

    @property
    def is_public(self) -> bool:
        """Whether a twin begins from these weights too. It does not if they bear the noise of these rows."""
        spec = self.model.spec
        is_given = self.is_pretrained or spec.arch == "custom"  # A module has no factory to make it again.
        return spec.backbone is not None or (is_given and not self.inherited.steps_on_these_rows)


def starting_point(
    source: Source, data: DataSpec, asked: TrainingSpec, net: nn.Module | None = None, accountant: Any = None
) -> Start:
    """The start that `asked` describes. `net` is a network of the user's own, which is copied.

    `accountant` is Opacus's, and says how `net` or the --init model was trained.
    """
    if net is not None and not isinstance(net, nn.Module):
        raise InputError("The model to train must be a torch.nn.Module. To go on from a file, pass it as `init=`.")
    if net is not None and (asked.model.init or asked.model.backbone or asked.model.arch):
        raise InputError("The module is the model to train, so leave out `init=`, `backbone=` and `arch=`.")
    if asked.model.init:
        return _from_file(asked.model.init, source, data, asked, accountant)
    stages = list(net.stages) if isinstance(net, Classifier) else []
    if stages:
        refuse_accountant(accountant)
    elif accountant is not None:
        stages = [_foreign_stage(read_history(accountant), asked)]
    dataset = surveyed_dataset(source, data, asked, stages, net=net)
    inherited = _inherited(stages, dataset, asked)
    return Start(dataset, new_model(dataset, asked, net), inherited)


def surveyed_dataset(
    source: Source,
    data: DataSpec,
    asked: TrainingSpec,
    stages: Sequence[Stage] = (),
    layout: Layout | None = None,
    net: nn.Module | None = None,
) -> Dataset:
    """The data to train on after these `stages`. A private run learns its shape with noise."""
    MECHANISMS[asked.mechanism].check(asked)
    survey = survey_for(asked, spent_by_stages(stages, asked.other_people), kind_of(source).has_columns)
    if survey and not (source.is_standard or declared_classes(data)):  # Only then are the classes learnt.
        survey.expected_classes = layout.classes if layout else numbered_classes(source, asked, net)
    return training_dataset(source, data, layout, survey)


def _inherited(stages: Sequence[Stage], dataset: Dataset, asked: TrainingSpec) -> Inheritance:
    return inherit(stages, dataset, MECHANISMS[asked.mechanism].unit, asked.is_private, asked.other_people)


def _foreign_stage(history: History, asked: TrainingSpec) -> Stage:
    with notices.ignored():  # That δ is assumed means nothing here: the run has its own.
        return Stage.foreign(foreign_privacy(history, asked.target.delta))


def _from_file(path: str, source: Source, data: DataSpec, asked: TrainingSpec, accountant: Any) -> Start:
    MECHANISMS[asked.mechanism].check(asked)
    if asked.model.backbone or asked.model.initialisation:
        raise InputError("--init gives the first weights, so it cannot go with --backbone or --initialisation.")
    file = open_model_file(path, asked.model.trust)
    if is_ours(file):
        refuse_accountant(accountant)
        stored = restore(file, path, asked.model.arch, asked.model.trust)
        dataset, model = _from_ours(stored, source, data, asked)
        stages = stored.stages()
    else:
        stages = [_foreign_stage(history_behind(file.extras, accountant), asked)]
        dataset = surveyed_dataset(source, data, asked, stages)
        model = _from_foreign(file, path, dataset, asked)
    return Start(dataset, model, _inherited(stages, dataset, asked), is_pretrained=True)


def _from_ours(stored: Stored, source: Source, data: DataSpec, asked: TrainingSpec) -> tuple[Dataset, Classifier]:
    """The stored model's preprocessing is kept, since its weights mean nothing without it."""
    spec, choice = stored.model.spec, asked.model
    if spec.personal:
        raise InputError(f"The --init model is a {spec.arch} with personal heads, which cannot be trained further.")
    if choice.arch not in (None, spec.arch) and not is_factory(choice.arch):
        raise InputError(f"The --init model is a {spec.arch}, which cannot change. Leave out --arch.")
    if stored.provenance and was_split_by_position(stored.provenance, spec.layout, source, data):
        data = data.replace(by_position=True)  # Or the model's own training rows would be among the test rows.
    dataset = surveyed_dataset(source, data, asked, stored.stages(), spec.layout)
    layout = dataset.layout
    if layout.classes != spec.layout.classes and not spec.is_builtin:
        raise InputError("The data has other classes than the --init model, whose own architecture fixes them.")
    spec = spec.with_optional(shift=None)
    spec = spec.replace(layout=layout, head_only=choice.tune == "head" if choice.tune else spec.head_only)
    with torch_seeded(Randomness(asked.seed).torch_seed):
        if spec.is_builtin:
            model = build_classifier(spec)
            Donor.of(stored.model).give_to(model)
        else:
            net = fold_batch_norm(stored.model.net).requires_grad_()
            model = build_classifier(spec.replace(folded=True), net)
    return dataset, model


def _from_foreign(file: ModelFile, path: str, dataset: Dataset, asked: TrainingSpec) -> Classifier:
    choice = asked.model
    wrapped = new_model(dataset, asked, file.network(path, choice.arch))
    arch = choice.arch if is_factory(choice.arch) else "custom"
    spec = wrapped.spec.replace(arch=arch, folded=True, head_only=choice.tune == "head")
    return build_classifier(spec, fold_batch_norm(wrapped.net))
