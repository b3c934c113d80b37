"""Training a new subject, and writing its files."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from dpaudit import notices
from dpaudit.data.dataset import Source
from dpaudit.data.provenance import Provenance
from dpaudit.data.slips import warn_of_rare_classes
from dpaudit.data.spec import DataSpec
from dpaudit.notices.caveats import SCALING_CAVEATS
from dpaudit.privacy.risk import risk_of
from dpaudit.subject.subject import Subject
from dpaudit.training.checkpoint import Stored, save_checkpoint, save_release
from dpaudit.training.fit import Fitted, fit
from dpaudit.training.plan import plan_fit
from dpaudit.training.resume import resume_path, saved_model
from dpaudit.training.spec import SavingSpec, TrainingSpec
from dpaudit.training.start import Start, starting_point


@dataclass(frozen=True)
class Trained:
    """A subject that was trained just now."""

    subject: Subject
    fitted: Fitted


def train_from(start: Start, asked: TrainingSpec, saving: SavingSpec | None = None) -> Trained:
    """Train the start's model, perhaps in place. `saving` only lets the run be resumed."""
    spec = plan_fit(start, asked, saved_model(saving))
    privacy = spec.privacy()  # Before the work, so that a run whose ε cannot be given is never made.
    fitted = fit(spec, saving=saving)
    if fitted.was_seeded:
        privacy = privacy.limited_by(notices.caveat("seeded"))
    name = "trained for this report"
    return Trained(Subject(name, spec.model, start.dataset, privacy, asked, fitted.recipe, spec.public_weights), fitted)


def train_subject(
    source: Source,
    data: DataSpec,
    asked: TrainingSpec,
    saving: SavingSpec,
    net: nn.Module | None = None,
    accountant: Any = None,
) -> Trained:
    """Train a model, and write the files that `saving` names."""
    return train_and_save(starting_point(source, data, asked, net, accountant), data, asked, saving)


def train_and_save(start: Start, data: DataSpec, asked: TrainingSpec, saving: SavingSpec) -> Trained:
    """The same, from a start that is ready."""
    if asked.is_private and any(each.code == "classes-from-data" for each in start.dataset.caveats):
        warn_of_rare_classes(start.dataset)
    trained = train_from(start, asked, saving)
    subject = trained.subject
    subject.warn_if_random()
    if (saving.out or saving.release) and subject.privacy.history:
        subject.privacy = subject.privacy.replace(
            mu=max(risk_of(each, ()).mu or 0 for each in subject.privacy.borne_ledgers())
        )
    stored = Stored(subject.model, subject.privacy, earlier=start.inherited.stages)
    provenance = Provenance.of(start.dataset, data)
    whole = replace(stored, recipe=subject.recipe, provenance=provenance, public_weights=subject.public_weights)
    subject.model.stages = tuple(whole.stages())
    if saving.out:
        if saving.heads and subject.model.heads:
            subject.model.heads.save(saving.heads, subject.model.digest())
        save_checkpoint(saving.out, whole)
        resume_path(saving.out).unlink(missing_ok=True)
        subject.name = saving.out
    if saving.release:
        save_release(saving.release, stored)
        if not asked.is_private:
            notices.warn("release-not-private", file=saving.release)
        elif asked.seed is not None:
            notices.warn("release-seeded", file=saving.release)
        if any(each.code in SCALING_CAVEATS for each in subject.privacy.notices):
            notices.warn("release-data-scaled", file=saving.release)
    return trained
