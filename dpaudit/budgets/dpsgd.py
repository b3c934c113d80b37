"""DP-SGD with Poisson sampling."""

import math
from dataclasses import dataclass

import numpy as np

from dpaudit import notices
from dpaudit.budgets.result import BudgetResult, tradeoff
from dpaudit.errors import InputError
from dpaudit.privacy.accounting import calibrate, spent
from dpaudit.privacy.gaussian import gaussian_delta
from dpaudit.privacy.ledger import ledger_of, spent_by
from dpaudit.privacy.statement import Privacy, default_delta

_NEIGHBOURS = "add or remove one record"
_ASSUMPTIONS = [
    "Each record joins each batch independently (Poisson sampling). Shuffled batches are not covered.",
    "Each record's gradient is clipped, and every step's result may be seen.",
]


@dataclass(frozen=True)
class Spec:
    """Each field is the option of the same name."""

    sigma: float | None
    epsilon: float | None
    delta: float | None
    sample_rate: float | None
    records: int | None
    batch_size: int | None
    steps: int | None
    epochs: float | None
    fpr: list[float]


def budget(spec: Spec) -> BudgetResult:
    """The ε of a noise multiplier, or the noise multiplier for an ε."""
    if spec.sigma is None and spec.epsilon is None:
        raise InputError("budget dpsgd needs --sigma, or a target --epsilon.")
    rate = _sample_rate(spec)
    steps = _steps(spec, rate)
    delta = spec.delta or default_delta(spec.records or 1)
    if spec.records and delta >= 1 / spec.records:
        notices.warn("delta-too-large", delta=delta, units=spec.records, advised=default_delta(spec.records))
    z = spec.sigma or calibrate(spec.epsilon, rate, steps, delta)
    ledger = ledger_of(((z, rate, steps),))
    epsilon, accountant = spent_by(ledger, delta)
    privacy = Privacy.of(
        epsilon=epsilon,
        delta=delta,
        accountant=accountant,
        noise_multiplier=z,
        sample_rate=rate,
        steps=steps,
        neighbours=_NEIGHBOURS,
        ledger=ledger,
    )
    return BudgetResult(
        kind="dpsgd",
        privacy=privacy,
        neighbours=_NEIGHBOURS,
        assumptions=_ASSUMPTIONS,
        summary=f"Noise multiplier {math.ceil(z * 1e4) / 1e4:g}, over {steps:,} steps at sample rate {rate:.4g}.",
        tradeoff=tradeoff(_curve(z, rate, steps, epsilon, delta), spec.fpr),
    )


def _sample_rate(spec: Spec) -> float:
    if spec.sample_rate is not None:
        if spec.batch_size:
            raise InputError("--sample-rate and --batch-size exclude each other; give only one.")
        return spec.sample_rate
    if spec.records is None or spec.batch_size is None:
        raise InputError("budget dpsgd needs --sample-rate, or --records and --batch-size.")
    if spec.batch_size > spec.records:
        raise InputError("--batch-size cannot exceed --records. Lower it.")
    return spec.batch_size / spec.records


def _steps(spec: Spec, rate: float) -> int:
    if spec.steps:
        return spec.steps
    if spec.epochs is None or spec.epochs / rate > 10**9:
        raise InputError("budget dpsgd needs --steps or --epochs, for at most a billion steps.")
    return max(1, round(spec.epochs / rate))


def _curve(z: float, rate: float, steps: int, epsilon: float, delta: float) -> list[tuple[float, float]]:
    """(ε, δ) pairs that the mechanism satisfies."""
    if rate == 1:
        return [(each, gaussian_delta(math.sqrt(steps) / z, each)) for each in np.linspace(0, epsilon + 1, 2000)]
    deltas = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.25, 0.4, 0.6)
    return [(spent(((z, rate, steps),), each).epsilon, each) for each in (delta, *deltas)]
