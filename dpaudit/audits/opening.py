"""From a model file, ours or anyone's, to a subject."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from dpaudit.audits.subject import Subject
from dpaudit.config import Settings
from dpaudit.data.assemble import assemble, load_source
from dpaudit.data.column import Column
from dpaudit.data.dataset import Dataset, Source
from dpaudit.data.provenance import reload
from dpaudit.errors import InputError, listing
from dpaudit.files import check_outputs
from dpaudit.models.classifier import ModelSpec, build_classifier
from dpaudit.models.factory import call_factory, is_factory
from dpaudit.models.model_files import ModelFile, load_weights, open_model_file
from dpaudit.models.probing import plain_copy, wrap_network
from dpaudit.privacy.accounting import spent
from dpaudit.privacy.plan import AUDIT_CAVEAT, Privacy
from dpaudit.training.checkpoint import Stored, is_ours, restore
from dpaudit.training.devices import find_device, torch_seeded

_UNKNOWN_ROWS = (
    "Every row of {} was scored, and this model file cannot tell which of them it was trained on. "
    "Training rows would flatter it: pass held-out rows only."
)


def open_subject(path: str, settings: Settings, source: Source | None = None) -> Subject:
    """`source` stands in for --data, when the rows come from Python."""
    find_device(settings.device)
    file = open_model_file(path, settings.trust)
    if is_ours(file):
        return stored_subject(path, restore(file, path, settings.arch, settings.trust), settings, source)
    net = foreign_network(file, path, settings)
    history = _history(file.extras.get("privacy_accountant_state_dict"), path)
    return foreign_subject(path, net, source or _named_source(settings, path), settings, history)


def module_subject(module: nn.Module, settings: Settings, source: Source | None, history: Any) -> Subject:
    if not isinstance(module, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module or a path; got {type(module).__name__}.")
    name = type(module).__name__
    return foreign_subject(name, plain_copy(module), source or _named_source(settings, name), settings, history)


def _named_source(settings: Settings, path: str, layout: Any = None) -> Source:
    if settings.given("data"):
        return load_source(settings, layout)
    if settings.test_data is None:
        raise InputError(f"{path} does not say what data it belongs to. Pass --data.")
    source = load_source(settings.replace(data=settings.test_data, test_data=None), layout)
    return replace(source, main=source.main.take(np.arange(0)), test=source.test or source.main)


def stored_subject(name: str, stored: Stored, settings: Settings, source: Source | None = None) -> Subject:
    layout, warnings = stored.model.spec.layout, []
    if settings.given("mean", "std", "outputs") and (settings.mean, settings.std) != (
        stored.model.spec.mean,
        stored.model.spec.std,
    ):
        warnings.append("--mean, --std and --outputs were not used: a dpaudit model holds its own preprocessing.")
    if stored.provenance:
        origin = stored.provenance.options
        check_outputs(settings.report, filter(None, (origin.data, origin.test_data, origin.metadata)))
        dataset, is_training_data = reload(stored.provenance, layout, settings, source)
        if not is_training_data:  # A twin trained on other rows would not be a twin.
            dataset = replace(dataset, train=dataset.train.take(np.arange(0)))
    else:
        settings = settings if settings.label or not layout.label else settings.replace(label=layout.label)
        source = source or _named_source(settings, name, layout)
        dataset = assemble(source, settings, layout, split=False)
        warnings += [_UNKNOWN_ROWS.format(dataset.name)] if source.test is None else []
    return Subject(name, stored.model, dataset, stored.privacy, settings, stored.recipe, warnings)


def foreign_network(file: ModelFile, path: str, settings: Settings) -> nn.Module:
    if file.module is not None:
        return plain_copy(file.module) if type(file.module).__module__.startswith("opacus") else file.module
    if not settings.arch or not is_factory(settings.arch):
        raise InputError(f"{path} holds weights but no architecture. Pass --arch file.py:factory to build it.")
    with torch_seeded(0):
        net = call_factory(settings.arch)
    load_weights(net, file.weights, path)
    return net


def foreign_subject(name: str, net: nn.Module, source: Source, settings: Settings, history: Any = None) -> Subject:
    dataset = assemble(source, settings, split=False, foreign=True)
    warnings = [_UNKNOWN_ROWS.format(dataset.name)] if source.test is None and settings.given("data") else []
    arch = settings.arch if settings.arch and is_factory(settings.arch) else "custom"
    spec = ModelSpec(arch=arch, layout=dataset.layout, mean=settings.mean, std=settings.std, raw_columns=True)
    model, outputs = wrap_network(net.cpu(), spec, dataset.test.x, settings.outputs, source.channels_last, warnings)
    if dataset.test.x.dtype == np.uint8 and not settings.given("mean", "std"):
        warnings.append("The model gets pixels from 0 to 1. If it was trained on others, declare --mean and --std.")
    dataset = _with_model_classes(dataset, outputs, source, settings, warnings)
    model = build_classifier(model.spec.model_copy(update={"layout": dataset.layout}), net)
    return Subject(name, model, dataset, _foreign_privacy(history, settings, warnings), settings, None, warnings)


def _with_model_classes(
    dataset: Dataset, outputs: int, source: Source, settings: Settings, warnings: list[str]
) -> Dataset:
    """Match the data's labels to the model's outputs."""
    found = dataset.layout.classes
    numbered = [str(index) for index in range(outputs)]
    if settings.classes:
        classes = found
    elif not source.class_order and (Column.of(found).lookup(numbered) >= 0).all():
        classes = numbered
    else:
        is_numbers = all(name.lstrip("+-").replace(".", "").isdigit() for name in found)
        classes = list(source.class_order) or (found if is_numbers else sorted(found))
        warnings.append(f"The model's outputs were taken to mean {listing(classes, 4)}. --classes sets the order.")
    if len(classes) != outputs:
        raise InputError(
            f"The model scores {outputs} classes, but there are {len(classes)}: {listing(classes, 4)}. "
            "List all of the model's classes, in order, with --classes."
        )
    index = Column(np.arange(len(found)), tuple(found)).lookup(classes)
    train, test = (replace(rows, y=index[rows.y]) for rows in (dataset.train, dataset.test))
    return replace(dataset, layout=dataset.layout.model_copy(update={"classes": classes}), train=train, test=test)


def _history(state: Any, path: str) -> Any:
    if state is not None and (not isinstance(state, Mapping) or "history" not in state):
        raise InputError(f"{path} has an accountant state with no history. Save it with save_checkpoint.")
    return None if state is None else state["history"]


def _foreign_privacy(history: Any, settings: Settings, warnings: list[str]) -> Privacy:
    """What an Opacus accountant's history proves. Stated options describe the noise, but never give an ε."""
    stated = {
        "noise_multiplier": settings.sigma,
        "max_grad_norm": settings.clip,
        "batch_size": settings.batch_size,
    }
    stated = {key: value for key, value in stated.items() if value is not None}
    if not history:
        return Privacy.unknown("the model's file has no record of private training").model_copy(update=stated)
    try:
        stretches = tuple((float(z), float(q), int(steps)) for z, q, steps in history)
        if not all(0 <= z < np.inf and 0 < q <= 1 and 0 < steps < 10**9 for z, q, steps in stretches):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise InputError("The accountant's history is damaged: it must list (noise, sample rate, steps).") from None
    if any(z == 0 for z, _, _ in stretches):
        return Privacy.none()
    if settings.delta is None:
        warnings.append("Opacus does not store δ, so ε is given at δ = 1e-5. --delta sets another.")
    delta = settings.delta or 1e-5
    epsilon, accountant = spent(stretches, delta)
    caveats = [
        AUDIT_CAVEAT,
        "ε was recomputed from the accountant's history. It holds only if the training script sampled by Poisson, "
        "clipped and added noise as that history says.",
    ]
    if len({stretch[:2] for stretch in stretches}) > 1:
        caveats.append("The noise or sample rate changed during training; ε covers all of it, and the last is shown.")
    return Privacy(
        epsilon=epsilon,
        delta=delta,
        noise_multiplier=stretches[-1][0],
        max_grad_norm=settings.clip,
        sample_rate=stretches[-1][1],
        steps=sum(steps for _, _, steps in stretches),
        accountant=accountant,
        caveats=caveats,
        batch_size=settings.batch_size,
    )
