"""Giving a subject the non-private model that its cost of privacy is measured against."""

from dataclasses import replace

import numpy as np
import torch

from dpaudit import notices
from dpaudit.data.dataset import Layout
from dpaudit.data.kinds import kind_of
from dpaudit.data.overlap import beyond_chance
from dpaudit.errors import InputError
from dpaudit.evaluation.baselines import is_outdone, less_accurate, problem_of_given
from dpaudit.evaluation.predict import predict
from dpaudit.models.classifier import Classifier, ModelSpec
from dpaudit.models.model_files import ModelFile, open_model_file
from dpaudit.models.probing import wrap_network
from dpaudit.models.recoding import recoding
from dpaudit.privacy.foreign import foreign_privacy, history_behind
from dpaudit.subject.opening import foreign_network
from dpaudit.subject.spec import BaselineSpec
from dpaudit.subject.subject import Comparison, Subject
from dpaudit.training.checkpoint import Stored, is_ours, restore
from dpaudit.training.fit import fit


def attach_baseline(subject: Subject, spec: BaselineSpec) -> None:
    """Load or train the baseline, if one was asked for, and judge whether it is fit for use."""
    if spec.path:
        subject.baseline = _named(subject, spec.path)
    elif spec.twin:
        subject.baseline = _twin(subject, spec)


def _twin(subject: Subject, spec: BaselineSpec) -> Comparison:
    twin = subject.fit_spec().twin(subject.stated.audit_seed, spec.twin_lr)
    fitted = fit(twin, "Training the twin")
    examples = predict(twin.model, subject.dataset.test, subject.device)
    problem = _undertrained(twin.model, subject) or less_accurate("the twin", examples, subject.examples)
    if problem:
        notices.warn("twin-unfit", problem=problem)
    guessed = subject.guessed_parts()
    if guessed and not spec.accept_guess:
        problem = problem or f"the twin's {' and '.join(guessed)} had to be guessed; state that, or pass --accept-guess"
    return Comparison("twin", twin.model, examples, fitted.recipe.lr, problem, tuple(guessed))


def _undertrained(twin: Classifier, subject: Subject) -> str | None:
    train = subject.dataset.train
    sample = train.take(np.unique(np.linspace(0, len(train) - 1, 2000).astype(int)))
    own, private = predict(twin, sample, subject.device), predict(subject.model, sample, subject.device)
    if not is_outdone(own, private):
        return None
    return f"the twin undertrained (training accuracy {own.correct.mean():.1%} against {private.correct.mean():.1%})"


def _named(subject: Subject, path: str) -> Comparison:
    choice = subject.stated.model
    file = open_model_file(path, choice.trust)
    if is_ours(file):
        stored = restore(file, path, choice.arch, choice.trust)
        model, epsilon = _ours(subject, stored, path), stored.privacy.epsilon
    else:
        model, epsilon = _foreign(subject, file, path), _foreign_epsilon(file)
    examples = predict(model, subject.dataset.test, subject.device)
    if epsilon is not None:
        notices.warn("baseline-private", epsilon=epsilon)
        return Comparison("model", model, examples, problem="the baseline is itself private")
    problem = problem_of_given(examples, subject.examples)
    if problem:
        notices.warn("baseline-unfit", problem=problem)
    return Comparison("model", model, examples, problem=problem)


def _foreign_epsilon(file: ModelFile) -> float | None:
    with notices.ignored():
        return foreign_privacy(history_behind(file.extras, None), None).epsilon


def _foreign(subject: Subject, file: ModelFile, path: str) -> Classifier:
    choice, layout, spec = subject.stated.model, subject.dataset.layout, subject.model.spec
    if spec.is_builtin:
        if kind_of(layout).has_columns:
            raise InputError(f"{path} does not share this model's encoding of the table. Use --twin instead.")
        unscaled = layout.replace(center=[], scale=[])
        spec = ModelSpec(arch="custom", layout=unscaled, mean=choice.mean or [], std=choice.std or [])
    net = foreign_network(file, path, choice.arch)
    model, outputs = wrap_network(
        net, spec, subject.dataset.test.x, choice.outputs, choice.logits, "last" in spec.input_form
    )
    if outputs != len(layout.classes):
        raise InputError(f"The baseline {path} scores {outputs} classes, not {len(layout.classes)}.")
    return model


def _columns(layout: Layout) -> list[tuple[str, list[str] | None]]:
    return [(each.name, each.categories) for each in layout.features]


def _ours(subject: Subject, stored: Stored, path: str) -> Classifier:
    model, test = stored.model, subject.dataset.test
    ours, theirs = subject.dataset.layout, model.spec.layout
    is_alike = ours.shape == theirs.shape and _columns(ours) == _columns(theirs)
    recode = recoding(ours, theirs) if kind_of(ours).has_columns and not is_alike else None
    if ours.classes != theirs.classes or not (is_alike or recode):
        raise InputError(f"The baseline {path} has other inputs or classes. Train it on the same data, or use --twin.")
    if recode:  # Noisy looks at one file need not keep the same columns and categories.
        model.steps.insert(0, recode)
        model.spec = model.spec.replace(layout=ours)
        test = replace(test, x=recode(torch.from_numpy(test.x)).numpy())
    if stored.provenance:
        seen = np.isin(test.hashes(), stored.provenance.train_hashes)
        if beyond_chance(seen, stored.provenance.duplicate_rate):
            raise InputError(
                f"The baseline {path} was trained on {seen.sum():,} of the test rows. "
                "Train it with the same --split-seed and --test-fraction, or use --twin."
            )
    return stored.model
