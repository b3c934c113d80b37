"""Finding out what someone else's network takes and returns."""

import contextlib
import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit import notices
from dpaudit.errors import InputError, brief
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier

_OPACUS_STATE = {"autograd_grad_sample_hooks", "ft_compute_sample_grad"}


def set_eval(model: nn.Module) -> None:
    """Evaluation mode. An exported program was fixed in one mode, and raises if asked to change."""
    with contextlib.suppress(NotImplementedError):
        model.eval()


def plain_copy(module: nn.Module) -> nn.Module:
    """A copy on the CPU, without Opacus's wrapper and hooks, which would break input gradients."""
    while type(module).__module__.startswith("opacus") and hasattr(module, "_module"):
        module = module.get_submodule("_module")
    # Opacus's hooks belong to its wrapper. Copying them would copy that too, so they are mapped to nothing.
    tables = [table for layer in module.modules() for table in (layer._forward_hooks, layer._backward_hooks)]
    memo: dict[int, Any] = {
        id(table): type(table)()
        for table in tables
        if any("opacus" in getattr(getattr(hook, "func", hook), "__module__", "") for hook in table.values())
    }
    for layer in module.modules():
        memo |= {id(held): [] for name, held in vars(layer).items() if name in _OPACUS_STATE}
    try:
        clone = copy.deepcopy(module, memo)
    except Exception as error:
        raise InputError(f"The model cannot be copied ({brief(error)}). Save it, and pass the file.") from None
    for layer in clone.modules():
        for name in _OPACUS_STATE & vars(layer).keys():
            delattr(layer, name)
    return clone.cpu()


def wrap_network(
    net: nn.Module, spec: ModelSpec, x: np.ndarray, outputs: str | None, channels_last: bool
) -> tuple[Classifier, int]:
    """`net` as a classifier of records like `x`, and the number of classes that it scores."""
    set_eval(net)
    sample = torch.tensor(x[:: max(1, len(x) // 61)][:61])
    forms = ["last", "last flat", "plain"] if channels_last else ["plain", "flat", "squeezed", "unsqueezed", "last"]
    problems = []
    for form in forms:
        model = build_classifier(spec.replace(input_form=form), net)
        prepared = model.prepare(sample)
        try:
            scores = _scores(net, prepared)
        except Exception as error:  # The user's code can raise anything.
            problems.append(f"a batch of shape {tuple(prepared.shape)}: {brief(error)}")
            continue
        if form != "plain":
            notices.warn("input-reshaped", shape=tuple(prepared.shape[1:]))
        if outputs is None and _are_probabilities(net, prepared):
            outputs = "probabilities"
            notices.warn("outputs-are-probabilities")
        if outputs == "probabilities" and (scores.min() < 0 or scores.max() > 1 + 1e-4):
            raise InputError("The model's outputs leave [0, 1], so they are not probabilities. Leave out --outputs.")
        spec = model.spec.replace(outputs=outputs or "logits")
        return build_classifier(spec, net), max(2, scores.shape[1])
    raise InputError(f"The model does not accept {problems[0]}. Check that --data is what it was built for.")


@torch.no_grad()
def _scores(net: nn.Module, prepared: Tensor) -> Tensor:
    raw = net(prepared)
    if not isinstance(raw, Tensor):
        raw = raw[0] if isinstance(raw, tuple | list) else raw["logits"]
    if raw.ndim == 0 or len(raw) != len(prepared) or sum(size > 1 for size in raw.shape[1:]) > 1:
        raise ValueError(f"it returns the shape {tuple(raw.shape)}, not one row of scores for each record")
    if not raw.is_floating_point():
        raise ValueError("it returns whole numbers, not scores")
    return raw.reshape(len(raw), -1)


def _are_probabilities(net: nn.Module, prepared: Tensor) -> bool:
    scores = _scores(net, prepared)
    if scores.shape[1] > 1:
        return bool(scores.min() >= 0 and ((scores.sum(1) - 1).abs() < 1e-3).all())
    if scores.min() < 0 or scores.max() > 1:
        return False
    # One logit can lie in [0, 1] by chance. Only a probability stays there however far the inputs go.
    with contextlib.suppress(Exception):
        noise = torch.randn(prepared.shape, generator=torch.Generator().manual_seed(0)).to(prepared)
        scores = torch.cat([_scores(net, far) for far in (100 * prepared, -100 * prepared, 1000 * noise)])
    return not bool((scores < 0).any() or (scores > 1).any())
