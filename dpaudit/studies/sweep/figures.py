"""From a sweep's runs to means across seeds."""

import math
from collections.abc import Sequence

import numpy as np

from dpaudit import notices, stats
from dpaudit.audits.disparity.measure import measure_disparity
from dpaudit.audits.disparity.result import Baseline, GapSet
from dpaudit.audits.figures import Figures
from dpaudit.audits.robustness.result import AtRadius, Robustness
from dpaudit.data.dataset import Rows
from dpaudit.evaluation.baselines import less_accurate
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import partitions_of
from dpaudit.evaluation.slices import Slice, breakdown
from dpaudit.evaluation.worst import large_enough, worst_slice
from dpaudit.gate.measures import best_auc
from dpaudit.privacy.statement import Privacy, averaged_noise
from dpaudit.results import Check, Verdict, worst_verdict
from dpaudit.studies.sweep.finished import Finished
from dpaudit.studies.sweep.result import Estimate, Point, SweptSlice
from dpaudit.studies.sweep.spec import SweepSpec

# The headline figures, and whether more is better.
HEADLINES = {"accuracy": True, "worst_accuracy": True, "gap": False, "privacy_cost_gap": False, "robust_accuracy": True}


def summarise(label: dict[str, str], runs: list[Finished], twin: Finished | None, test: Rows, spec: SweepSpec) -> Point:
    """One point, from its seeds and its twin."""
    recipe = Examples.of_runs([run.examples("clean", test) for run in runs]) if len(runs) > 1 else None
    by_seed = [_figures(run, twin, recipe, test, spec.positive) for run in runs]
    slices, worst = _slices(by_seed)
    figures = _headlines(by_seed) | {
        "worst_accuracy": worst.accuracy,
        "weight_norm": _estimate([run.facts.weight_norm for run in runs]),
    }
    privacy = runs[0].facts.privacy
    sigma_n = noise_walk = None
    if privacy.noise_multiplier and privacy.max_grad_norm and privacy.batch_size:
        sigma_n = averaged_noise(privacy.noise_multiplier, privacy.max_grad_norm, privacy.batch_size)
        noise_walk = sigma_n * math.sqrt(privacy.steps or 0)
    point = Point(
        settings=label,
        runs=len(runs),
        epsilon=privacy.epsilon,
        sigma_n=sigma_n,
        noise_walk=noise_walk,
        worst_slice=worst.title,
        figures={name: value for name, value in figures.items() if value},
        slices=slices,
    )
    return _judged(point.with_known(reason=privacy.reason), by_seed, spec)


def _figures(
    run: Finished, twin: Finished | None, recipe: Examples | None, test: Rows, positive: str | None
) -> Figures:
    notices.repeat(run.facts.warnings)
    examples, baseline = run.examples("clean", test), None
    if twin:
        other = twin.examples("clean", test)
        problem = less_accurate("the twin", other, examples)
        if problem:
            notices.warn("sweep-twin-unfit")
        examples = examples.beside(other).among(recipe and recipe.beside(other))
        baseline = Baseline(kind="twin", accuracy=other.correct.mean(), problem=problem)
    disparity = measure_disparity(examples, positive, baseline)
    attack = None
    if facts := run.facts.attack:
        attacked = run.examples("attacked", test)
        last = AtRadius(**breakdown(attacked, partitions_of(attacked)).fields(), **facts.fields())
        attack = Robustness(clean=disparity.overall, strength="", results=[last])
        if facts.masked_gradients:
            notices.warn("robust-accuracy-too-high", reason=facts.masked_gradients)
    return Figures(run.facts.privacy, disparity, run.facts.fnr, attack, run.facts.membership)


def _estimate(values: Sequence[float | None], is_share: bool = False) -> Estimate | None:
    """None unless every seed has a value."""
    if not values or None in values:
        return None
    runs = np.array(values, float)
    if len(runs) == 1:
        return Estimate(mean=runs.mean(), ci=None)
    low, high = stats.mean_interval(runs)
    return Estimate(mean=runs.mean(), ci=(max(0, low), min(1, high)) if is_share else (low, high))


def _swept(clean: Sequence[Slice], attacked: Sequence[Slice]) -> SweptSlice:
    """One slice across seeds."""
    swept = SweptSlice(
        **clean[0].key(),
        accuracy=_estimate([each.accuracy for each in clean], is_share=True),
        loss=_estimate([each.loss for each in clean]),
    )
    return swept.with_known(
        privacy_cost=_estimate([each.privacy_cost for each in clean]),
        robust_accuracy=_estimate([each.accuracy for each in attacked], is_share=True),
        robust_loss=_estimate([each.loss for each in attacked]),
    )


def _slices(by_seed: list[Figures]) -> tuple[list[SweptSlice], SweptSlice]:
    """Every slice across seeds, and the worst by its mean."""
    clean = [figures.disparity.measured_slices for figures in by_seed if figures.disparity]
    attacked: dict[str, list[Slice]] = {}
    for attack in filter(None, (figures.attack for figures in by_seed)):
        for each in attack.results[-1].measured_slices:
            attacked.setdefault(each.title, []).append(each)
    swept = [_swept(seeds, attacked.get(seeds[0].title, [])) for seeds in zip(*clean, strict=True)]
    means = [first.replace(accuracy=each.accuracy.mean) for first, each in zip(clean[0], swept, strict=True)]
    return swept, swept[means.index(worst_slice(large_enough(means)))]


def _headlines(by_seed: list[Figures]) -> dict[str, Estimate | None]:
    clean = [figures.disparity for figures in by_seed if figures.disparity]
    attacked = [figures.attack.results[-1].overall for figures in by_seed if figures.attack]
    weakest = [(figures.fnr.by_cell or figures.fnr.by_class)[0] for figures in by_seed if figures.fnr]
    return _swept([each.overall for each in clean], attacked).fields() | {
        "gap": _estimate([_widest(each.gaps) for each in clean], is_share=True),
        "privacy_cost_gap": _estimate([_widest(each.gaps.privacy_cost) for each in clean], is_share=True),
        "membership_auc": _estimate(
            [best_auc(each.membership).value for each in by_seed if each.membership], is_share=True
        ),
        "weakest_effective_fnr": _estimate([each.effective_fnr for each in weakest]),
    }


def _widest(gaps: GapSet | None) -> float | None:
    if gaps is None:
        return None
    return max((gap.value for gap in (gaps.by_class, *gaps.group.values()) if gap.value is not None), default=None)


def _judged(point: Point, by_seed: list[Figures], spec: SweepSpec) -> Point:
    checks = [check for figures in by_seed for check in spec.policy.judge(figures, counts_rows=False)]
    if not checks:
        return point
    verdicts: list[str] = [check.verdict for check in checks]
    if len(by_seed) < spec.seeds:
        verdicts.append("inconclusive")
    unmet = sorted({check.rule for check in checks if check.verdict != "pass"})
    return point.replace(verdict=worst_verdict(verdicts), unmet_rules=unmet)


def best_settings(points: list[Point]) -> dict[str, dict[str, str]]:
    """Among the private points, since a non-private one would win for the wrong reason."""
    best = {}
    for name, more_is_better in HEADLINES.items():
        if having := [point for point in points if name in point.figures and point.epsilon is not None]:
            means = np.array([point.figures[name].mean for point in having])
            best[name] = having[int(means.argmax() if more_is_better else means.argmin())].settings
    return best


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
    """A sweep has no ε of its own, but bears every caveat of its runs."""
    units = " or ".join(sorted({privacy.unit for privacy in privacies if privacy.epsilon is not None})) or "record"
    reason = f"each run has its own, for each {units}; comparing runs on private data spends more than any one of them"
    caveats = [each for privacy in privacies for each in privacy.notices]
    return Privacy.unknown(reason).replace(unit=units).with_caveats(*caveats)
