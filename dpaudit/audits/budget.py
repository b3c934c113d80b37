"""What does a mechanism cost, with no training? One function for each kind."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from dpaudit.audits.results import Result
from dpaudit.config import Settings
from dpaudit.errors import InputError, suggest
from dpaudit.privacy import hidden_state, initial_kl
from dpaudit.privacy.accounting import calibrate, solve_noise, spent
from dpaudit.privacy.gaussian import gaussian_delta, gaussian_epsilon
from dpaudit.privacy.plan import Privacy, default_delta
from dpaudit.privacy.random_start import random_start_delta
from dpaudit.privacy.shuffle import shuffle_delta
from dpaudit.privacy.tradeoff import best_true_positive_rates, least_epsilon
from dpaudit.record import Record


class Attainable(Record):
    fpr: float
    tpr: float  # No attack can exceed this.


class Series(Record):
    """Several figures against one variable. A figure whose conditions fail is left out, and `refused` says why."""

    title: str
    variable: str
    unit: str
    points: list[float]
    values: dict[str, list[float]]


class BudgetResult(Result):
    command: Literal["budget"] = "budget"
    kind: str
    neighbours: str
    assumptions: list[str]
    summary: str
    tradeoff: list[Attainable] | None = None
    series: list[Series] | None = None
    refused: dict[str, str] | None = None


def _need(settings: Settings, kind: str, *names: str) -> list[Any]:
    if absent := ["--" + name.replace("_", "-") for name in names if getattr(settings, name) is None]:
        raise InputError(f"budget {kind} needs {' and '.join(absent)}.")
    return [getattr(settings, name) for name in names]


def _need_noise(settings: Settings, kind: str) -> None:
    if settings.sigma is None and settings.epsilon is None:
        raise InputError(f"budget {kind} needs --sigma, or a target --epsilon.")


def _privacy(epsilon: float, delta: float, accountant: str, **details: Any) -> Privacy:
    known = {"epsilon": epsilon, "delta": delta, "accountant": accountant} | details
    return Privacy.model_validate(Privacy.unknown("").model_dump(exclude={"reason"}) | known)


def _tradeoff(pairs: Iterable[tuple[float, float]], settings: Settings) -> list[Attainable]:
    rates = sorted(settings.fpr or [0.0001, 0.001, 0.01, 0.05, 0.1, 0.25, 0.5])
    return [Attainable(fpr=x, tpr=y) for x, y in zip(rates, best_true_positive_rates(pairs, rates), strict=True)]


def _dpsgd(settings: Settings) -> dict[str, Any]:
    _need_noise(settings, "dpsgd")
    rate, records = settings.sample_rate, settings.records
    if rate is None:
        if records is None or settings.batch_size is None:
            raise InputError("budget dpsgd needs --sample-rate, or --records and --batch-size.")
        if settings.batch_size > records:
            raise InputError("--batch-size cannot exceed --records. Lower it.")
        rate = settings.batch_size / records
    elif settings.batch_size:
        raise InputError("--sample-rate and --batch-size exclude each other; give only one.")
    if settings.steps is None and (settings.epochs is None or settings.epochs / rate > 10**9):
        raise InputError("budget dpsgd needs --steps or --epochs, for at most a billion steps.")
    steps, delta = (
        settings.steps or max(1, round((settings.epochs or 0) / rate)),
        settings.delta or default_delta(records or 1),
    )
    z = settings.sigma or calibrate(settings.epsilon, rate, steps, delta)
    history = ((z, rate, steps),)
    epsilon, accountant = spent(history, delta)
    if rate == 1:
        pairs = [(each, gaussian_delta(math.sqrt(steps) / z, each)) for each in np.linspace(0, epsilon + 1, 2000)]
    else:
        deltas = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.25, 0.4, 0.6)
        pairs = [(spent(history, each).epsilon, each) for each in (delta, *deltas)]
    return {
        "privacy": _privacy(epsilon, delta, accountant, noise_multiplier=z, sample_rate=rate, steps=steps),
        "neighbours": "add or remove one record",
        "assumptions": [
            "Each record joins each batch independently (Poisson sampling). Shuffled batches are not covered.",
            "Each record's gradient is clipped, and every step's result may be seen.",
        ],
        "summary": f"Noise multiplier {math.ceil(z * 1e4) / 1e4:g}, over {steps:,} steps at sample rate {rate:.4g}.",
        "tradeoff": _tradeoff(pairs, settings),
        "warnings": ["δ is at least 1/N, which would allow whole records to be published."]
        if records and delta >= 1 / records
        else [],
    }


def _hidden_state(settings: Settings) -> dict[str, Any]:
    _need_noise(settings, "hidden-state")
    records, epochs, lr, convexity, smoothness = _need(
        settings, "hidden-state", "records", "epochs", "lr", "convexity", "smoothness"
    )
    batches, delta = records // (settings.batch_size or records), settings.delta or default_delta(records)
    if epochs % 1 or not 1 <= batches <= 10**5:
        raise InputError(
            "The hidden-state bounds need whole --epochs, each of 1 to 100,000 batches. Check --batch-size."
        )
    if settings.momentum:
        raise InputError("The hidden-state bounds do not hold with momentum. Leave out --momentum.")
    run = hidden_state.Descent(1.0, batches, int(epochs), lr, convexity, smoothness)

    def bounds(z: float, epochs: int = run.epochs) -> dict[str, float | str]:
        return hidden_state.bounds(replace(run, noise_multiplier=z, epochs=epochs), delta, settings.gaussian_start)

    z = settings.sigma or solve_noise(lambda z: hidden_state.least(bounds(z))[0], settings.epsilon or 0, 10.0)
    epsilon, name = hidden_state.least(final := bounds(z))
    points = np.unique(np.geomspace(1, epochs, 8).round().astype(int)).tolist()
    by_epoch = [bounds(z, point) for point in points]
    refused = {key: value for key, value in final.items() if isinstance(value, str)}
    values = {key: [each[key] for each in by_epoch] for key in final if key not in refused}
    return {
        "privacy": _privacy(epsilon, delta, name, noise_multiplier=z, steps=run.epochs * batches),
        "neighbours": hidden_state.NEIGHBOURS,
        "assumptions": hidden_state.ASSUMPTIONS + ["The start is drawn from N(0, 2σ²/λ)."] * ("chourasia" in values),
        "summary": f"The least valid bound is {name}'s; composition alone gives ε = {final['composition']:.4g}.",
        "series": [Series(title="ε as the epochs grow", variable="epochs", unit="ε", points=points, values=values)],
        "refused": refused,
    }


def _shuffle(settings: Settings) -> dict[str, Any]:
    users, local = _need(settings, "shuffle", "users", "local_epsilon")
    delta, restricted = settings.delta or default_delta(users), settings.restricted_randomiser

    def delta_of(epsilon: float) -> float:
        return shuffle_delta(users, local, epsilon, restricted)

    epsilon = least_epsilon(delta_of, delta, local)
    scope = (
        "The randomiser is of the restricted class for which the clone rate 2/(e^ε₀ + 1) is proved."
        if restricted
        else "The randomiser may be any that is ε₀-locally private."
    )
    return {
        "privacy": _privacy(epsilon, delta, "shuffle", unit="user"),
        "neighbours": "replace one user's value",
        "assumptions": [
            "Each user sends one report through the same randomiser, and a trusted shuffler hides who sent which.",
            scope,
            "This does not cover DP-SGD with shuffled batches.",
        ],
        "summary": f"Shuffling {users:,} reports amplifies a local ε of {local:g}.",
        "tradeoff": _tradeoff([(each, delta_of(each)) for each in (*np.linspace(0, epsilon, 40), local)], settings),
    }


def _random_init(settings: Settings) -> dict[str, Any]:
    clip, z = settings.clip or 2.0, settings.sigma or 0.5
    if settings.delta and settings.epsilon:
        raise InputError("budget random-init takes --epsilon or --delta, and answers with the other. Give only one.")

    def delta_of(epsilon: float) -> float:
        return min(
            random_start_delta(epsilon, settings.record_value, settings.start_std, clip, z * clip),
            gaussian_delta(1 / z, epsilon),
        )

    delta = delta_of(settings.epsilon) if settings.epsilon else settings.delta or 1e-5
    fixed = gaussian_epsilon(1 / z, max(delta, 1e-300))
    epsilon = settings.epsilon or least_epsilon(delta_of, delta, fixed)
    points = np.linspace(0, epsilon, 6).tolist()
    values = {
        "random start": [delta_of(each) for each in points],
        "worst start": [gaussian_delta(1 / z, each) for each in points],
    }
    caveat = "This holds for the one named pair of data sets. It is not a guarantee for all neighbours."
    return {
        "privacy": _privacy(
            epsilon, delta, "random start", noise_multiplier=z, max_grad_norm=clip, steps=1, caveats=[caveat]
        ),
        "neighbours": f"one named pair: with and without a record whose loss is ½(θ - {settings.record_value:g})²",
        "assumptions": [
            f"One full-batch step from a start drawn from N(0, {settings.start_std:g}²), whatever the data."
        ],
        "summary": f"From the worst start, the same δ would need ε = {fixed:.4g}.",
        "series": [Series(title="δ at each ε", variable="ε", unit="δ", points=points, values=values)],
    }


def _init(settings: Settings) -> dict[str, Any]:
    shape, estimate = (settings.inputs, settings.output_count, settings.records or 1000), None
    width, depth, sigma = settings.width or 64, settings.depth, settings.langevin_noise
    time = (settings.lr or 0.01) * (settings.steps or 100)
    if settings.given("data"):
        from dpaudit.audits.initial_kl_estimate import estimate_kl

        shape, estimate = estimate_kl(settings, width, depth, settings.lr or 0.01, settings.steps or 100, sigma)
    inputs, outputs, records = shape

    def series(variable: str, points: list[int], size: Callable[[int], tuple[int, int]]) -> Series:
        values = {
            scheme: [
                initial_kl.kl_bound(
                    initial_kl.gradient_scale(scheme, inputs, size(p)[0], outputs, size(p)[1]), time, records, sigma
                )
                for p in points
            ]
            for scheme in initial_kl.SCHEMES
        }
        return Series(
            title=f"The KL bound against {variable}", variable=variable, unit="KL", points=points, values=values
        )

    found = [
        series("depth", sorted({2, 3, 4, 6, 8, 12, depth}), lambda point: (width, point)),
        series("width", sorted({16, 64, 256, 1024, width}), lambda point: (point, depth)),
    ]
    assumptions = [
        "Unclipped full-batch Langevin descent, adding N(0, 2 × lr × σ²) to each weight at each step.",
        "The bound is for a fully connected ReLU network linearised at its start, with ‖x‖² at most the inputs.",
    ]
    if estimate:
        title = "The estimate on the real network, for the worst record removed (no bound)"
        found.append(
            Series(
                title=title, variable="depth", unit="KL", points=[depth], values={k: [v] for k, v in estimate.items()}
            )
        )
    return {
        "privacy": Privacy.unknown("these figures bound KL divergence, which is weaker than any ε"),
        "neighbours": "replace one record",
        "assumptions": assumptions,
        "summary": f"{inputs} inputs, {outputs} outputs, {records:,} records, "
        f"width {width}, depth {depth}, time {time:g}, σ {sigma:g}.",
        "series": found,
    }


KINDS = {
    "dpsgd": _dpsgd,
    "hidden-state": _hidden_state,
    "shuffle": _shuffle,
    "random-init": _random_init,
    "init": _init,
}


def budget_of(kind: str, settings: Settings) -> BudgetResult:
    if kind not in KINDS:
        raise InputError(f"Unknown kind of budget {kind!r}. {suggest(kind, KINDS)}")
    fields: dict[str, Any] = {"kind": kind, "warnings": []} | KINDS[kind](settings)
    fields["privacy"] = fields["privacy"].model_copy(update={"neighbours": fields["neighbours"]})
    return BudgetResult.model_validate(fields)
