"""From a model file, ours or anyone's, to a subject."""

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
from dpaudit.data.table_features import with_ranges
from dpaudit.errors import InputError, listing
from dpaudit.files import check_outputs
from dpaudit.models.classifier import ModelSpec, build_classifier
from dpaudit.models.factory import is_factory
from dpaudit.models.model_files import ModelFile, open_model_file
from dpaudit.models.personal import PersonalHeads, heads_path
from dpaudit.models.probing import plain_copy, wrap_network
from dpaudit.privacy.foreign import foreign_privacy, read_history
from dpaudit.privacy.plan import History
from dpaudit.training.checkpoint import Stored, is_ours, restore
from dpaudit.training.devices import find_device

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
    history = read_history(file.extras.get("privacy_accountant_state_dict"))
    return foreign_subject(path, net, source or _named_source(settings, path), settings, history)


def module_subject(module: nn.Module, settings: Settings, source: Source | None, history: Any) -> Subject:
    if not isinstance(module, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module or a path; got {type(module).__name__}.")
    name = type(module).__name__
    return foreign_subject(
        name, plain_copy(module), source or _named_source(settings, name), settings, read_history(history)
    )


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
        if layout.kind == "table":
            rows = dataset.train if len(dataset.train) else dataset.test
            dataset = replace(
                dataset, layout=layout.model_copy(update={"features": with_ranges(layout.features, rows.x)})
            )
            stored.model.spec = stored.model.spec.model_copy(update={"layout": dataset.layout})
    if stored.model.spec.personal:
        stored.model.heads = PersonalHeads.load(settings.heads or heads_path(name), stored.model.digest())
    return Subject(name, stored.model, dataset, stored.privacy, settings, stored.recipe, warnings, stored.start)


def foreign_network(file: ModelFile, path: str, settings: Settings) -> nn.Module:
    net = file.network(path, settings.arch)
    return plain_copy(net) if type(net).__module__.startswith("opacus") else net


def foreign_subject(name: str, net: nn.Module, source: Source, settings: Settings, history: History) -> Subject:
    dataset = assemble(source, settings, split=False, foreign=True)
    warnings = [_UNKNOWN_ROWS.format(dataset.name)] if source.test is None and settings.given("data") else []
    arch = settings.arch if settings.arch and is_factory(settings.arch) else "custom"
    spec = ModelSpec(arch=arch, layout=dataset.layout, mean=settings.mean, std=settings.std, raw_columns=True)
    model, outputs = wrap_network(net.cpu(), spec, dataset.test.x, settings.outputs, source.channels_last, warnings)
    if dataset.test.x.dtype == np.uint8 and not settings.given("mean", "std"):
        warnings.append("The model gets pixels from 0 to 1. If it was trained on others, declare --mean and --std.")
    dataset = _with_model_classes(dataset, outputs, source, settings, warnings)
    model = build_classifier(model.spec.model_copy(update={"layout": dataset.layout}), net)
    stated = {"noise_multiplier": settings.sigma, "max_grad_norm": settings.clip, "batch_size": settings.batch_size}
    return Subject(
        name, model, dataset, foreign_privacy(history, settings.delta, stated, warnings), settings, None, warnings
    )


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
