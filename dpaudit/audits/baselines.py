"""The non-private model that the cost of privacy is measured against."""

import functools

import numpy as np

from dpaudit import stats
from dpaudit.audits.disparity import Baseline
from dpaudit.audits.opening import foreign_network
from dpaudit.audits.subject import Subject
from dpaudit.data.provenance import explained_by_chance
from dpaudit.errors import InputError
from dpaudit.evaluation.predict import predict
from dpaudit.models.classifier import Classifier, ModelSpec
from dpaudit.models.factory import call_factory, is_factory
from dpaudit.models.model_files import open_model_file
from dpaudit.models.probing import wrap_network
from dpaudit.training.building import untrained_copy
from dpaudit.training.checkpoint import is_ours, restore
from dpaudit.training.recipe import Recipe, resolve
from dpaudit.training.run import train_twin


def attach_baseline(subject: Subject) -> None:
    """Load --baseline or train the --twin, if either was asked for, and judge whether it is fit for use."""
    settings = subject.settings
    details = {}
    if settings.baseline:
        model = _named_baseline(subject, settings.baseline)
    elif settings.twin:
        twin = train_twin(fresh_copy(subject, settings.audit_seed), subject.dataset.train, recipe_of(subject), settings)
        model, details = twin.model, {"lr": twin.recipe.lr}
    else:
        return
    use_baseline(subject, model, details)


def use_baseline(subject: Subject, model: Classifier, details: dict) -> None:
    examples = predict(model, subject.dataset.test, subject.device)
    kind = "model" if subject.settings.baseline else "twin"
    if problem := _problem(subject, model, examples.correct, kind):
        details = details | {"problem": problem}
        remedy = "Set --twin-lr, or name a better model with --baseline." if kind == "twin" else "Name a better one."
        subject.warnings.append(f"The cost of privacy is understated, because {problem}. {remedy}")
    subject.baseline_model, subject.baseline_examples = model, examples
    subject.baseline = Baseline.model_validate({"kind": kind, "accuracy": examples.correct.mean(), **details})


def fresh_copy(subject: Subject, seed: int) -> Classifier:
    """An untrained model of the subject's kind, to train on its rows."""
    if not len(subject.dataset.train):
        raise InputError(
            "Training a model like this one needs its training rows, and the data given holds only test rows. "
            "Pass the training rows as --data and the test rows as --test-data."
        )
    arch = subject.model.spec.arch
    return untrained_copy(
        subject.model, seed, functools.partial(call_factory, arch) if is_factory(arch) else None, subject.start
    )


def recipe_of(subject: Subject) -> Recipe:
    """The recipe that the model was trained by. For a foreign one, as much as is known, and then defaults."""
    if subject.recipe:  # Earlier training on the same rows counts too.
        return subject.recipe.model_copy(update={"steps": subject.privacy.steps or subject.recipe.steps})
    privacy, settings, rows = (
        subject.privacy,
        subject.settings.replace(no_privacy=True, sigma=None),
        len(subject.dataset.train),
    )
    if privacy.steps and privacy.sample_rate and not settings.given("epochs", "steps", "batch_size"):
        settings = settings.replace(steps=privacy.steps, batch_size=max(1, round(privacy.sample_rate * rows)))
    elif not settings.given("epochs", "steps"):
        subject.warnings.append(
            "The model's recipe is unknown, so defaults stand in. --epochs and --batch-size set it."
        )
    return resolve(settings, subject.model.spec, rows, subject.warnings)[0]


def _named_baseline(subject: Subject, path: str) -> Classifier:
    settings, layout, test = subject.settings, subject.dataset.layout, subject.dataset.test
    file = open_model_file(path, settings.trust)
    if not is_ours(file):
        spec = subject.model.spec
        if spec.is_builtin:
            if layout.kind == "table":
                raise InputError(f"{path} does not share this model's encoding of the table. Use --twin instead.")
            unscaled = layout.model_copy(update={"center": [], "scale": []})
            spec = ModelSpec(arch="custom", layout=unscaled, mean=settings.mean, std=settings.std)
        net = foreign_network(file, path, settings)
        model, outputs = wrap_network(net, spec, test.x, settings.outputs, "last" in spec.input_form, subject.warnings)
        if outputs != len(layout.classes):
            raise InputError(f"The baseline {path} scores {outputs} classes, not {len(layout.classes)}.")
        return model
    stored = restore(file, path, settings.arch, settings.trust)
    theirs = stored.model.spec.layout
    columns = [[(feature.name, feature.categories) for feature in each.features] for each in (layout, theirs)]
    if (theirs.shape, theirs.classes) != (layout.shape, layout.classes) or columns[0] != columns[1]:
        raise InputError(f"The baseline {path} has other inputs or classes. Train it on the same data, or use --twin.")
    if stored.provenance:
        seen = np.isin(test.hashes(), stored.provenance.train_hashes)
        if not explained_by_chance(seen, stored.provenance):
            raise InputError(
                f"The baseline {path} was trained on {seen.sum():,} of the test rows. "
                "Train it with the same --split-seed and --test-fraction, or use --twin."
            )
    if stored.privacy.epsilon is not None:
        subject.warnings.append(
            f"The baseline is itself private (ε = {stored.privacy.epsilon:.3g}), so the cost shown is only the "
            "difference between the two."
        )
    return stored.model


def _problem(subject: Subject, model: Classifier, right: np.ndarray, kind: str) -> str | None:
    """A baseline that is clearly worse than the private model cannot show what privacy costs."""
    name = "the twin" if kind == "twin" else "the baseline"
    if kind == "twin":
        train = subject.dataset.train
        sample = train.take(np.unique(np.linspace(0, len(train) - 1, 2000).astype(int)))
        fits = [predict(each, sample, subject.device).correct for each in (model, subject.model)]
        if stats.clearly_worse(*fits):
            return f"the twin undertrained (training accuracy {fits[0].mean():.1%} against {fits[1].mean():.1%})"
    if stats.clearly_worse(right, subject.examples.correct):
        return (
            f"{name} is less accurate than the model ({right.mean():.1%} against {subject.examples.correct.mean():.1%})"
        )
    return None
