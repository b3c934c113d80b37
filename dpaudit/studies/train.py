"""`train`: training a new subject, writing its files, and describing the run."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

from torch import nn

from dpaudit import notices
from dpaudit.audits.disparity import Disparity
from dpaudit.config.commands import SaveOptions
from dpaudit.config.run import RunConfig
from dpaudit.data.dataset import Source
from dpaudit.data.provenance import Provenance
from dpaudit.engine.mechanism import Recipe
from dpaudit.engine.ranks import Ranks
from dpaudit.evaluation.predict import Network
from dpaudit.evaluation.slices import Slice, overall
from dpaudit.evaluation.subject import Subject
from dpaudit.files import heads_beside, previous_of, private_beside
from dpaudit.privacy.charging import open_tab
from dpaudit.privacy.risk import risk_of
from dpaudit.record import Record
from dpaudit.results import Result
from dpaudit.training.checkpoint import Stored, release_of, save_checkpoint
from dpaudit.training.fit import Fitted, fit
from dpaudit.training.helping import agreed_config
from dpaudit.training.plan import FitSpec, plan_fit
from dpaudit.training.resume import resume_path, with_query_key
from dpaudit.training.start import Start, starting_point


@dataclass(frozen=True)
class Trained:
    """A subject that was trained just now. `stored` is what its files hold."""

    subject: Subject
    fitted: Fitted
    stored: Stored | None = None


def train_from(
    start: Start,
    config: RunConfig,
    saving: SaveOptions | None = None,
    plan: FitSpec | None = None,
    ranks: Ranks | None = None,
) -> Trained:
    """Train the start's model, perhaps in place, by `plan` if one is made. `saving` only lets the run be resumed."""
    spec = plan or plan_fit(start, config)
    privacy = spec.privacy()  # Before the work, so that a run whose ε cannot be given is never made.
    fitted = fit(spec, saving=saving, ranks=ranks, on_start=lambda loop: spec.charge(is_resumed=loop.steps_taken > 0))
    if tab := open_tab():
        if privacy.is_non_private:
            tab.charge_without_privacy(saving.out if saving else None)
        privacy = privacy.replace(account=tab.total().replace(is_current=False))
    layout = start.dataset.layout.with_optional(decision=spec.model.spec.layout.decision)
    start = replace(start, dataset=replace(start.dataset, layout=layout))
    if fitted.was_seeded:
        privacy = privacy.limited_by(notices.caveat("seeded"))
    name, stated = "trained for this report", replace(config, query_key=None)
    network = Network.on(spec.model, config)
    return Trained(Subject(name, network, start.dataset, privacy, stated, fitted.recipe, spec.public_weights), fitted)


def train_subject(
    source: Source,
    config: RunConfig,
    saving: SaveOptions,
    net: nn.Module | None = None,
    accountant: Any = None,
    ranks: Ranks | None = None,
) -> Trained:
    """Train a model, and write the checkpoint that `saving` names. A release waits for the gate."""
    config = with_query_key(config, saving)
    if ranks:
        config = agreed_config(config, ranks)
    if ranks and not config.is_private:
        notices.warn("ranks-unused")
        ranks.leave()
        ranks = None
    return train_and_save(starting_point(source, config, net, accountant), config, saving, ranks=ranks)


def train_and_save(
    start: Start, config: RunConfig, saving: SaveOptions, plan: FitSpec | None = None, ranks: Ranks | None = None
) -> Trained:
    """The same, from a start that is ready."""
    trained = train_from(start, config, saving, plan, ranks)
    subject = trained.subject
    subject.warn_if_random()
    if (saving.out or saving.release) and subject.privacy.history:
        subject.privacy = subject.privacy.replace(
            mu=max(risk_of(each, ()).mu or 0 for each in subject.privacy.cumulative_ledgers())
        )
    provenance = Provenance.of(start.dataset, config.data)
    stored = Stored(
        subject.model, subject.privacy, subject.recipe, provenance, start.inherited.stages, subject.public_weights
    )
    subject.model.stages = tuple(stored.stages())
    if saving.out or saving.release:
        subject.release = hashlib.sha256(release_of(stored)).hexdigest()
    if saving.out:
        with _previous_kept(Path(saving.out)) if saving.keeps_previous else nullcontext():
            if (heads := saving.heads_file(config)) and subject.model.heads:
                subject.model.heads.save(heads, subject.model.heads_digest())
            save_checkpoint(saving.out, stored)
        resume_path(saving.out).unlink(missing_ok=True)
        subject.name = saving.out
    return replace(trained, stored=stored)


@contextmanager
def _previous_kept(checkpoint: Path) -> Iterator[None]:
    """Set an earlier model aside, since its ε is spent, and number older ones. If the block fails, all go back."""
    previous = Path(previous_of(checkpoint))
    moves = [(checkpoint, previous)] if checkpoint.is_file() else []
    if moves and previous.exists():
        numbered = (previous.with_stem(f"{previous.stem}-{number}") for number in count(1))
        moves.insert(0, (previous, next(path for path in numbered if not path.exists())))
    with ExitStack() as undo:
        for old, new in moves:
            _move(old, new)
            undo.callback(_move, new, old)
        yield
        undo.pop_all()
    if moves:
        notices.warn("model-kept", file=checkpoint, previous=previous)


def _move(checkpoint: Path, target: Path) -> None:
    for named in (str, private_beside, heads_beside):
        if os.path.exists(named(checkpoint)):
            os.replace(named(checkpoint), named(target))


class TrainedLabel(Record):
    """How one of several labels came out."""

    label: str
    overall: Slice
    by_group: list[Slice]


class Training(Record):
    """How a run went, and the files that it wrote."""

    overall: Slice
    by_label: list[TrainedLabel] | None = None
    threshold: float | None = None  # From which the model predicts the positive class, if it stores one.
    checkpoint: str | None
    release: str | None = None
    heads: str | None = None
    train_seconds: float
    recipe: Recipe
    engine: str


class TrainResult(Training, Result):
    """The answer of `train`."""

    command: Literal["train"] = "train"
    _model: Any

    @property
    def model(self) -> nn.Module:
        """The trained classifier, on the CPU. It takes records in the data's own units, and returns logits."""
        return self._model

    def holding(self, model: nn.Module) -> "TrainResult":
        """This result, with the classifier attached."""
        self._model = model
        return self


def describe_training(trained: Trained, saving: SaveOptions, measured: Disparity | None = None) -> Training:
    """The run's test accuracy, recipe and files. `measured` are its slices, if those are known already."""
    training = Training(
        overall=measured.overall if measured else overall(trained.subject.examples),
        checkpoint=saving.out,
        train_seconds=trained.fitted.seconds,
        recipe=trained.fitted.recipe,
        engine=trained.fitted.engine,
    )
    labels = (measured.by_label if measured else None) or ()
    by_label = [TrainedLabel(label=each.label, overall=each.overall, by_group=each.by_group) for each in labels]
    decision = trained.subject.dataset.layout.decision
    return training.with_known(
        threshold=decision and decision.threshold,
        by_label=by_label or None,
        release=saving.release,
        heads=saving.heads_file(trained.subject.stated),
    )
