"""Train with DP-SGD; what ε was spent?"""

from typing import Literal

from torch import nn

from dpaudit.audits.disparity import collapsed_class
from dpaudit.audits.results import Result
from dpaudit.audits.subject import Subject
from dpaudit.config import Settings
from dpaudit.data.dataset import Dataset
from dpaudit.data.provenance import Provenance
from dpaudit.evaluation.slices import Slice, overall
from dpaudit.record import Record
from dpaudit.training.checkpoint import Stored, save_checkpoint, save_release
from dpaudit.training.recipe import Recipe
from dpaudit.training.run import new_model, train_model


class Training(Record):
    overall: Slice
    checkpoint: str | None
    release: str | None = None
    train_seconds: float
    recipe: Recipe
    engine: str


class TrainResult(Training, Result):
    command: Literal["train"] = "train"
    _model: nn.Module

    @property
    def model(self) -> nn.Module:
        """The trained classifier. It takes records in the data's own units, and returns logits."""
        return self._model

    def holding(self, model: nn.Module) -> "TrainResult":
        self._model = model
        return self


def train_subject(dataset: Dataset, settings: Settings, net: nn.Module | None = None) -> tuple[Subject, Training]:
    """Train a model, and write it to --out and --release if they are set."""
    warnings: list[str] = []
    trained = train_model(dataset, settings, new_model(dataset, settings, warnings, net))
    warnings += trained.warnings
    if settings.out:
        stored = Stored(trained.model, trained.privacy, trained.recipe, Provenance.of(dataset, settings))
        save_checkpoint(settings.out, stored)
    if settings.release:
        save_release(settings.release, Stored(trained.model, trained.privacy))
        if settings.no_privacy or settings.seed is not None:
            why = "without privacy" if settings.no_privacy else "with --seed, which lets its holder remove the noise"
            warnings.append(f"{settings.release} was trained {why}. Think twice before you share it.")
    name = settings.out or "trained for this report"
    subject = Subject(name, trained.model, dataset, trained.privacy, settings, trained.recipe, warnings)
    collapsed_class(subject.examples, warnings)
    section = Training(
        overall=overall(subject.examples),
        checkpoint=settings.out,
        train_seconds=trained.seconds,
        recipe=trained.recipe,
        engine=trained.engine,
    )
    return subject, section.model_copy(update={"release": settings.release}) if settings.release else section
