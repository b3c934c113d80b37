"""Train with DP-SGD; what ε was spent?"""

import copy
from typing import Literal

from torch import nn

from dpaudit.audits.disparity import collapsed_class
from dpaudit.audits.results import Result
from dpaudit.audits.subject import Subject
from dpaudit.config import Settings
from dpaudit.data.assemble import assemble, checked_for_training
from dpaudit.data.dataset import Source
from dpaudit.data.provenance import Provenance
from dpaudit.evaluation.slices import Slice, overall
from dpaudit.files import check_outputs
from dpaudit.models.personal import heads_path
from dpaudit.record import Record
from dpaudit.training.building import new_model
from dpaudit.training.checkpoint import Stored, save_checkpoint, save_release
from dpaudit.training.continuing import Start, start_from
from dpaudit.training.recipe import Recipe
from dpaudit.training.resume import resume_path
from dpaudit.training.run import train_model


class Training(Record):
    overall: Slice
    checkpoint: str | None
    release: str | None = None
    heads: str | None = None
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


def starting_point(source: Source, settings: Settings, warnings: list[str], net: nn.Module | None = None) -> Start:
    if settings.init:
        return start_from(settings.init, source, settings, warnings)
    dataset = checked_for_training(assemble(source, settings))
    return Start(dataset, new_model(dataset, settings, warnings, net))


def train_subject(source: Source, settings: Settings, net: nn.Module | None = None) -> tuple[Subject, Training]:
    """Train a model, and write it to --out and --release if they are set."""
    warnings: list[str] = []
    heads = (settings.heads or heads_path(settings.out)) if settings.personal_heads and settings.out else None
    check_outputs([*settings.outputs_written(saves=True), *filter(None, [heads])], settings.inputs_read())
    start = starting_point(source, settings, warnings, net)
    model, dataset, inherited = start.model, start.dataset, start.inherited
    # A twin begins where this run does, unless those weights already bear the noise of these rows.
    is_pretrained = (inherited and not inherited.spent) or model.spec.backbone
    first_weights = copy.deepcopy(model.net.state_dict()) if is_pretrained and not model.spec.head_only else None
    trained = train_model(dataset, settings, model, inherited, resumable=True)
    warnings += trained.warnings
    saved = {"checkpoint": settings.out} | {
        key: path for key, path in (("release", settings.release), ("heads", heads)) if path
    }
    earlier = inherited.stages if inherited else []
    if settings.out:
        stored = Stored(
            model, trained.privacy, trained.recipe, Provenance.of(dataset, settings), earlier, first_weights
        )
        if heads and model.heads:
            model.heads.save(heads, model.digest())
        save_checkpoint(settings.out, stored)
        resume_path(settings.out).unlink(missing_ok=True)
    if settings.release:
        save_release(settings.release, Stored(model, trained.privacy, earlier=earlier))
        if settings.no_privacy or settings.seed is not None:
            why = "without privacy" if settings.no_privacy else "with --seed, which lets its holder remove the noise"
            warnings.append(f"{settings.release} was trained {why}. Think twice before you share it.")
    name = settings.out or "trained for this report"
    subject = Subject(name, model, dataset, trained.privacy, settings, trained.recipe, warnings, first_weights)
    collapsed_class(subject.examples, warnings)
    facts = {"train_seconds": trained.seconds, "recipe": trained.recipe, "engine": trained.engine}
    return subject, Training.model_validate({"overall": overall(subject.examples)} | saved | facts)
