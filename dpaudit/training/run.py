"""Training a model from settings and a data set."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from dpaudit.config import Settings
from dpaudit.data.dataset import Dataset, Rows
from dpaudit.errors import InputError
from dpaudit.models.architectures import DEFAULT_ARCHITECTURE
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.models.factory import call_factory, is_factory
from dpaudit.models.probing import plain_copy, wrap_network
from dpaudit.privacy.accounting import account
from dpaudit.privacy.plan import SEED_CAVEAT, Privacy
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.devices import find_device, torch_seeded
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Compute, Trainer
from dpaudit.training.non_private import train_non_private
from dpaudit.training.recipe import Recipe, resolve


@dataclass(frozen=True)
class Trained:
    model: Classifier
    recipe: Recipe
    privacy: Privacy
    seconds: float
    engine: str
    warnings: list[str]


def compute_of(settings: Settings) -> Compute:
    return Compute(find_device(settings.device), settings.engine, settings.chunk_size)


def new_model(dataset: Dataset, settings: Settings, notes: list[str], net: nn.Module | None = None) -> Classifier:
    """An untrained model for this data: a copy of `net`, the user's factory, or a built-in architecture."""
    layout = dataset.layout
    arch = "custom" if net is not None else settings.arch or DEFAULT_ARCHITECTURE[layout.kind]
    mean, std = settings.mean, settings.std
    if arch in ("cnn", "deep-cnn", "mlp", "linear", "two-layer-cnn") and not settings.given("mean", "std"):
        # Photographs train better centred. These are round public figures, not statistics of the data.
        is_colour = layout.kind == "image" and layout.shape[0] == 3 and layout.bounds == (0, 1)
        mean, std = ([0.5], [0.25]) if is_colour else ([], [])
    spec = ModelSpec(arch=arch, layout=layout, width=settings.width, mean=mean, std=std)
    with torch_seeded(Randomness(settings.seed).torch_seed):
        if net is None and not is_factory(arch):
            return build_classifier(spec)
        net = call_factory(arch) if net is None else plain_copy(net)
        model, outputs = wrap_network(net, spec, dataset.train.x, settings.outputs, False, notes)
    if outputs != len(layout.classes):
        raise InputError(f"The model scores {outputs} classes, but the data has {len(layout.classes)}. Check --arch.")
    return model


def train_model(
    dataset: Dataset, settings: Settings, model: Classifier | None = None, title: str = "Training"
) -> Trained:
    """Train `model` in place, or a new one."""
    notes: list[str] = []
    compute = compute_of(settings)
    model = model if model is not None else new_model(dataset, settings, notes)
    recipe, plan = resolve(settings, model.spec.arch, dataset.layout.kind, len(dataset.train), notes)
    inputs = Inputs(model.to(compute.device), dataset.train, compute.device)
    if plan is None:
        if settings.given("clip", "delta"):
            notes.append("--clip and --delta have no effect with --no-privacy.")
        recipe, seconds = train_non_private(model, inputs, recipe, settings.seed, compute, title)
        return Trained(model, recipe, Privacy.none(), seconds, "plain", notes)
    privacy = account(plan, [*dataset.caveats, *([SEED_CAVEAT] if settings.seed is not None else [])])
    trainer = Trainer(model, inputs, recipe, plan, Randomness(settings.seed), compute)
    seconds = trainer.run(title)
    return Trained(model, recipe, privacy, seconds, trainer.engine_name, notes + trainer.notes)


def untrained_copy(model: Classifier, seed: int, factory: Callable[[], nn.Module] | None = None) -> Classifier:
    """The same architecture and preprocessing, with fresh weights."""
    with torch_seeded(Randomness(seed).torch_seed):
        if model.spec.is_builtin:
            return build_classifier(model.spec)
        if factory is not None:
            return build_classifier(model.spec, factory())
        net = copy.deepcopy(model.net)
        for layer in net.modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                reset = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
                if reset is None:
                    raise InputError(
                        f"A fresh copy of this model cannot be made, since {type(layer).__name__} cannot reset its "
                        "weights. Pass --arch file.py:factory, or name a trained model with --baseline."
                    )
                reset()
        return build_classifier(model.spec, net)


def train_twin(fresh: Classifier, rows: Rows, recipe: Recipe, settings: Settings) -> Trained:
    """The same architecture, rows, batches and steps, without clipping or noise."""
    compute = compute_of(settings)
    inputs = Inputs(fresh.to(compute.device), rows, compute.device)
    recipe = recipe.model_copy(update={"lr": settings.twin_lr})
    recipe, seconds = train_non_private(fresh, inputs, recipe, settings.audit_seed, compute, "Training the twin")
    return Trained(fresh, recipe, Privacy.none(), seconds, "plain", [])
