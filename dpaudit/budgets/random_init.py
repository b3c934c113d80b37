"""One step of DP-GD from a hidden random start, for one named pair of data sets."""

from dataclasses import dataclass

import numpy as np

from dpaudit.budgets.result import BudgetResult, Series
from dpaudit.errors import InputError
from dpaudit.notices import caveat
from dpaudit.privacy.gaussian import gaussian_delta, gaussian_epsilon
from dpaudit.privacy.random_start import random_start_delta
from dpaudit.privacy.statement import Privacy
from dpaudit.privacy.tradeoff import least_epsilon


@dataclass(frozen=True)
class Spec:
    """Each field is the option of the same name."""

    sigma: float | None
    clip: float | None
    epsilon: float | None
    delta: float | None
    record_value: float
    start_std: float


def budget(spec: Spec) -> BudgetResult:
    """The δ at an ε, or the ε at a δ, beside what the worst start would give."""
    if spec.delta and spec.epsilon:
        raise InputError("budget random-init takes --epsilon or --delta, and answers with the other. Give only one.")
    clip, z = spec.clip or 2.0, spec.sigma or 0.5

    def worst_delta(epsilon: float) -> float:
        return gaussian_delta(1 / z, epsilon)

    def delta_of(epsilon: float) -> float:
        return min(random_start_delta(epsilon, spec.record_value, spec.start_std, clip, z * clip), worst_delta(epsilon))

    delta = delta_of(spec.epsilon) if spec.epsilon else spec.delta or 1e-5
    worst_epsilon = gaussian_epsilon(1 / z, max(delta, 1e-300))
    epsilon = spec.epsilon or least_epsilon(delta_of, delta, worst_epsilon)
    points = np.linspace(0, epsilon, 6).tolist()
    values = {"random start": list(map(delta_of, points)), "worst start": list(map(worst_delta, points))}
    neighbours = f"one named pair: with and without a record whose loss is ½(θ - {spec.record_value:g})²"
    privacy = Privacy.of(
        epsilon=epsilon,
        delta=delta,
        accountant="random start",
        noise_multiplier=z,
        max_grad_norm=clip,
        steps=1,
        neighbours=neighbours,
    )
    return BudgetResult(
        kind="random-init",
        privacy=privacy.with_caveats(caveat("named-pair")),
        neighbours=neighbours,
        assumptions=[f"One full-batch step from a start drawn from N(0, {spec.start_std:g}²), whatever the data."],
        summary=f"From the worst start, the same δ would need ε = {worst_epsilon:.4g}.",
        series=[Series(title="δ at each ε", variable="ε", unit="δ", points=points, values=values)],
    )
