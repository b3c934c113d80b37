"""Choosing an engine and a chunk size for a model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dpaudit import notices
from dpaudit.errors import InputError
from dpaudit.training.engines.base import Engine, Unsupported, trainable_parameters
from dpaudit.training.engines.check import Untrainable, verify
from dpaudit.training.engines.fast import FastEngine
from dpaudit.training.engines.opacus_engine import OpacusEngine
from dpaudit.training.engines.single import SingleEngine

ENGINES: dict[str, Callable[..., Engine]] = {"fast": FastEngine, "opacus": OpacusEngine, "single": SingleEngine}
# Numbers held for one chunk. On a CPU, more than this falls out of the cache and runs slower.
_CHUNK_BUDGET = {"cpu": 2**23, "cuda": 2**27}


def has_batch_norm(model: nn.Module) -> bool:
    """Whether some layer now normalises by its batch."""
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in model.modules())


def choose_engine(asked: str, model: nn.Module, x: Tensor, y: Tensor) -> str:
    """The name of the first engine that clips this model correctly."""
    if has_batch_norm(model):
        raise InputError(
            "The model uses BatchNorm, which mixes records and keeps un-noised statistics of them, so no ε would "
            "hold. Replace it with GroupNorm or LayerNorm."
        )
    refusals: dict[str, str] = {}
    for name in ENGINES if asked == "auto" else [asked]:
        try:
            verify(ENGINES[name], model, x, y)
        except Untrainable as reason:
            raise InputError(f"The model cannot be trained privately: {reason}.") from None
        except Unsupported as reason:
            refusals[name] = str(reason)
            continue
        if refusals:
            notices.warn("slower-engine", refused="fast", reason=refusals["fast"], used=name)
        return name
    if asked == "auto":  # The last engine takes any layer, so its reason is the model's own.
        raise InputError(f"The model cannot be trained privately: {refusals['single']}.")
    raise InputError(f"The {asked} engine cannot clip this model: {refusals[asked]}. Try --engine auto.")


@torch.no_grad()
def choose_chunk(model: nn.Module, x: Tensor, holds_gradients: bool = False) -> int:
    """How many records to compute at once, judged by the size of each layer's output."""
    sizes = [x.numel()]

    def measure(layer: nn.Module, inputs: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        sizes.append(output.numel() if isinstance(output, Tensor) and not isinstance(layer, nn.Flatten) else 0)

    leaves = [m for m in model.modules() if not list(m.children()) and not isinstance(m, torch.jit.ScriptModule)]
    hooks = [layer.register_forward_hook(measure) for layer in leaves]
    try:
        model(x.clone())
    finally:
        for hook in hooks:
            hook.remove()
    per_record = sum(sizes) / len(x) if len(sizes) > 2 else 50 * x[0].numel()
    if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
        per_record *= 12  # Its gates are not among its outputs.
    if holds_gradients:
        per_record += sum(parameter.numel() for parameter in trainable_parameters(model)) / 4
    fit = _CHUNK_BUDGET.get(x.device.type, 2**23) / per_record
    return int(min(2048, max(4, 2 ** int(fit).bit_length() // 2)))
