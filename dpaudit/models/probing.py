"""Finding out what someone else's network takes and returns."""

import contextlib
import copy
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit import notices
from dpaudit.errors import InputError, ModelError, brief
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.models.outputs import are_probabilities, find_logits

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


@torch.no_grad()
def wrap_network(
    net: nn.Module, spec: ModelSpec, x: np.ndarray, outputs: str | None, logits: str | None, channels_last: bool
) -> tuple[Classifier, int]:
    """`net` as a classifier of records like `x`, and the number of classes that it scores.

    `outputs` and `logits` are what the user says of its output, if anything.
    """
    set_eval(net)
    sample = torch.tensor(x[:: max(1, len(x) // 61)][:61])
    forms = ["last", "last flat", "plain"] if channels_last else ["plain", "flat", "squeezed", "unsqueezed", "last"]
    problems = []
    for form in ["plain"] if spec.layout.inputs else forms:
        model = build_classifier(spec.replace(input_form=form), net)
        prepared = model.prepare(sample)
        batch = prepared[np.arange(model.caller.fixed_batch or len(prepared)) % len(prepared)]
        try:
            name = find_logits(model.caller.call(batch), len(batch), len(spec.layout.classes), logits)
        except ModelError as error:
            problems.append(error)
            continue
        if form != "plain":
            notices.warn("input-reshaped", shape=tuple(prepared.shape[1:]))
        return _with_outputs(build_classifier(model.spec.with_known(logits=name), net), prepared, outputs)
    raise InputError(f"{problems[0]}{_advice(problems[0])}")


def _advice(problem: ModelError) -> str:
    if isinstance(problem.__cause__, IndexError):
        return " An id may lie outside its embedding, or a column may be missing."
    is_about_size = re.search("shape|size|dimension|channels", str(problem.__cause__))
    return " Check that --data is what it was built for." if is_about_size else ""


def _with_outputs(model: Classifier, prepared: Tensor, outputs: str | None) -> tuple[Classifier, int]:
    scores = model.caller(prepared)
    if outputs is None and are_probabilities(model.caller, prepared):
        outputs = "probabilities"
        notices.warn("outputs-are-probabilities")
    if outputs == "probabilities" and (scores.min() < 0 or scores.max() > 1 + 1e-4):
        raise InputError("The model's outputs leave [0, 1], so they are not probabilities. Leave out --outputs.")
    spec = model.spec.replace(outputs=outputs or "logits").with_known(has_one_output=scores.shape[1] == 1 or None)
    return build_classifier(spec, model.net), max(2, scores.shape[1])
