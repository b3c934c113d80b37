"""A sweep's points: each distinct run once, and the means across seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit import notices, stats
from dpaudit.audits.attack import AtRadius, Robustness
from dpaudit.audits.disparity import Baseline, GapSet, measure_disparity
from dpaudit.audits.figures import Figures
from dpaudit.config.run import Runtime
from dpaudit.config.settings import Settings
from dpaudit.errors import InputError, type_and_brief
from dpaudit.evaluation.baselines import less_accurate
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import partitions_of
from dpaudit.evaluation.slices import Keyed, Slice, breakdown, large_enough, worst_slice
from dpaudit.gate.measures import best_auc
from dpaudit.gate.policy import Policy
from dpaudit.notices import Notice
from dpaudit.privacy.statement import Privacy, averaged_noise
from dpaudit.record import Interval, Record
from dpaudit.results import Check, Verdict, worst_verdict
from dpaudit.studies.measuring import Measured
from dpaudit.studies.sweep.grid import TWIN, GridPoint, describe
from dpaudit.tasks.metric import Metric
from dpaudit.training.executor import Outcome
from dpaudit.training.runs import run_many

_EVERY_SEED = "min_finished_runs"  # The check that a point lacks none of its seeds.


class Estimate(Record):
    """A mean over seeds with its 95% interval, which one seed cannot give."""

    mean: float
    ci: Interval | None


class SweptSlice(Keyed):
    """One slice's figures across seeds."""

    accuracy: Estimate | None = None
    loss: Estimate | None = None
    privacy_cost: Estimate | None = None
    robust_accuracy: Estimate | None = None
    robust_loss: Estimate | None = None
    rmse: Estimate | None = None
    r2: Estimate | None = None
    robust_rmse: Estimate | None = None
    perplexity: Estimate | None = None
    gain: Estimate | None = None


class Point(Record):
    """One combination of settings. Robust figures are at the largest radius."""

    settings: dict[str, str]
    runs: int
    epsilon: float | None
    sigma_n: float | None
    noise_walk: float | None  # √steps × σ_n: how far the noise alone moves a weight, for a learning rate of 1.
    worst_slice: str
    figures: dict[str, Estimate]
    slices: list[SweptSlice]
    verdict: Verdict | None = None  # The worst over its seeds.
    unmet_rules: list[str] | None = None
    reason: str | None = None


class Failure(Record):
    """A run that raised an error."""

    settings: dict[str, str]
    run: str
    error: str


@dataclass(frozen=True)
class Trial:
    """What became of one point's runs. `runs` and `figures` are those of the seeds that finished."""

    label: dict[str, str]
    seeds: int
    outcomes: list[Outcome]
    runs: list[Measured]
    figures: list[Figures]
    warnings: list[Notice]
    failures: list[Failure]

    def checks(self, policy: Policy, counts_rows: bool = False) -> list[Check]:
        """Each rule as the worst seed meets it. A point that lacks a seed cannot pass."""
        by_seed = [policy.judge(each, counts_rows) for each in self.figures]
        checks = [_worst_check(same_rule) for same_rule in zip(*by_seed, strict=True)]
        if len(self.runs) == self.seeds or not policy.has_rules:
            return checks
        lacking = Check(rule=_EVERY_SEED, limit=self.seeds, value=len(self.runs), ci=None, verdict="inconclusive")
        return [*checks, lacking.replace(reason=self.failures[0].error)]


def _worst_check(checks: Sequence[Check]) -> Check:
    verdict = worst_verdict([each.verdict for each in checks])
    furthest = max if checks[0].rule.startswith("max_") else min
    return furthest((each for each in checks if each.verdict == verdict), key=lambda each: each.value or 0)


def verdict_of(checks: Sequence[Check]) -> tuple[Verdict | None, list[str] | None]:
    """The worst verdict, and the rules that did not pass. Without checks, there is neither."""
    if not checks:
        return None, None
    unmet = sorted({each.rule for each in checks if each.verdict != "pass"} - {_EVERY_SEED})
    return worst_verdict([each.verdict for each in checks]), unmet


def try_points(grid: list[GridPoint], settings: Settings, title: str) -> list[Trial]:
    """Do every point's runs. One that fails is listed, and stops no other."""
    runs = [run for point in grid for run in point.runs.values()]
    outcomes = iter(run_many(runs, settings.section(Runtime), title, tolerated=Exception))
    return [_trial(point, dict(zip(point.runs, outcomes, strict=False)), settings.positive) for point in grid]


def _trial(point: GridPoint, outcomes: dict[str, Outcome], positive: str | None) -> Trial:
    measured, failures = {}, []
    with notices.collect() as warnings:
        for name, outcome in outcomes.items():
            if outcome.error:
                failures.append(Failure(settings=point.label, run=name, error=_worded(outcome.error)))
                continue
            notices.repeat(outcome.warnings if name != TWIN else ())
            measured[name] = Measured.of(outcome, point.dataset)
        twin = measured.pop(TWIN, None)
        runs = list(measured.values())
        recipe = Examples.of_runs([run.examples for run in runs]) if len(runs) > 1 else None
        figures = [_figures(run, twin, recipe, positive) for run in runs]
    seeds = len(outcomes.keys() - {TWIN})
    return Trial(point.label, seeds, list(outcomes.values()), runs, figures, warnings, failures)


def _worded(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else type_and_brief(error)


def summarise(trial: Trial, checks: list[Check]) -> Point:
    """One point, from the seeds that finished."""
    runs, by_seed = trial.runs, trial.figures
    slices, worst = _slices(by_seed)
    headline = by_seed[0].headline
    assert headline is not None
    figures = _headlines(by_seed, headline) | {
        f"worst_{headline.name}": getattr(worst, headline.name),
        "weight_norm": over_seeds([run.facts.weight_norm for run in runs]),
    }
    privacy = runs[0].privacy
    sigma_n = noise_walk = None
    if privacy.noise_multiplier and privacy.max_grad_norm and privacy.batch_size:
        sigma_n = averaged_noise(privacy.noise_multiplier, privacy.max_grad_norm, privacy.batch_size)
        noise_walk = sigma_n * math.sqrt(privacy.steps or 0)
    point = Point(
        settings=trial.label,
        runs=len(runs),
        epsilon=privacy.epsilon,
        sigma_n=sigma_n,
        noise_walk=noise_walk,
        worst_slice=worst.title,
        figures={name: value for name, value in figures.items() if value},
        slices=slices,
    )
    verdict, unmet = verdict_of(checks)
    return point.with_known(reason=privacy.reason, verdict=verdict, unmet_rules=unmet)


def _figures(run: Measured, twin: Measured | None, recipe: Examples | None, positive: str | None) -> Figures:
    examples, baseline = run.examples, None
    if twin:
        other = twin.examples
        problem = less_accurate("the twin", other, examples)
        if problem:
            notices.warn("sweep-twin-unfit")
        examples = examples.beside(other).among(recipe and recipe.beside(other))
        baseline = Baseline(kind="twin", problem=problem, **other.headline)
    disparity = measure_disparity(examples, positive, baseline)
    attack = None
    if run.attacked:
        attacked, facts = run.attacked[-1].examples, run.facts.attacks[-1]
        last = AtRadius(**breakdown(attacked, partitions_of(attacked)).fields(), **facts.fields())
        attack = Robustness(clean=disparity.overall, strength="", results=[last])
        if facts.masked_gradients:
            notices.warn("robust-accuracy-too-high", reason=facts.masked_gradients)
    privacy = run.facts.privacy or Privacy.unknown("it was not measured")
    return Figures(privacy, disparity, run.facts.fnr, attack, run.facts.membership)


def over_seeds(values: Sequence[float | None], is_share: bool = False) -> Estimate | None:
    """The mean and its interval. None unless every seed has a value."""
    if not values or None in values:
        return None
    runs = np.array(values, float)
    if len(runs) == 1:
        return Estimate(mean=runs.mean(), ci=None)
    low, high = stats.mean_interval(runs)
    return Estimate(mean=runs.mean(), ci=(max(0, low), min(1, high)) if is_share else (low, high))


def _swept(clean: Sequence[Slice], attacked: Sequence[Slice]) -> SweptSlice:
    """One slice across seeds."""
    metric = clean[0].headline
    figures = {
        name: over_seeds([getattr(each, name) for each in clean])
        for name in ("loss", "r2", "perplexity", "gain", "privacy_cost")
    }
    figures["robust_loss"] = over_seeds([each.loss for each in attacked])
    for name, slices in ((metric.name, clean), (f"robust_{metric.name}", attacked)):
        figures[name] = over_seeds([each.quality for each in slices], metric.unit.is_share)
    return SweptSlice(**clean[0].key()).with_known(**figures)


def _slices(by_seed: list[Figures]) -> tuple[list[SweptSlice], SweptSlice]:
    """Every slice across seeds, and the worst by its mean."""
    clean = [figures.disparity.measured_slices for figures in by_seed if figures.disparity]
    attacked: dict[str, list[Slice]] = {}
    for attack in filter(None, (figures.attack for figures in by_seed)):
        for each in attack.results[-1].measured_slices:
            attacked.setdefault(each.title, []).append(each)
    swept = [_swept(seeds, attacked.get(seeds[0].title, [])) for seeds in zip(*clean, strict=True)]
    name = clean[0][0].headline.name
    means = [first.replace(**{name: getattr(each, name).mean}) for first, each in zip(clean[0], swept, strict=True)]
    return swept, swept[means.index(worst_slice(large_enough(means)))]


def _headlines(by_seed: list[Figures], metric: Metric) -> dict[str, Estimate | None]:
    clean = [figures.disparity for figures in by_seed if figures.disparity]
    attacked = [figures.attack.results[-1].overall for figures in by_seed if figures.attack]
    weakest = [(figures.fnr.by_cell or figures.fnr.by_class)[0] for figures in by_seed if figures.fnr]
    return _swept([each.overall for each in clean], attacked).fields() | {
        "gap": over_seeds([_widest(each.gaps) for each in clean], metric.unit.is_share),
        "privacy_cost_gap": over_seeds([_widest(each.gaps.privacy_cost) for each in clean], metric.unit.is_share),
        "membership_auc": over_seeds(
            [best_auc(each.membership).value for each in by_seed if each.membership], is_share=True
        ),
        "weakest_effective_fnr": over_seeds([each.effective_fnr for each in weakest]),
    }


def _widest(gaps: GapSet | None) -> float | None:
    if gaps is None:
        return None
    return max(
        (gap.value for gap in (gaps.by_class, *gaps.group.values()) if gap and gap.value is not None), default=None
    )


# The headline figures, and whether more is better.
HEADLINES = {
    "accuracy": True,
    "worst_accuracy": True,
    "rmse": False,
    "worst_rmse": False,
    "loss": False,
    "worst_loss": False,
    "gap": False,
    "privacy_cost_gap": False,
    "robust_accuracy": True,
    "robust_rmse": False,
}


def headlines_of(points: list[Point]) -> dict[str, bool]:
    """A classifier has a loss too, but only a language model is judged by it."""
    is_by_loss = any("worst_loss" in point.figures for point in points)
    return {name: more for name, more in HEADLINES.items() if name != "loss" or is_by_loss}


def best_settings(points: list[Point]) -> dict[str, dict[str, str]]:
    """Among the private points, since a non-private one would win for the wrong reason."""
    best = {}
    for name, more_is_better in headlines_of(points).items():
        if having := [point for point in points if name in point.figures and point.epsilon is not None]:
            means = np.array([point.figures[name].mean for point in having])
            best[name] = having[int(means.argmax() if more_is_better else means.argmin())].settings
    return best


def require_any(trials: list[Trial]) -> None:
    """Refuse a sweep in which no run finished."""
    if not any(trial.runs for trial in trials):
        first = trials[0].failures[0]
        raise InputError(f"Every run failed. The first, at {describe(first.settings)}: {first.error}")
