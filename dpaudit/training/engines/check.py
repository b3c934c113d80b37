"""Proving an engine right on a model before it trains: many ways to get clipping wrong raise no error."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpaudit.errors import brief
from dpaudit.training.engines.base import (
    Engine,
    Unsupported,
    attach_gradient,
    trainable_parameters,
)
from dpaudit.training.engines.draws import FixedDraws, all_seeded, draws_at_random
from dpaudit.training.engines.guard import Snapshot
from dpaudit.training.engines.single import SingleEngine
from dpaudit.training.losses import cross_entropy

_SEEDS = 4  # A model may mix its records on some draws only.
_MIXES = "its output for one record depends on the others in the batch. Keep records apart"
_NOT_FINITE = "it returns NaN or infinity before any training"
_UNREPEATABLE = "it draws from a generator of its own, so two passes cannot be compared. Use torch's default one"


class Untrainable(Unsupported):
    """No engine can train this model privately."""


def _own(name: str) -> str:
    """A weight's name in the user's network."""
    return name.removeprefix("0.").removeprefix("net.")


def _require_records_apart(model: nn.Module, x: Tensor, tolerance: float) -> None:
    alone = torch.cat([model(record.clone()) for record in x.split(1)]).detach()
    if not (model(x.clone()).detach() - alone).abs().max() <= tolerance * alone.abs().max():
        if not alone.isfinite().all():
            raise Untrainable(_NOT_FINITE)
        if not torch.equal(model(x.clone()), model(x.clone())):
            raise Unsupported(_UNREPEATABLE)
        raise Untrainable(_MIXES)


@torch.no_grad()
def _require_records_apart_at_random(model: nn.Module, x: Tensor, tolerance: float) -> None:
    """Under the same draws, a record's output must not change when the other records do."""

    def output(batch: Tensor, seed: int) -> Tensor:
        with all_seeded(seed):
            return model(batch.clone())

    for seed in range(_SEEDS):
        together = output(x, seed)
        if not together.isfinite().all():
            raise Untrainable(_NOT_FINITE)
        if not torch.equal(together, output(x, seed)):
            raise Unsupported(_UNREPEATABLE)
        among_copies = torch.stack([output(x[[index] * len(x)], seed)[index] for index in range(len(x))])
        if not (together - among_copies).abs().max() <= tolerance * together.abs().max():
            raise Untrainable(_MIXES)


def one_example_gradients(model: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    """Each parameter's gradients, shaped (records, *shape), from autograd on one record at a time."""
    parameters = trainable_parameters(model)
    rows = [
        torch.autograd.grad(
            cross_entropy(model(x[i : i + 1].clone()), y[i : i + 1]), parameters, materialize_grads=True
        )
        for i in range(len(x))
    ]
    return [torch.stack([each.to_dense() for each in column]) for column in zip(*rows, strict=True)]


def verify(make_engine: Callable[[nn.Module], Engine], model: nn.Module, x: Tensor, y: Tensor) -> None:
    """Raise `Unsupported` unless the engine's norms and scaled sum equal those of one-example autograd."""
    try:
        try:
            # Double precision keeps a ReLU or max-pool from tipping differently in the two passes.
            _compare(make_engine, model, x, y, torch.float64, 1e-6)
        except RuntimeError:  # The model insists on its own precision.
            _compare(make_engine, model, x, y, x.dtype, 5e-3)
    except Unsupported:
        raise
    except Exception as error:
        if isinstance(error.__cause__, Unsupported):  # Raised inside the model's forward pass.
            raise error.__cause__ from None
        raise Unsupported(f"it fails with {type(error).__name__}: {brief(error)}") from None


def _compare(
    make_engine: Callable[[nn.Module], Engine],
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    dtype: Any,
    tolerance: float,
) -> None:
    model, x = copy.deepcopy(model).to(dtype), x.to(dtype)
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            layer.dropout = 0.0
    generator = torch.Generator().manual_seed(0)
    for parameter in trainable_parameters(model):  # Weights that start at zero would hide the layers before them.
        parameter.data += 0.01 * torch.randn(parameter.shape, generator=generator).to(parameter)
    snapshot = Snapshot(model)
    factors = torch.linspace(0.3, 1.0, len(x)).to(x)
    with FixedDraws(model, x):
        with all_seeded(0):
            expected = one_example_gradients(model, x, y)
        is_random = draws_at_random(model, x)
        (_require_records_apart_at_random if is_random else _require_records_apart)(model, x, tolerance)
        attach_gradient(model)
        engine = make_engine(model)
        # Records can meet in such draws, as when they share one. They cannot if the model sees one at a time.
        if is_random and not isinstance(engine, SingleEngine):
            raise Unsupported("it is random beyond dropout and stochastic depth")
        with all_seeded(0):
            norms = engine.add(x.clone(), y, lambda norms: factors)
    if name := snapshot.written():
        raise Untrainable(f"its forward pass writes to {_own(name)!r}, which learns from the data without noise")
    true_norms = torch.stack([gradient.reshape(len(x), -1).norm(dim=1) for gradient in expected]).norm(dim=0)
    slack = tolerance * true_norms.max()
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    for name, parameter, gradients in zip(names, trainable_parameters(model), expected, strict=True):
        if not (parameter.grad - torch.tensordot(factors, gradients, 1)).norm() <= slack:
            raise Unsupported(f"its gradient for {_own(name)!r} differs from one-example autograd")
    if not ((norms - true_norms).abs() <= slack).all():
        raise Unsupported("its gradient norms differ from one-example autograd")
