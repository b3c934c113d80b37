"""Choosing an engine, and proving it right on a model and its loss before they train.

Many ways to get clipping wrong raise no error, so each engine is compared with autograd on one record at a time.
The check holds one gradient and the activations of a few records, which is less than a step does.
"""

import math
import random
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dpaudit import notices
from dpaudit.engine.base import (
    Batch,
    Engine,
    Loss,
    Unsupported,
    count_rows,
    take_rows,
    trainable_parameters,
)
from dpaudit.engine.devices import all_seeded
from dpaudit.engine.fast import FastEngine
from dpaudit.engine.general import OpacusEngine, SingleEngine
from dpaudit.engine.guard import Written, unwritten
from dpaudit.engine.trial import IdsInRange, Trial, Untrainable, is_large, own_name, trial, writes_to
from dpaudit.errors import InputError, brief

MakeEngine = Callable[[nn.Module, Loss], Engine]
ENGINES: dict[str, MakeEngine] = {"fast": FastEngine, "opacus": OpacusEngine, "single": SingleEngine}

_CACHED_NUMBERS, _MOST_NUMBERS = 2**24, 2**28  # For one chunk on a CPU. See `_room_for_chunk`.
_SEEDS = 4  # A model may mix its records on some draws only.
_MIXES = "its output or loss for one record depends on the others in the batch. Keep records apart"
_NOT_FINITE = "it returns NaN or infinity before any training"
_UNREPEATABLE = "it draws from a generator of its own, so two passes cannot be compared. Use torch's default one"


class _Tolerance(NamedTuple):
    """How far two passes may differ, as shares of the largest loss or the longest gradient."""

    losses: float
    norms: float
    least: float  # For a weight whose own gradient is far shorter than that.


_DOUBLE = _Tolerance(1e-6, 1e-6, 1e-6)
_SINGLE = _Tolerance(1e-5, 1e-4, 1e-6)
_ROUGH = _Tolerance(5e-3, 5e-3, 5e-3)


class _Differs(Unsupported):
    """Two passes gave other numbers. In float32, rounding may be to blame."""


class _Mixes(_Differs, Untrainable):
    """A record's loss changed with the other records."""


def choose_engine(wanted: str, model: nn.Module, loss: Loss, batch: Batch) -> str:
    """The name of the first engine that clips this model correctly. `batch` holds a few records to try."""
    if has_batch_norm(model):
        raise InputError(
            "The model uses BatchNorm, which mixes records and keeps un-noised statistics of them, so no ε would "
            "hold. Replace it with GroupNorm or LayerNorm."
        )
    refusals: dict[str, str] = {}
    for name in ENGINES if wanted == "auto" else [wanted]:
        try:
            verify(ENGINES[name], model, loss, batch)
        except Untrainable as reason:
            raise InputError(f"The model cannot be trained privately: {reason}.") from None
        except Unsupported as reason:
            refusals[name] = str(reason)
            continue
        if refusals:
            notices.warn("slower-engine", refused="fast", reason=refusals["fast"], used=name)
        return name
    if wanted == "auto":  # The last engine takes any layer, so its reason is the model's own.
        raise InputError(f"The model cannot be trained privately: {refusals['single']}.")
    raise InputError(f"The {wanted} engine cannot clip this model: {refusals[wanted]}. Try --engine auto.")


def has_batch_norm(model: nn.Module) -> bool:
    """Whether some layer now normalises by its batch."""
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in model.modules())


def choose_chunk(model: nn.Module, x: Tensor) -> int:
    """How many records like `x` to pass through the model at once."""
    return choose_chunk_for(model, lambda model, batch: model(batch["x"]), {"x": x})


@torch.no_grad()
def choose_chunk_for(model: nn.Module, loss: Loss, batch: Batch, holds_gradients: bool = False) -> int:
    """How many rows to compute the loss of at once, judged by the size of each layer's output."""
    largest, rows = max(batch.values(), key=Tensor.numel), count_rows(batch)
    sizes = [largest.numel()]

    def measure(layer: nn.Module, inputs: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        sizes.append(output.numel() if isinstance(output, Tensor) and not isinstance(layer, nn.Flatten) else 0)

    leaves = [m for m in model.modules() if not list(m.children()) and not isinstance(m, torch.jit.ScriptModule)]
    hooks = [layer.register_forward_hook(measure) for layer in leaves]
    try:
        with _AttentionSizes(sizes), IdsInRange():
            loss(model, take_rows(batch, slice(None)))
    finally:
        for hook in hooks:
            hook.remove()
    per_record = (sum(sizes) if len(sizes) > 2 else 50 * sizes[0]) / rows
    if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
        per_record *= 12  # Its gates are not among its outputs.
    if holds_gradients:
        per_record += sum(parameter.numel() for parameter in trainable_parameters(model)) / 4
    fit = _room_for_chunk(model, largest.device) / per_record
    return int(min(2048, max(4, 2 ** int(fit).bit_length() // 2)))


def _room_for_chunk(model: nn.Module, device: torch.device) -> float:
    """How many numbers the layers' outputs may hold."""
    weights = sum(each.numel() for each in model.parameters())
    if device.type != "cuda":
        # A small model is quickest within the cache. A large one needs enough rows to pay for reading its weights.
        return min(_MOST_NUMBERS, max(_CACHED_NUMBERS, 4 * weights))
    # A trained weight also has a gradient, Adam's two moments and perhaps an average.
    held = 4 * weights + 16 * sum(each.numel() for each in trainable_parameters(model))
    # Half of the rest, at 4 bytes for an output and 4 for its gradient. Free memory would differ from run to run.
    return max(0, torch.cuda.get_device_properties(device).total_memory - held) / 2 / 8


class _AttentionSizes(TorchFunctionMode):
    """Adds to `sizes` what attention holds that is no layer's output: its scores, their softmax and its dropout."""

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self._sizes = sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is functional.scaled_dot_product_attention:
            keys = (args[1] if len(args) > 1 else kwargs["key"]).shape[-2]
            self._sizes.append(3 * output.shape[:-1].numel() * keys)
        elif func is functional.multi_head_attention_forward:
            query, key, _, _, heads = args[:5]
            self._sizes.append(3 * heads * query.shape[:-1].numel() * len(key) + 5 * query.numel())
        elif func in (functional.softmax, torch.softmax, Tensor.softmax) and output.ndim > 2:
            self._sizes.append(3 * output.numel())
        return output


def verify(make_engine: MakeEngine, model: nn.Module, loss: Loss, batch: Batch) -> None:
    """Raise `Unsupported` unless the engine's norms and scaled sum equal those of one-example autograd."""

    def compare(tolerance: _Tolerance) -> None:
        with trial(model, loss, batch, in_double=tolerance is _DOUBLE) as tried:
            _compare(make_engine, tried, tolerance)

    try:
        if is_large(model):  # Most agree closely in float32, and so need no copy of their weights.
            with suppress(_Differs):
                return compare(_SINGLE)
        with suppress(RuntimeError, TypeError):  # The model, the loss or the device insists on its own precision.
            # Double precision keeps a ReLU or max-pool from tipping differently in the two passes.
            return compare(_DOUBLE)
        compare(_ROUGH)
    except Unsupported:
        raise
    except Written as error:
        raise writes_to(error.name) from None
    except torch.OutOfMemoryError:
        raise  # A slower engine would need more.
    except Exception as error:
        if isinstance(error.__cause__, Unsupported):  # Raised inside the model's forward pass.
            raise error.__cause__ from None
        raise Unsupported(f"it fails with {type(error).__name__}: {brief(error)}") from None


def _compare(make_engine: MakeEngine, tried: Trial, tolerance: _Tolerance) -> None:
    """The true sum is subtracted from the gradient and the engine's is added, so that nothing should be left."""
    model, batch = tried.model, tried.batch
    factors = torch.linspace(0.3, 1.0, count_rows(batch)).to(tried.gradient)
    with unwritten(model):
        with all_seeded(0):
            extended = _with_outputs(model, tried.loss, batch)
        loss = extended or tried.loss
        with all_seeded(0):  # As for the engine, so that one that takes a record at a time gets the same draws.
            by_weight = _subtract_one_example_gradients(model, loss, batch, factors)
        with _BatchSorts(count_rows(batch)) as sorts:
            is_random = _draws_at_random(model, loss, batch)
        require_apart = _require_records_apart_at_random if is_random else _require_records_apart
        require_apart(model, loss, batch, tolerance.losses)
        with closing(make_engine(model, loss)) as engine:
            # Records can meet in such draws, as when they share one. They cannot if the model sees one at a time.
            if is_random and not isinstance(engine, SingleEngine):
                raise Unsupported("it is random beyond dropout and stochastic depth")
            if sorts.count > 0 and not isinstance(engine, SingleEngine):
                raise Unsupported("it sorts its batch, so a layer's rows need not be in the records' order")
            with all_seeded(0):
                norms = engine.add(take_rows(batch, slice(None)), lambda norms: factors)
            left = {name: _norm(each.grad) for name, each in model.named_parameters() if each.grad is not None}
    true_norms = by_weight.norm(dim=1)
    if not (true_norms.any() or extended or isinstance(engine, SingleEngine)):
        raise Unsupported("its loss is flat on the records that were tried, so the engine cannot be checked")
    slack, least = tolerance.norms * true_norms.max(), tolerance.least * true_norms.max()
    for (name, difference), own in zip(left.items(), by_weight.amax(0), strict=True):
        if not difference <= slack.minimum(least + 10 * tolerance.norms * own):
            raise _Differs(f"its gradient for {own_name(name)!r} differs from one-example autograd")
    if not ((norms - true_norms).abs() <= slack).all():
        raise _Differs("its gradient norms differ from one-example autograd")


class _BatchSorts(TorchFunctionMode):
    """Counts the sorts of one value for each record. The tried records may be in order already, and show nothing."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self.count = rows, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("sort", "argsort") and args and args[0].shape == (self._rows,):
            self.count += 1
        elif name == "_pack_padded_sequence":  # The fast engine undoes the sort that packing makes.
            self.count -= 1
        return func(*args, **(kwargs or {}))


def _with_outputs(model: nn.Module, loss: Loss, batch: Batch) -> Loss | None:
    """The loss plus a fixed linear function of the model's output, if that is one tensor with a row for each record.

    A loss can be flat on the few records that are tried, as a hinge is, and would then show nothing of the model.
    """

    def run(model: nn.Module, batch: Batch) -> tuple[Tensor, list[Any]]:
        outputs: list[Any] = []
        with model.register_forward_hook(lambda model, inputs, output: outputs.append(output)):
            return loss(model, batch), outputs

    def has_rows(count: int) -> bool:
        outputs = run(model, take_rows(batch, slice(count)))[1]
        return len(outputs) == 1 and isinstance(outputs[0], Tensor) and outputs[0].shape[:1] == (count,)

    def extended(model: nn.Module, batch: Batch) -> Tensor:
        losses, (output,) = run(model, batch)
        flat = output.reshape(len(output), -1)
        direction = torch.arange(flat.shape[1]).cos().to(flat) / math.sqrt(flat.shape[1])
        return losses + flat @ direction

    # Opacus takes a module's gradient from behind its forward hooks, so it would miss this part of its own weights'.
    has_own_weights = any(each.requires_grad for each in model.parameters(recurse=False))
    return extended if not has_own_weights and has_rows(1) and has_rows(2) else None


def _subtract_one_example_gradients(model: nn.Module, loss: Loss, batch: Batch, factors: Tensor) -> Tensor:
    """Take each record's gradient times its factor from `.grad`. Return its norms, shaped (records, parameters)."""
    parameters = trainable_parameters(model)
    norms = factors.new_zeros(len(factors), len(parameters))

    def measure(row: int, column: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            norms[row, column] = _norm(gradient.to_dense())

    for row, factor in enumerate(factors):
        losses = loss(model, take_rows(batch, slice(row, row + 1)))
        with ExitStack() as hooks:  # They see each gradient on its way into `.grad`, so none has to be kept.
            for column, parameter in enumerate(parameters):
                hooks.enter_context(parameter.register_hook(partial(measure, row, column)))
            (-factor * losses.sum()).backward(inputs=parameters)
    return norms / factors[:, None]


def _norm(tensor: Tensor) -> Tensor:
    """Row by row, since torch's norm of millions of float32 numbers loses digits."""
    return torch.linalg.vector_norm(tensor, dim=-1).square().sum().sqrt()


def _require_records_apart(model: nn.Module, loss: Loss, batch: Batch, tolerance: float) -> None:
    def losses(rows: slice = slice(None)) -> Tensor:
        return loss(model, take_rows(batch, rows)).detach()

    alone = torch.cat([losses(slice(row, row + 1)) for row in range(count_rows(batch))])
    if not (losses() - alone).abs().max() <= tolerance * alone.abs().max():
        if not alone.isfinite().all():
            raise Untrainable(_NOT_FINITE)
        if not torch.equal(losses(), losses()):
            raise Unsupported(_UNREPEATABLE)
        raise _Mixes(_MIXES)


@torch.no_grad()
def _require_records_apart_at_random(model: nn.Module, loss: Loss, batch: Batch, tolerance: float) -> None:
    """Under the same draws, a record's loss must not change when the other records do."""

    def losses(rows: list[int], seed: int) -> Tensor:
        with all_seeded(seed):
            return loss(model, take_rows(batch, rows))

    rows = list(range(count_rows(batch)))
    for seed in range(_SEEDS):
        together = losses(rows, seed)
        if not together.isfinite().all():
            raise Untrainable(_NOT_FINITE)
        if not torch.equal(together, losses(rows, seed)):
            raise Unsupported(_UNREPEATABLE)
        among_copies = torch.stack([losses([row] * len(rows), seed)[row] for row in rows])
        if not (together - among_copies).abs().max() <= tolerance * together.abs().max():
            raise _Mixes(_MIXES)


def _draws_at_random(model: nn.Module, loss: Loss, batch: Batch) -> bool:
    """Whether a pass takes numbers from a shared generator. Equal losses would not tell: a rare draw seldom shows."""
    device = next(iter(batch.values())).device

    def next_numbers() -> tuple[float, ...]:
        return random.random(), np.random.random(), torch.rand(()).item(), torch.rand((), device=device).item()

    with all_seeded(0):
        untouched = next_numbers()
    with all_seeded(0):
        loss(model, take_rows(batch, slice(None)))
        return next_numbers() != untouched
