"""`sweep`: a grid of runs, or without a grid, the runs that help to choose ε."""

from typing import Literal

from dpaudit import notices
from dpaudit.config.settings import Settings
from dpaudit.engine.devices import find_device
from dpaudit.gate.policy import Policy
from dpaudit.privacy.statement import Privacy
from dpaudit.results import Check, Result, Verdict
from dpaudit.studies.sweep.choice import Choice, choose_epsilon
from dpaudit.studies.sweep.grid import grid_points
from dpaudit.studies.sweep.points import Failure, Point, Trial, best_settings, require_any, summarise, try_points
from dpaudit.tasks import task_of


class SweepResult(Result):
    """The answer of `sweep`."""

    command: Literal["sweep"] = "sweep"
    seeds: int
    computed: int
    reused: int
    results: list[Point]
    best: dict[str, dict[str, str]]  # For each headline figure, the settings with the best mean.
    failures: list[Failure]
    choice: Choice | None = None  # Of ε, for a sweep without `grid` and `methods`.


def run_sweep(settings: Settings, policy: Policy) -> SweepResult:
    """Every point's means across seeds. A run that fails is listed, and stops no other."""
    seeds = settings.seeds or 3
    settings = settings.with_defaults(seeds=seeds)
    find_device(settings.device)
    policy.check_units(task_of(settings).headline)
    if settings.given("data") and not (settings.grid or settings.methods):
        chosen = choose_epsilon(settings, policy, seeds)
        result = _result(chosen.settings, chosen.trials, chosen.points, chosen.forecast_trials)
        return result.replace(choice=chosen.choice, checks=chosen.checks)
    trials = try_points(grid_points(settings, seeds), settings, "Sweeping")
    require_any(trials)
    notices.repeat(each for trial in trials for each in trial.warnings)
    points = [summarise(trial, trial.checks(policy)) for trial in trials if trial.runs]
    result = _result(settings, trials, points, [])
    if failed := {id(each) for trial in trials for each in trial.outcomes if each.error}:
        notices.warn("runs-failed", runs=len(failed))
    return result.replace(checks=gate_of(points, bool(failed)))


def _result(settings: Settings, trials: list[Trial], points: list[Point], forecasts: list[Trial]) -> SweepResult:
    everything = [*trials, *forecasts]
    # Points may share a run.
    finished = {id(each): each for trial in everything for each in trial.outcomes if not each.error}.values()
    reused = sum(each.is_reused for each in finished)
    return SweepResult(
        seeds=trials[0].seeds,
        computed=len(finished) - reused,
        reused=reused,
        results=points,
        best=best_settings(points),
        failures=[each for trial in everything for each in trial.failures],
        privacy=privacy_of([trial.runs[0].privacy for trial in trials if trial.runs]),
        setup={"data": settings.data, "audits": ", ".join(settings.audits)},
    )


def gate_of(points: list[Point], has_failures: bool) -> list[Check]:
    """A sweep passes if any of its settings meets the policy on every seed."""
    verdicts = [point.verdict for point in points if point.verdict]
    if not verdicts:
        return []
    verdict: Verdict = "fail"
    if "pass" in verdicts:
        verdict = "pass"
    elif "inconclusive" in verdicts or has_failures:
        verdict = "inconclusive"
    return [Check(rule="min_settings_meeting_policy", limit=1, value=verdicts.count("pass"), ci=None, verdict=verdict)]


def privacy_of(privacies: list[Privacy]) -> Privacy:
    """A sweep has no ε of its own, but bears its runs' caveats, except that which speaks of "this one run"."""
    units = " or ".join(sorted({privacy.unit for privacy in privacies if privacy.epsilon is not None})) or "record"
    reason = f"each run has its own, for each {units}; comparing runs on private data spends more than any one of them"
    caveats = [each for privacy in privacies for each in privacy.notices if each.code != "one-run"]
    return Privacy.unknown(reason).replace(unit=units).with_caveats(*caveats)
