"""DP-SGD, with Poisson sampling or with shuffled batches."""

import math
from dataclasses import dataclass

import numpy as np

from dpaudit import notices
from dpaudit.budgets.result import BudgetResult, tradeoff
from dpaudit.errors import InputError
from dpaudit.privacy.accounting import calibrate, privacy_curve, solve_noise
from dpaudit.privacy.gaussian import gaussian_delta
from dpaudit.privacy.ledger import ledger_of, spent_by
from dpaudit.privacy.shuffled_batches import lower_epsilon, upper_epsilon
from dpaudit.privacy.statement import Privacy, default_delta

NEIGHBOURS = "add or remove one record"
_ZEROED = "replace one record by one that adds nothing"
ASSUMPTIONS = [
    "Each record joins each batch independently (Poisson sampling). Shuffled batches are not covered.",
    "Each record's gradient is clipped, and every step's result may be seen.",
]


@dataclass(frozen=True)
class RunSpec:
    """One run of DP-SGD. Each field is the option of the same name."""

    sigma: float | None
    epsilon: float | None
    delta: float | None
    sample_rate: float | None
    records: int | None
    batch_size: int | None
    steps: int | None
    epochs: float | None
    sampling: str | None


@dataclass(frozen=True)
class Spec(RunSpec):
    """A run, and the false-positive rates to tabulate."""

    fpr: list[float]


def budget(spec: Spec) -> BudgetResult:
    """The ε of a noise multiplier, or the noise multiplier for an ε."""
    if spec.sigma is None and spec.epsilon is None:
        raise InputError("budget dpsgd needs --sigma, or a target --epsilon.")
    rate, steps, delta = schedule_of(spec)
    if spec.sampling == "shuffle":
        return _shuffled(spec, rate, steps, delta)
    if spec.sampling not in (None, "poisson"):
        raise InputError("budget dpsgd takes --sampling poisson or shuffle.")
    z = spec.sigma or calibrate(spec.epsilon, rate, steps, delta)
    history = ((z, rate, steps),)
    ledger = ledger_of(history)
    epsilon, accountant = spent_by(ledger, delta)
    privacy = Privacy.of(
        epsilon=epsilon,
        delta=delta,
        accountant=accountant,
        noise_multiplier=z,
        sample_rate=rate,
        steps=steps,
        neighbours=NEIGHBOURS,
        ledger=ledger,
    )
    return BudgetResult(
        kind="dpsgd",
        privacy=privacy,
        neighbours=NEIGHBOURS,
        assumptions=ASSUMPTIONS,
        summary=f"Noise multiplier {math.ceil(z * 1e4) / 1e4:g}, over {steps:,} steps at sample rate {rate:.4g}.",
        tradeoff=tradeoff(privacy_curve(history, delta), spec.fpr),
    )


def _shuffled(spec: Spec, rate: float, steps: int, delta: float) -> BudgetResult:
    # An epoch that is begun counts in full. One that drops its short last batch is over soonest.
    batches = math.floor(1 / rate + 1e-9)
    epochs = math.ceil(spec.epochs or steps / batches)
    z = spec.sigma or solve_noise(lambda z: upper_epsilon(z, epochs, delta), spec.epsilon or 0, guess=2.0)
    figures = {"delta": delta, "noise_multiplier": z, "steps": steps, "neighbours": _ZEROED}
    mu = math.sqrt(epochs) / z
    pairs = [(each, gaussian_delta(mu, each)) for each in np.linspace(0, upper_epsilon(z, epochs, delta) + 1, 2000)]
    result = BudgetResult(
        kind="dpsgd",
        privacy=Privacy.of(epsilon=upper_epsilon(z, epochs, delta), accountant="gaussian", **figures),
        neighbours=_ZEROED,
        assumptions=["Each record is in at most one batch of each epoch.", ASSUMPTIONS[1]],
        summary=f"Noise multiplier {math.ceil(z * 1e4) / 1e4:g}, for {epochs:,} shuffled epoch(s).",
        tradeoff=tradeoff(pairs, spec.fpr),
        poisson_epsilon=spent_by(ledger_of(((z, rate, steps),)), delta).epsilon,
    )
    # The lower bound is that of a whole first epoch.
    return result.with_known(
        epsilon_lower_bound=lower_epsilon(z, math.ceil(1 / rate - 1e-9), delta) if steps >= batches else None
    )


def schedule_of(spec: RunSpec) -> tuple[float, int, float]:
    """The sample rate, the steps and δ."""
    rate = _sample_rate(spec)
    delta = spec.delta or default_delta(spec.records or 1)
    if spec.records and delta >= 1 / spec.records:
        notices.warn("delta-too-large", delta=delta, units=spec.records, advised=default_delta(spec.records))
    return rate, _steps(spec, rate), delta


def _sample_rate(spec: RunSpec) -> float:
    if spec.sample_rate is not None:
        if spec.batch_size:
            raise InputError("--sample-rate and --batch-size exclude each other; give only one.")
        return spec.sample_rate
    if spec.records is None or spec.batch_size is None:
        raise InputError("This budget needs --sample-rate, or --records and --batch-size.")
    if spec.batch_size > spec.records:
        raise InputError("--batch-size cannot exceed --records. Lower it.")
    return spec.batch_size / spec.records


def _steps(spec: RunSpec, rate: float) -> int:
    if spec.steps:
        return spec.steps
    if spec.epochs is None or spec.epochs / rate > 10**9:
        raise InputError("This budget needs --steps or --epochs, for at most a billion steps.")
    return max(1, round(spec.epochs / rate))
