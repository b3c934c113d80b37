"""Which ε, and how much data: a ladder of ε, the least on it that meets a policy, and else the rows that would."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from dpaudit import notices
from dpaudit.audits.card import Odds, odds_of
from dpaudit.config.settings import Settings
from dpaudit.engine.mechanism import DEFAULT_EPSILON
from dpaudit.errors import InputError
from dpaudit.gate.doubts import doubted
from dpaudit.gate.policy import SPANS_LIMIT, Policy
from dpaudit.gate.rules import RULES
from dpaudit.record import Record
from dpaudit.results import Check, Verdict
from dpaudit.studies.sweep.grid import grid_points
from dpaudit.studies.sweep.more_rows import Forecast, Forecaster, can_forecast
from dpaudit.studies.sweep.points import Point, Trial, require_any, summarise, try_points, verdict_of
from dpaudit.studies.sweep.quality import Quality, fitting_metric, quality_of
from dpaudit.tasks import METRICS
from dpaudit.tasks.metric import Metric

EPSILONS = (0.1, 0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 8.0)
MULTIPLES, _FURTHER_MULTIPLES = (2, 4, 10), (30, 100)  # Of the rows. The latter are tried only for a policy.
_MEMBERSHIP_RULES = {name for name, rule in RULES.items() if rule.section == "membership"}
_NEAR_SHARE, _NEAR_OTHERWISE = 0.01, 0.02  # What counts as close to the figure without privacy.


class AtEpsilon(Quality):
    """The runs that aimed at one ε. Each spent at most that."""

    epsilon: float
    odds: Odds | None = None  # The most that any attack can do, as on a model's card.
    verdict: Verdict | None = None  # The worst over its seeds.
    unmet_rules: list[str] | None = None
    error: str | None = None  # Why a run was refused, or failed.

    @property
    def is_only_too_large(self) -> bool:
        """Whether it meets every rule but the limit on ε."""
        return self.unmet_rules == ["max_epsilon"] and not self.error


class Choice(Record):
    """Quality against ε and against the number of rows. No ε covers any of it."""

    metric: str
    by_epsilon: list[AtEpsilon]
    without_privacy: Quality
    rows: int  # The training rows at hand.
    more_of: Literal["rows", "users"]  # What a forecast multiplies. Further rows of the same users would not do.
    forecast_epsilon: float
    forecasts: list[Forecast]
    least_epsilon: float | None = None  # It meets the policy, and so does every larger one that the policy allows.
    times_rows: float | None = None  # If none does: so many times the rows are forecast to, at `forecast_epsilon`.
    checked_epsilon: float | None = None  # The ε that the result's `checks` are about.
    conclusion: str = ""


class Chosen(NamedTuple):
    """A choice, with all else that a sweep's result holds."""

    choice: Choice
    settings: Settings
    trials: list[Trial]
    forecast_trials: list[Trial]
    points: list[Point]
    checks: list[Check]


def choose_epsilon(settings: Settings, policy: Policy, seeds: int) -> Chosen:
    """Train as `train` would at each ε, and without privacy; forecast; and conclude."""
    most = policy.limits.get("max_epsilon")
    _refuse_fixed_noise(settings, most)
    target = most or settings.epsilon or DEFAULT_EPSILON
    epsilons = sorted({*EPSILONS, target, settings.epsilon or target})
    settings = settings.replace(grid={"epsilon": [*map(_written, epsilons), "none"]}, audits=_audits(settings, policy))
    with notices.collect() as on_reading:
        grid = grid_points(settings, seeds, learns_classes=True)
    trials = try_points(grid, settings, "Sweeping")
    trials = [replace(trial, warnings=[*on_reading, *trial.warnings]) for trial in trials]
    *private, plain = trials
    require_any(private[::-1])

    finished = next(trial for trial in private if trial.runs)
    metric = fitting_metric(finished.figures[0])
    checks = [doubted(trial.checks(policy), trial.warnings) for trial in trials]
    ladder = [_at_epsilon(*each, metric) for each in zip(epsilons, private, checks, strict=False)]
    allowed = [each for each in ladder if most is None or each.epsilon <= most]
    least = least_passing(allowed)
    checked = least or allowed[-1].epsilon
    # What goes wrong only at an ε that nobody will take is no warning.
    in_focus = private[epsilons.index(checked if policy.has_rules else target)]
    notices.repeat(in_focus.warnings)

    at_target = epsilons.index(target)
    caveats = finished.runs[0].privacy.notices
    forecaster = Forecaster(grid[at_target], private[at_target], caveats, on_reading, settings, policy, metric)
    times = None
    if can_forecast(settings.run_config()):
        forecaster.add(*MULTIPLES)
        times = _search_rows(forecaster) if policy.has_rules and least is None else None

    choice = Choice(
        metric=metric.name,
        by_epsilon=ladder,
        without_privacy=Quality(**quality_of(plain.figures, metric)),
        rows=len(grid[0].dataset.train),
        more_of="users" if settings.has_users else "rows",
        forecast_epsilon=target,
        forecasts=forecaster.forecasts,
    )
    if policy.has_rules:
        choice = choice.replace(least_epsilon=least, times_rows=times, checked_epsilon=checked)
        conclusion = _about_policy(choice, allowed, policy, forecaster.checks)
    else:
        conclusion = _about_quality(choice)
    points = [summarise(trial, own) for trial, own in zip(trials, checks, strict=True) if trial.runs]
    # A forecast already says how many rows would do, and a count at today's quality would seem to contradict it.
    gate = in_focus.checks(policy, counts_rows=not choice.forecasts)
    return Chosen(choice.replace(conclusion=conclusion), settings, trials, forecaster.trials, points, gate)


def _refuse_fixed_noise(settings: Settings, most: float | None) -> None:
    if settings.flags & {"sigma", "no_privacy"}:
        raise InputError(
            "A sweep without `grid` or `methods` varies ε, so it cannot go with --sigma or --no-privacy. Leave it out."
        )
    if most == 0:
        raise InputError("No model that learns anything has ε = 0. Raise max_epsilon.")


def _written(epsilon: float) -> float:
    """So that a point is labelled 3, and not 3.0."""
    return int(epsilon) if epsilon.is_integer() else epsilon


def _audits(settings: Settings, policy: Policy) -> list[str]:
    """Those that were asked for, and those that the policy's rules read."""
    sections = [rule.section for rule in policy.rules if rule.section != "privacy"]
    return list(dict.fromkeys([*settings.audits, *sections, *["twin"] * policy.needs_baseline]))


def _at_epsilon(epsilon: float, trial: Trial, checks: list[Check], metric: Metric) -> AtEpsilon:
    verdict, unmet = verdict_of(checks)
    return AtEpsilon(epsilon=epsilon, **quality_of(trial.figures, metric)).with_known(
        odds=odds_of(trial.runs[0].privacy) if trial.runs else None,
        verdict=verdict,
        unmet_rules=unmet,
        error=trial.failures[0].error if trial.failures else None,
    )


def least_passing(allowed: Sequence[AtEpsilon]) -> float | None:
    """The least ε from which all pass. A pass below one that does not may be luck, unless that one only leaks more."""
    least = None
    for each in reversed(allowed):
        if each.verdict == "pass":
            least = each.epsilon
        elif each.error or not _MEMBERSHIP_RULES.issuperset(each.unmet_rules or ()):
            break
    return least


def _search_rows(forecaster: Forecaster) -> float | None:
    """The least multiple of the rows from which all that were tried pass."""

    def least() -> float | None:
        times = None
        for each in reversed(forecaster.forecasts):
            if each.verdict != "pass":
                break
            times = each.times
        return times

    if least() is None:
        forecaster.add(*_FURTHER_MULTIPLES)
    if times := least():
        too_few = max((each.times for each in forecaster.forecasts if each.times < times), default=1)
        forecaster.add(1.5 if too_few == 1 else float(f"{math.sqrt(too_few * times):.1g}"))
    return least()


# The sentence of conclusion.


def _about_quality(choice: Choice) -> str:
    """From where on privacy costs little."""
    metric, plain = METRICS[choice.metric], choice.without_privacy
    unit, ladder = metric.unit, [each for each in choice.by_epsilon if each.overall]
    top = ladder[-1]
    assert top.overall is not None
    reached = f"ε = {top.epsilon:g}, {metric.noun} is {unit.level(top.overall.mean)}"
    if plain.overall is None:
        return f"At {reached}."
    goal = plain.overall.mean
    near = _NEAR_SHARE if unit.is_share else _NEAR_OTHERWISE * (1 if unit.is_fraction else goal)
    first = None
    for each in reversed(ladder):
        if each.error or not each.overall or metric.badness(each.overall.mean) > metric.badness(goal) + near:
            break
        first = each
    if first is None:
        return f"Even at {reached}, against {unit.level(goal)} without privacy."
    margin = "a point" if unit.is_share else f"{near:.2g}"
    text = f"From ε = {first.epsilon:g} up, {metric.noun} is within {margin} of the {unit.level(goal)} without privacy"
    if first.worst and plain.worst:
        worst, without = unit.level(first.worst.mean), unit.level(plain.worst.mean)
        return f"{text}; there the worst slice has {worst}, against {without}."
    return f"{text}."


def _about_policy(choice: Choice, allowed: list[AtEpsilon], policy: Policy, checks: dict[float, list[Check]]) -> str:
    """`checks` are those of each forecast."""
    if choice.least_epsilon:
        text = f"The least ε tried that meets the policy is {choice.least_epsilon:g}"
        limits_quality = policy.max_gap is not None or any(rule.section != "privacy" for rule in policy.rules)
        return f"{text}." if limits_quality else f"{text}, but no rule asks that the model be of any use."
    top = allowed[-1]
    text = f"No ε up to {top.epsilon:g} {'meets' if top.verdict == 'fail' else 'is shown to meet'} the policy"
    if lucky := [each.epsilon for each in allowed if each.verdict == "pass"]:
        text = f"The policy is met at ε = {lucky[-1]:g} but not at {top.epsilon:g}, so that may be luck"
    elif larger := [each.epsilon for each in choice.by_epsilon if each.is_only_too_large]:
        text += f" (ε = {larger[0]:g} would)"
    if not choice.forecasts:
        return f"{text}."
    at, rows = f"at ε = {choice.forecast_epsilon:g}", choice.more_of
    if choice.times_rows:
        return f"{text}; about {choice.times_rows:g} times the {rows} are forecast to meet it {at}."
    times = choice.forecasts[-1].times
    unmet = [each for each in checks[times] if each.verdict != "pass"]
    if failing := [each.rule for each in unmet if each.verdict == "fail"]:
        reason = f"{times:g} times as many still break {failing[0]} {at}"
        return f"{text}, and more {rows} are not expected to help: {reason}."
    if (unmet[0].reason or "").startswith(SPANS_LIMIT):
        return f"{text}, and even {times:g} times the {rows} would leave {unmet[0].rule} too near its limit to call."
    return f"{text}, and more {rows} would not decide {unmet[0].rule}: {(unmet[0].reason or '').rstrip('.')}."
