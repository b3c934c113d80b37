"""`budget`: what a mechanism costs, without training. `_KINDS`, at the end, lists the mechanisms and their options."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from dpaudit import notices
from dpaudit.audits.account import account_for
from dpaudit.config.commands import BudgetOptions
from dpaudit.config.run import ColumnOptions, DataConfig, SourceOptions
from dpaudit.config.settings import Settings, flag_of
from dpaudit.errors import InputError, counted, suggest
from dpaudit.notices import caveat
from dpaudit.privacy import hidden_state
from dpaudit.privacy.account import Charge
from dpaudit.privacy.accounting import calibrate, gaussian_delta, gaussian_epsilon, privacy_curve, solve_noise, spent
from dpaudit.privacy.charging import Price, largest_epsilon
from dpaudit.privacy.ledger import ledger_of
from dpaudit.privacy.other_bounds import (
    SCHEMES,
    Langevin,
    gradient_scale,
    kl_bound,
    random_start_delta,
    shuffle_delta,
    shuffled_batches_epsilon,
    shuffled_batches_lower_bound,
)
from dpaudit.privacy.risk import best_true_positive_rates, least_epsilon
from dpaudit.privacy.statement import USUAL_DELTA, Privacy, default_delta
from dpaudit.record import Record
from dpaudit.results import Result

_USUAL_RATES = (0.0001, 0.001, 0.01, 0.05, 0.1, 0.25, 0.5)  # Of false positives.
_RUN_DISTRIBUTIONS = {"logarithmic": 0.0, "geometric": 1.0, "poisson": math.inf}  # As dp-accounting's shapes.
_MOST_REAL_STEPS = 100_000
_ADD_OR_REMOVE = "add or remove one record"
_DPSGD_ASSUMPTIONS = [
    "Each record joins each batch independently (Poisson sampling). Shuffled batches are not covered.",
    "Each record's gradient is clipped, and every step's result may be seen.",
]
_TUNING_ASSUMPTIONS = [
    "The number of runs is drawn from this distribution, and stays secret.",
    "Only the best run is shown. The others and their scores stay secret.",
    "Each run's score comes from public data, or is itself private and counted in that run.",
    "Each run draws its settings independently, and none spends more than the run described.",
]
_ACCOUNT_ASSUMPTIONS = [
    "Every run on these people is charged to this one file. Each may be chosen after seeing the earlier ones.",
    "Each run's own caveats hold for the total too.",
]
_INIT_ASSUMPTIONS = [
    "Unclipped full-batch Langevin descent, adding N(0, 2 × lr × σ²) to each weight at each step.",
    "The bound is for a fully connected ReLU network linearised at its start, with ‖x‖² at most the inputs.",
]


class Attainable(Record):
    """No attack with this false-positive rate can exceed this true-positive rate."""

    fpr: float
    tpr: float


class Series(Record):
    """Several figures against one variable. A figure whose conditions fail is left out, and `refused` says why."""

    title: str
    variable: str
    unit: str
    points: list[float]
    values: dict[str, list[float]]


class BudgetResult(Result):
    """The answer of `budget`."""

    command: Literal["budget"] = "budget"
    shows_private_data: ClassVar[bool] = False
    kind: str
    neighbours: str
    assumptions: list[str]
    summary: str
    tradeoff: list[Attainable] | None = None
    series: list[Series] | None = None
    # To set beside the ε. None of them is a guarantee for this mechanism.
    epsilon_lower_bound: float | None = None  # Of shuffled batches: no analysis can give less.
    poisson_epsilon: float | None = None  # The figure that is wrongly quoted for them.
    one_run_epsilon: float | None = None  # Of a search.
    composed_epsilon: float | None = None  # Of its mean number of runs, if all are shown.
    refused: dict[str, str] | None = None
    # Of an account, whose total is `privacy`.
    cap: float | None = None
    left: float | None = None  # The largest --epsilon of one more run.
    runs: list[Charge] | None = None


def measure_budget(name: str, settings: Settings, offered: Sequence[str]) -> BudgetResult:
    """The answer for one kind. Of the options `offered` for all kinds, it refuses a flag that it would ignore."""
    if name not in _KINDS:
        raise InputError(f"Unknown kind of budget {name!r}. {suggest(name, _KINDS)}")
    kind = _KINDS[name]
    used = {*kind.needs, *kind.takes}
    if "data" in used and settings.given("data"):
        used |= {*SourceOptions.model_fields, *ColumnOptions.model_fields}
    unused = [option for option in offered if settings.given(option) and option not in used]
    if flags := " or ".join(flag_of(option) for option in unused if option in settings.flags):
        taken = ", ".join(flag_of(option) for option in offered if option in used)
        raise InputError(f"budget {name} has no use for {flags}, so its answer would not reflect it. It takes {taken}.")
    # A config may serve many commands and kinds, so its keys get a warning at most.
    if keys := [option for option in unused if option in BudgetOptions.model_fields]:
        notices.warn("budget-keys-unused", kind=name, keys=keys)
    if absent := [flag_of(option) for option in kind.needs if getattr(settings, option) is None]:
        raise InputError(f"budget {name} needs {' and '.join(absent)}.")
    if kind.needs_noise and settings.sigma is None and settings.epsilon is None:
        raise InputError(f"budget {name} needs --sigma, or a target --epsilon.")
    return kind.answer(settings)


def _tradeoff(pairs: Iterable[tuple[float, float]], false_positive_rates: Sequence[float]) -> list[Attainable]:
    """The best possible attack on a mechanism with these (ε, δ) pairs, at these rates or the usual ones."""
    rates = sorted(false_positive_rates or _USUAL_RATES)
    best = best_true_positive_rates(pairs, rates)
    return [Attainable(fpr=fpr, tpr=tpr) for fpr, tpr in zip(rates, best, strict=True)]


def _dpsgd(settings: Settings) -> BudgetResult:
    """The ε of a noise multiplier, or the noise multiplier for an ε."""
    rate, steps, delta = _schedule(settings)
    if settings.sampling == "shuffle":
        return _shuffled_batches(settings, rate, steps, delta)
    if settings.sampling not in (None, "poisson"):
        raise InputError("budget dpsgd takes --sampling poisson or shuffle.")
    z = settings.sigma or calibrate(settings.epsilon, rate, steps, delta)
    history = ((z, rate, steps),)
    epsilon, accountant = spent(history, delta)
    privacy = Privacy.of(
        epsilon=epsilon,
        delta=delta,
        accountant=accountant,
        noise_multiplier=z,
        sample_rate=rate,
        steps=steps,
        neighbours=_ADD_OR_REMOVE,
        ledger=ledger_of(history),
    )
    return BudgetResult(
        kind="dpsgd",
        privacy=privacy,
        neighbours=_ADD_OR_REMOVE,
        assumptions=_DPSGD_ASSUMPTIONS,
        summary=f"Noise multiplier {math.ceil(z * 1e4) / 1e4:g}, over {steps:,} steps at sample rate {rate:.4g}.",
        tradeoff=_tradeoff(privacy_curve(history, delta), settings.fpr),
    )


def _shuffled_batches(settings: Settings, rate: float, steps: int, delta: float) -> BudgetResult:
    # An epoch that is begun counts in full. One that drops its short last batch is over soonest.
    batches = math.floor(1 / rate + 1e-9)
    epochs = math.ceil(settings.epochs or steps / batches)

    def epsilon_at(z: float) -> float:
        return shuffled_batches_epsilon(z, epochs, delta)

    z = settings.sigma or solve_noise(epsilon_at, settings.epsilon or 0, guess=2.0)
    neighbours = "replace one record by one that adds nothing"
    figures = {"delta": delta, "noise_multiplier": z, "steps": steps, "neighbours": neighbours}
    as_full_batches = ((z, 1.0, epochs),)
    result = BudgetResult(
        kind="dpsgd",
        privacy=Privacy.of(epsilon=epsilon_at(z), accountant="gaussian", **figures),
        neighbours=neighbours,
        assumptions=["Each record is in at most one batch of each epoch.", _DPSGD_ASSUMPTIONS[1]],
        summary=f"Noise multiplier {math.ceil(z * 1e4) / 1e4:g}, for {counted(epochs, 'shuffled epoch')}.",
        tradeoff=_tradeoff(privacy_curve(as_full_batches, delta), settings.fpr),
        poisson_epsilon=spent(((z, rate, steps),), delta).epsilon,
    )
    if steps < batches:  # The lower bound is that of a whole first epoch.
        return result
    return result.replace(epsilon_lower_bound=shuffled_batches_lower_bound(z, math.ceil(1 / rate - 1e-9), delta))


def _schedule(settings: Settings) -> tuple[float, int, float]:
    """The sample rate, the steps and δ."""
    rate = _sample_rate(settings)
    delta = settings.delta or default_delta(settings.records or 1)
    if settings.records and delta >= 1 / settings.records:
        notices.warn("delta-too-large", delta=delta, units=settings.records, advised=default_delta(settings.records))
    return rate, _steps(settings, rate), delta


def _sample_rate(settings: Settings) -> float:
    if settings.sample_rate is not None:
        if settings.batch_size:
            raise InputError("--sample-rate and --batch-size exclude each other; give only one.")
        return settings.sample_rate
    if settings.records is None or settings.batch_size is None:
        raise InputError("This budget needs --sample-rate, or --records and --batch-size.")
    if settings.batch_size > settings.records:
        raise InputError("--batch-size cannot exceed --records. Lower it.")
    return settings.batch_size / settings.records


def _steps(settings: Settings, rate: float) -> int:
    if settings.steps:
        return settings.steps
    if settings.epochs is None or settings.epochs / rate > 10**9:
        raise InputError("This budget needs --steps or --epochs, for at most a billion steps.")
    return max(1, round(settings.epochs / rate))


def _tuning(settings: Settings) -> BudgetResult:
    """A search over a random number of runs, of which only the best is shown (Papernot and Steinke 2022).

    Its ε is set beside that of one run and of a fixed number. A target ε is for the whole search.
    """
    assert settings.runs
    if settings.sampling not in (None, "poisson"):
        raise InputError("budget tuning is for Poisson sampling. Leave out --sampling.")
    rate, steps, delta = _schedule(settings)

    def epsilon_at(z: float) -> float:
        return _search_epsilon(z, rate, steps, delta, settings)

    z = settings.sigma or solve_noise(epsilon_at, settings.epsilon or 0, guess=2.0)
    fixed = math.ceil(settings.runs)
    one, composed = (spent(((z, rate, runs * steps),), delta).epsilon for runs in (1, fixed))
    figures = {"delta": delta, "noise_multiplier": z, "sample_rate": rate, "steps": steps}
    return BudgetResult(
        kind="tuning",
        privacy=Privacy.of(epsilon=epsilon_at(z), accountant="rdp", neighbours=_ADD_OR_REMOVE, **figures),
        neighbours=_ADD_OR_REMOVE,
        assumptions=[*_TUNING_ASSUMPTIONS, *_DPSGD_ASSUMPTIONS],
        summary=f"The best of a {settings.run_distribution} number of runs, {settings.runs:g} on average.",
        one_run_epsilon=one,
        composed_epsilon=composed,
    )


def _search_epsilon(z: float, rate: float, steps: int, delta: float, settings: Settings) -> float:
    import dp_accounting

    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z))
    run = dp_accounting.SelfComposedDpEvent(step, steps)
    search = dp_accounting.dp_event.RepeatAndSelectDpEvent(
        run, settings.runs, _RUN_DISTRIBUTIONS[settings.run_distribution]
    )
    epsilon = float(dp_accounting.rdp.RdpAccountant().compose(search).get_epsilon(delta))
    if not math.isfinite(epsilon):
        raise InputError("The noise is too small for any finite ε. Raise --sigma.")
    return epsilon


def _hidden_state(settings: Settings) -> BudgetResult:
    """Descent of which only the last iterate is released: the least bound, and how each grows with the epochs."""
    assert settings.records and settings.epochs and settings.lr and settings.convexity and settings.smoothness
    loss = settings.lr, settings.convexity, settings.smoothness
    batch_size = settings.batch_size or settings.records
    batches, rate = settings.records // batch_size, batch_size / settings.records
    _check_hidden_state(settings, settings.epochs, batches)
    epochs, delta = int(settings.epochs), settings.delta or default_delta(settings.records)
    is_fresh = settings.sampling == "without-replacement"

    def bounds(z: float, epochs: int = epochs) -> dict[str, Any]:
        descent = hidden_state.Descent(z, batches, epochs, *loss)
        if is_fresh:
            return hidden_state.fresh_subsets_bounds(descent, rate, delta)
        return hidden_state.bounds(descent, delta, settings.gaussian_start)

    z = settings.sigma or solve_noise(lambda z: hidden_state.least(bounds(z))[0], settings.epsilon or 0, guess=10.0)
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


def _check_hidden_state(settings: Settings, epochs: float, batches: int) -> None:
    if epochs % 1 or not 1 <= batches <= 10**5:
        raise InputError(
            "The hidden-state bounds need whole --epochs, each of 1 to 100,000 batches. Check --batch-size."
        )
    if settings.sampling == "poisson":
        raise InputError("budget hidden-state takes --sampling shuffle or without-replacement.")
    if settings.sampling == "without-replacement" and epochs * batches > 10**6:
        raise InputError("The bound for --sampling without-replacement is computed for at most a million steps.")
    if settings.momentum:
        raise InputError("The hidden-state bounds do not hold with momentum. Leave out --momentum.")


def _shuffle(settings: Settings) -> BudgetResult:
    """The central ε of locally private reports that pass through a shuffler."""
    users, local_epsilon = settings.users, settings.local_epsilon
    assert users and local_epsilon

    def delta_of(epsilon: float) -> float:
        return shuffle_delta(users, local_epsilon, epsilon, settings.restricted_randomiser)

    delta = settings.delta or default_delta(users)
    epsilon = least_epsilon(delta_of, delta, local_epsilon)
    scope = "The randomiser may be any that is ε₀-locally private."
    if settings.restricted_randomiser:
        scope = "The randomiser is of the restricted class for which the clone rate 2/(e^ε₀ + 1) is proved."
    pairs = [(each, delta_of(each)) for each in (*np.linspace(0, epsilon, 40), local_epsilon)]
    neighbours = "replace one user's value"
    return BudgetResult(
        kind="shuffle",
        privacy=Privacy.of(epsilon=epsilon, delta=delta, accountant="shuffle", unit="user", neighbours=neighbours),
        neighbours=neighbours,
        assumptions=[
            "Each user sends one report through the same randomiser, and a trusted shuffler hides who sent which.",
            scope,
            "This does not cover DP-SGD with shuffled batches.",
        ],
        summary=f"Shuffling {users:,} reports amplifies a local ε of {local_epsilon:g}.",
        tradeoff=_tradeoff(pairs, settings.fpr),
    )


def _random_init(settings: Settings) -> BudgetResult:
    """One step from a hidden random start: the δ at an ε, or the ε at a δ, beside what the worst start would give."""
    if settings.delta and settings.epsilon:
        raise InputError("budget random-init takes --epsilon or --delta, and answers with the other. Give only one.")
    clip, z = settings.clip or 2.0, settings.sigma or 0.5

    def worst_delta(epsilon: float) -> float:
        return gaussian_delta(1 / z, epsilon)

    def delta_of(epsilon: float) -> float:
        averaged = random_start_delta(epsilon, settings.record_value, settings.start_std, clip, z * clip)
        return min(averaged, worst_delta(epsilon))

    delta = delta_of(settings.epsilon) if settings.epsilon else settings.delta or USUAL_DELTA
    worst_epsilon = gaussian_epsilon(1 / z, max(delta, 1e-300))
    epsilon = settings.epsilon or least_epsilon(delta_of, delta, worst_epsilon)
    points = np.linspace(0, epsilon, 6).tolist()
    values = {"random start": list(map(delta_of, points)), "worst start": list(map(worst_delta, points))}
    neighbours = f"one named pair: with and without a record whose loss is ½(θ - {settings.record_value:g})²"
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
        assumptions=[f"One full-batch step from a start drawn from N(0, {settings.start_std:g}²), whatever the data."],
        summary=f"From the worst start, the same δ would need ε = {worst_epsilon:.4g}.",
        series=[Series(title="δ at each ε", variable="ε", unit="δ", points=points, values=values)],
    )


def _init(settings: Settings) -> BudgetResult:
    """The KL privacy loss under each way of drawing the first weights, against depth and against width.

    With --data, the loss is also estimated on those rows.
    """
    run = Langevin(
        settings.width or 64, settings.depth, settings.lr or 0.01, settings.steps or 100, settings.langevin_noise
    )
    inputs, outputs, records = settings.inputs, settings.output_count, settings.records or 1000
    estimated = []
    if settings.given("data"):
        if run.steps > _MOST_REAL_STEPS:
            raise InputError(f"With --data, every step is really taken, so --steps is limited to {_MOST_REAL_STEPS:,}.")
        from dpaudit.audits import initial_kl  # Only this needs torch.

        rows, layout = initial_kl.prepared_rows(settings.section(DataConfig), records)
        inputs, outputs, records = layout.shape[0], len(layout.classes), len(rows)
        by_scheme = initial_kl.estimate_kl(rows, layout, run, settings.seed or 0, settings.device)
        values = {scheme: [kl] for scheme, kl in by_scheme.items()}
        title = "The estimate on the real network, for the worst record removed (no bound)"
        estimated.append(Series(title=title, variable="depth", unit="KL", points=[run.depth], values=values))

    def bound(scheme: str, width: int, depth: int) -> float:
        return kl_bound(gradient_scale(scheme, inputs, width, outputs, depth), run.time, records, run.sigma)

    depths, widths = sorted({2, 3, 4, 6, 8, 12, run.depth}), sorted({16, 64, 256, 1024, run.width})
    by_depth = {scheme: [bound(scheme, run.width, depth) for depth in depths] for scheme in SCHEMES}
    by_width = {scheme: [bound(scheme, width, run.depth) for width in widths] for scheme in SCHEMES}
    neighbours = "replace one record"
    privacy = Privacy.unknown("these figures bound KL divergence, which is weaker than any ε")
    return BudgetResult(
        kind="init",
        privacy=privacy.replace(neighbours=neighbours),
        neighbours=neighbours,
        assumptions=_INIT_ASSUMPTIONS,
        summary=f"{inputs} inputs, {outputs} outputs, {records:,} records, "
        f"width {run.width}, depth {run.depth}, time {run.time:g}, σ {run.sigma:g}.",
        series=[
            Series(title="The KL bound against depth", variable="depth", unit="KL", points=depths, values=by_depth),
            Series(title="The KL bound against width", variable="width", unit="KL", points=widths, values=by_width),
            *estimated,
        ],
    )


def _account(settings: Settings) -> BudgetResult:
    """The runs on one set of people, and their total."""
    account = account_for(settings)
    total, unit = account.total(), (account.unit or "record").partition(" ")[0]
    neighbours = f"add or remove one {unit}"
    privacy = Privacy.of(epsilon=total.epsilon, delta=total.delta, accountant="gdp", unit=unit, neighbours=neighbours)
    left = None if account.cap is None else largest_epsilon(account, Price(1, USUAL_DELTA))
    summary = f"{settings.account} has {counted(total.runs, 'run')}."
    if left is not None:
        summary += f" The largest --epsilon that still fits is {left:g}." if left else " Nothing is left."
    return BudgetResult(
        kind="account",
        privacy=privacy.with_caveats(*total.notices).replace(account=total),
        neighbours=neighbours,
        assumptions=_ACCOUNT_ASSUMPTIONS,
        summary=summary,
        cap=account.cap,
        left=left,
        runs=account.runs,
    )


@dataclass(frozen=True)
class _Kind:
    answer: Callable[[Settings], BudgetResult]
    takes: tuple[str, ...]
    needs: tuple[str, ...] = ()  # The options that it cannot do without.
    needs_noise: bool = False  # Either --sigma or --epsilon.


_TARGET = ("sigma", "epsilon", "delta")
_RUN = (*_TARGET, "sample_rate", "records", "batch_size", "steps", "epochs", "sampling")
_KINDS = {
    "dpsgd": _Kind(_dpsgd, needs_noise=True, takes=(*_RUN, "fpr")),
    "tuning": _Kind(_tuning, needs=("runs",), needs_noise=True, takes=(*_RUN, "run_distribution")),
    "hidden-state": _Kind(
        _hidden_state,
        needs=("records", "epochs", "lr", "convexity", "smoothness"),
        needs_noise=True,
        takes=(*_TARGET, "batch_size", "momentum", "gaussian_start", "sampling"),
    ),
    "shuffle": _Kind(_shuffle, needs=("users", "local_epsilon"), takes=("delta", "restricted_randomiser", "fpr")),
    "random-init": _Kind(_random_init, takes=(*_TARGET, "clip", "record_value", "start_std")),
    "init": _Kind(
        _init,
        takes=("inputs", "output_count", "records", "width", "depth", "langevin_noise", "lr", "steps", "data"),
    ),
    "account": _Kind(_account, needs=("account",), takes=("delta",)),
}
