"""Making the model that a run starts from."""

import copy
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.config import Settings
from dpaudit.data.dataset import Dataset
from dpaudit.errors import InputError
from dpaudit.models.architectures import ARCHITECTURES, DEFAULT_ARCHITECTURE
from dpaudit.models.backbones import fetch_backbone, fold_batch_norm
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.models.factory import call_factory, is_factory
from dpaudit.models.initialisation import initialise
from dpaudit.models.probing import plain_copy, wrap_network
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.devices import torch_seeded
from dpaudit.training.hidden_state import refuse_conflicts
from dpaudit.training.transfer import last_layer


def _spec(dataset: Dataset, settings: Settings, arch: str) -> ModelSpec:
    layout, mean, std = dataset.layout, settings.mean, settings.std
    is_colour = layout.kind == "image" and layout.shape[0] == 3 and layout.bounds == (0, 1)
    if is_colour and arch in ARCHITECTURES and arch != "scatter-linear" and not settings.given("mean", "std"):
        mean, std = [0.5], [0.25]  # Photographs train better centred. These figures are not from the data.
    spec = ModelSpec(arch=arch, layout=layout, width=settings.width, mean=mean, std=std)
    changes = {
        "feature_norm": settings.feature_norm if settings.hidden_state else None,
        "personal": settings.personal_heads,
        "initialisation": settings.initialisation,
    }
    return spec.model_copy(update={key: value for key, value in changes.items() if value})


def new_model(dataset: Dataset, settings: Settings, notes: list[str], net: nn.Module | None = None) -> Classifier:
    """A copy of `net`, the user's factory, a pre-trained backbone, or a built-in architecture."""
    layout = dataset.layout
    if settings.hidden_state:
        refuse_conflicts(settings.replace(arch="custom") if net is not None else settings)
    if settings.tune and not (settings.init or settings.backbone):
        raise InputError("--tune chooses what to fine-tune, so it needs --init or --backbone.")
    if settings.backbone:
        return _with_backbone(dataset, settings)
    arch = "custom" if net is not None else settings.arch or DEFAULT_ARCHITECTURE[layout.kind]
    if settings.hidden_state and arch != "scatter-linear":
        arch = "linear"
    if settings.personal_heads and arch not in ("mlp", "cnn", "deep-cnn"):
        raise InputError("--personal-heads needs a body with hidden layers: use --arch mlp, cnn or deep-cnn.")
    spec = _spec(dataset, settings, arch)
    with torch_seeded(Randomness(settings.seed).torch_seed):
        if net is None and not is_factory(arch):
            return _initialised(build_classifier(spec))
        net = call_factory(arch) if net is None else plain_copy(net)
        if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in net.parameters()):
            net = net.float()
            notes.append("The model was converted to 32-bit floats, since a 16-bit sum would round past the clip norm.")
        model, outputs = wrap_network(net, spec, _stand_ins(dataset), settings.outputs, False, notes)
        if outputs != len(layout.classes):
            raise InputError(
                f"The model scores {outputs} classes, but the data has {len(layout.classes)}. Check --arch."
            )
        return _initialised(model)


def _stand_ins(dataset: Dataset) -> np.ndarray:
    """Made-up records to probe a network with. A layer that sets itself from its first batch must see no real one."""
    x, rng = dataset.train.x, np.random.default_rng(0)
    if dataset.layout.kind == "table":
        return np.array(
            [
                [f.center + f.scale * rng.normal() if f.categories is None else 0 for f in dataset.layout.features]
                for _ in range(8)
            ]
        )
    return (rng.random((8, *x.shape[1:])) * (255 if x.dtype == np.uint8 else 1)).astype(x.dtype)


def _initialised(model: Classifier) -> Classifier:
    if model.spec.initialisation:
        initialise(model.net, model.spec.initialisation)
    return model


def _with_backbone(dataset: Dataset, settings: Settings) -> Classifier:
    assert settings.backbone is not None
    layout = dataset.layout
    if layout.kind != "image" or layout.bounds is None or layout.shape[0] == 2:
        raise InputError("--backbone needs grey or colour images with known bounds. Leave it out, or pass --bounds.")
    if settings.arch or settings.personal_heads or settings.initialisation:
        raise InputError("--backbone is the architecture: leave out --arch, --personal-heads and --initialisation.")
    backbone, weights = fetch_backbone(settings.backbone, settings.backbone_size)
    changes = {"backbone": backbone, "head_only": settings.tune != "all"}
    with torch_seeded(0):
        model = build_classifier(_spec(dataset, settings, "backbone").model_copy(update=changes))
    model.net.get_submodule("1").load_state_dict(weights)
    return model


def untrained_copy(
    model: Classifier,
    seed: int,
    factory: Callable[[], nn.Module] | None = None,
    start: Mapping[str, Tensor] | None = None,
) -> Classifier:
    """The model as it could have begun: from the same pre-trained `start`, or with fresh weights."""
    with torch_seeded(Randomness(seed).torch_seed):
        if start is not None or model.spec.head_only:
            fresh = copy.deepcopy(model).cpu()
            if start is not None:
                fresh.net.load_state_dict(start)
            else:
                for parameter in last_layer(fresh.net).parameters():
                    nn.init.zeros_(parameter)
            return fresh
        if model.spec.is_builtin:
            return _initialised(build_classifier(model.spec))
        net = factory() if factory else _reset(copy.deepcopy(model.net))
        return _initialised(build_classifier(model.spec, fold_batch_norm(net) if model.spec.folded else net))


def _reset(net: nn.Module) -> nn.Module:
    for layer in net.modules():
        if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
            reset = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
            if reset is None:
                raise InputError(
                    f"A fresh copy of this model cannot be made, since {type(layer).__name__} cannot reset its "
                    "weights. Pass --arch file.py:factory, or name a trained model with --baseline."
                )
            reset()
    return net
