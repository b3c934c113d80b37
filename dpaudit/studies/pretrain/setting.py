"""The data and the starting weights of both arms."""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dpaudit.data.assemble import training_dataset
from dpaudit.data.dataset import Dataset, Source
from dpaudit.errors import InputError
from dpaudit.models.classifier import Classifier
from dpaudit.studies.arms import start_from_donor
from dpaudit.studies.pretrain.spec import PretrainSpec
from dpaudit.studies.public_data import split_public
from dpaudit.training.building import new_model, untrained_copy
from dpaudit.training.spec import TrainingSpec
from dpaudit.training.start import Start, starting_point
from dpaudit.training.transfer import Donor


class Arm(NamedTuple):
    """One side of the comparison, at one shift."""

    is_pretrained: bool
    shift: float
    donor: Donor | None = None


@dataclass(frozen=True)
class Setting:
    """There is either `public` data to pre-train on, or weights `given` by --init or --backbone."""

    spec: PretrainSpec
    private: dict[float, Dataset]  # By shift.
    public: Dataset | None = None
    given: Start | None = None

    def start(self, arm: Arm, asked: TrainingSpec, repeat: int) -> Start:
        """Where one run of an arm begins."""
        dataset = self.private[arm.shift]
        if self.given is None:
            return start_from_donor(dataset, arm.donor, asked)
        model = self.given.model
        if arm.is_pretrained:
            return replace(self.given, dataset=dataset, model=copy.deepcopy(model))
        if model.spec.backbone:  # It is too large to train privately from scratch, so it is compared with --arch.
            return Start(dataset, new_model(dataset, asked.with_model(backbone=None, init=None, tune=None)))
        whole = Classifier(model.spec.replace(head_only=False), model.steps, model.net)
        return Start(dataset, untrained_copy(whole, repeat).requires_grad_())


def prepare(source: Source, spec: PretrainSpec) -> Setting:
    """A shift applies to the public data where there is any, so that the user's own task stays the same."""
    asked = spec.training
    if not asked.is_private or asked.mechanism != "records" or spec.seeds == 1:
        raise InputError(
            "compare-pretrain compares DP-SGD runs over two or more --seeds, so it takes none of "
            "--no-privacy, --user, --simulate-users and --hidden-state."
        )
    if asked.model.init or asked.model.backbone:
        return _with_given_weights(source, spec)
    private, public = split_public(training_dataset(source, spec.data), spec.data, spec.public)
    shifts = sorted(spec.public.shifts, key=abs) or spec.public.default_shifts(private.layout)
    for shift in shifts:  # Fails before any training, if the shift cannot apply.
        spec.public.shifted(public.train.take(np.arange(1)), public.layout, shift, spec.data)
    return Setting(spec, dict.fromkeys(shifts, private), public=public)


def _with_given_weights(source: Source, spec: PretrainSpec) -> Setting:
    """Their own data is out of reach, so shifts apply to the private data."""
    if spec.public.source:
        raise InputError("--public-data and pre-trained weights exclude each other; give only one.")
    asked = spec.training
    given = starting_point(source, spec.data, asked.with_model(arch=None) if asked.model.backbone else asked)
    if given.inherited.spent:
        raise InputError(
            "The --init model has spent ε on these rows, so the arms would not be equal. Use a public one."
        )
    dataset, private = given.dataset, {}
    for shift in sorted(spec.public.shifts, key=abs) or [0.0]:
        train = spec.public.shifted(dataset.train, dataset.layout, shift, spec.data)
        test = spec.public.shifted(dataset.test, dataset.layout, shift, spec.data)
        private[shift] = replace(dataset, train=train, test=test)
    return Setting(spec, private, given=given)
