"""Noisy descent on a strongly convex loss, of which only the last iterate is released."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.budgets.result import BudgetResult, Series
from dpaudit.errors import InputError
from dpaudit.privacy import hidden_state
from dpaudit.privacy.accounting import solve_noise
from dpaudit.privacy.statement import Privacy, default_delta


@dataclass(frozen=True)
class Spec:
    """Each field is the option of the same name."""

    records: int
    epochs: float
    lr: float
    convexity: float
    smoothness: float
    sigma: float | None
    epsilon: float | None
    delta: float | None
    batch_size: int | None
    momentum: float | None
    gaussian_start: bool
    sampling: str | None


def budget(spec: Spec) -> BudgetResult:
    """The least of the bounds that apply, and how each grows with the epochs."""
    batches = spec.records // (spec.batch_size or spec.records)
    _check(spec, batches)
    epochs, delta = int(spec.epochs), spec.delta or default_delta(spec.records)

    is_fresh = spec.sampling == "without-replacement"

    def bounds(z: float, epochs: int = epochs) -> dict[str, Any]:
        descent = hidden_state.Descent(z, batches, epochs, spec.lr, spec.convexity, spec.smoothness)
        if is_fresh:
            return hidden_state.fresh_subsets_bounds(descent, (spec.batch_size or spec.records) / spec.records, delta)
        return hidden_state.bounds(descent, delta, spec.gaussian_start)

    z = spec.sigma or solve_noise(lambda z: hidden_state.least(bounds(z))[0], spec.epsilon or 0, guess=10.0)
    final = bounds(z)
    epsilon, name = hidden_state.least(final)
    refused = {bound: lack for bound, lack in final.items() if isinstance(lack, str)}
    points = np.unique(np.geomspace(1, epochs, 8).round().astype(int)).tolist()
    by_epoch = [bounds(z, point) for point in points]
    values = {bound: [each[bound] for each in by_epoch] for bound in final if bound not in refused}
    assumptions = list(hidden_state.ASSUMPTIONS)
    if is_fresh:
        assumptions[2] = "Each step draws a fresh batch of a fixed size, in secret."
    if "chourasia" in values:
        assumptions.append("The start is drawn from N(0, 2σ²/λ).")
    neighbours = hidden_state.NEIGHBOURS
    privacy = Privacy.of(
        epsilon=epsilon, delta=delta, accountant=name, noise_multiplier=z, steps=epochs * batches, neighbours=neighbours
    )
    return BudgetResult(
        kind="hidden-state",
        privacy=privacy,
        neighbours=neighbours,
        assumptions=assumptions,
        summary=f"The least valid bound is {name}'s; composition alone gives ε = {final['composition']:.4g}.",
        series=[Series(title="ε as the epochs grow", variable="epochs", unit="ε", points=points, values=values)],
        refused=refused,
    )


def _check(spec: Spec, batches: int) -> None:
    if spec.sigma is None and spec.epsilon is None:
        raise InputError("budget hidden-state needs --sigma, or a target --epsilon.")
    if spec.epochs % 1 or not 1 <= batches <= 10**5:
        raise InputError(
            "The hidden-state bounds need whole --epochs, each of 1 to 100,000 batches. Check --batch-size."
        )
    if spec.sampling == "poisson":
        raise InputError("budget hidden-state takes --sampling shuffle or without-replacement.")
    if spec.sampling == "without-replacement" and spec.epochs * batches > 10**6:
        raise InputError("The bound for --sampling without-replacement is computed for at most a million steps.")
    if spec.momentum:
        raise InputError("The hidden-state bounds do not hold with momentum. Leave out --momentum.")
