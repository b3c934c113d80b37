"""From a sweep's runs to means across seeds."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpaudit import stats
from dpaudit.audits.cache import Entry
from dpaudit.audits.disparity import Baseline, GapSet, measure_disparity
from dpaudit.audits.findings import all_slices
from dpaudit.audits.fnr import Fnr
from dpaudit.audits.policy import judge
from dpaudit.audits.results import Check, worst_verdict
from dpaudit.audits.robustness import AtRadius, Robustness
from dpaudit.audits.rules import Figures
from dpaudit.audits.sweep import Estimate, Point, SweptSlice
from dpaudit.config import Settings
from dpaudit.data.dataset import Rows
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.slices import Slice, breakdown, partitions_of
from dpaudit.privacy.plan import Privacy

# The headline figures, and whether more is better.
HEADLINES = {"accuracy": True, "worst_accuracy": True, "gap": False, "privacy_cost_gap": False, "robust_accuracy": True}
_MIN_ROWS = 30  # A smaller slice would be the worst by chance alone.


def _estimate(values: Sequence[float | None], is_share: bool = False) -> Estimate | None:
    if None in values:
        return None
    runs = np.array(values, float)
    ci = stats.mean_interval(runs) if len(runs) > 1 else None
    return Estimate(mean=runs.mean(), ci=(max(0, ci[0]), min(1, ci[1])) if ci and is_share else ci)


def _examples(entry: Entry, name: str, test: Rows) -> Examples:
    rows = entry["attacked_rows"] if name == "attacked" else np.arange(len(test))
    groups = {title: group.take(rows) for title, group in test.groups.items()}
    classes = json.loads(str(entry["facts"]))["classes"]
    return Examples(classes, entry["label"][rows], groups, entry[f"{name}_prediction"], entry.get(f"{name}_loss"))


def _figures(entry: Entry, twin: Entry | None, test: Rows, settings: Settings, notes: list[str]) -> Figures:
    facts, examples, baseline = json.loads(str(entry["facts"])), _examples(entry, "clean", test), None
    notes += facts["warnings"]
    if twin is not None:
        other = _examples(twin, "clean", test)
        examples, baseline = examples.beside(other), Baseline(kind="twin", accuracy=other.correct.mean())
        if stats.clearly_worse(other.correct, examples.correct):
            baseline = baseline.model_copy(update={"problem": "the twin is less accurate than the model"})
            notes.append("A twin is less accurate than a private model, so its cost of privacy is understated.")
    disparity = measure_disparity(examples, settings.positive, baseline, notes)
    attack = None
    if "attack" in facts:
        attacked = _examples(entry, "attacked", test)
        last = AtRadius(**breakdown(attacked, partitions_of(attacked)).fields(), **facts["attack"])
        attack = Robustness(clean=disparity.overall, strength=settings.strength, results=[last])
        notes += [f"Some robust accuracies are too high: {last.masked_gradients}."] if last.masked_gradients else []
    fnr = Fnr.model_validate(facts["fnr"]) if "fnr" in facts else None
    return Figures(Privacy.model_validate(facts["privacy"]), disparity, fnr, attack)


def _widest(gaps: GapSet | None) -> float | None:
    values = [gap.value for gap in (gaps.by_class, *gaps.group.values()) if gap.value is not None] if gaps else []
    return max(values, default=None)


def _swept(clean: Sequence[Slice], attacked: Sequence[Slice | None]) -> SweptSlice:
    figures = {
        "accuracy": _estimate([each.accuracy for each in clean], True),
        "loss": _estimate([each.loss for each in clean]),
        "privacy_cost": _estimate([each.privacy_cost for each in clean]),
        "robust_accuracy": _estimate([each.accuracy if each else None for each in attacked], True),
        "robust_loss": _estimate([each.loss if each else None for each in attacked]),
    }
    key = {"class_name": clean[0].class_name, "group": clean[0].group}
    return SweptSlice.model_validate({name: value for name, value in (key | figures).items() if value is not None})


def summarise(
    label: dict[str, str],
    entries: list[Entry],
    twin: Entry | None,
    test: Rows,
    seeds: int,
    policy: dict[str, float],
    settings: Settings,
) -> tuple[Point, Privacy, list[str]]:
    notes: list[str] = []
    runs = [_figures(entry, twin, test, settings, notes) for entry in entries]
    clean = [run.disparity for run in runs if run.disparity]
    attacks = [run.attack.results[-1] if run.attack else None for run in runs]
    by_title = [{s.title: s for s in (*at.by_class, *at.by_group, *at.by_cell)} if at else {} for at in attacks]
    columns = list(zip(*map(all_slices, clean), strict=True))
    slices = [_swept(column, [table.get(column[0].title) for table in by_title]) for column in columns]
    large = [each for each, column in zip(slices, columns, strict=True) if column[0].n >= _MIN_ROWS]
    worst = min(large or slices, key=lambda each: each.accuracy.mean)
    figures: dict[str, Any] = _swept(
        [each.overall for each in clean], [at.overall if at else None for at in attacks]
    ).fields()
    figures |= {
        "worst_accuracy": worst.accuracy,
        "gap": _estimate([_widest(each.gaps) for each in clean], True),
        "privacy_cost_gap": _estimate([_widest(each.gaps.privacy_cost) for each in clean], True),
        "weight_norm": _estimate([json.loads(str(entry["facts"]))["weight_norm"] for entry in entries]),
        "weakest_effective_fnr": _estimate(
            [(r.fnr.by_cell or r.fnr.by_class)[0].effective_fnr if r.fnr else None for r in runs]
        ),
    }
    privacy, sigma_n = runs[0].privacy, None
    if privacy.noise_multiplier and privacy.max_grad_norm and privacy.batch_size:
        sigma_n = privacy.noise_multiplier * privacy.max_grad_norm / privacy.batch_size
    extras: dict[str, Any] = {"reason": privacy.reason} if privacy.reason else {}
    if checks := [check for run in runs for check in judge(policy, run, settings)]:
        verdicts = [check.verdict for check in checks] + ["inconclusive"] * (len(runs) < seeds)
        unmet = sorted({check.rule for check in checks if check.verdict != "pass"})
        extras |= {"verdict": worst_verdict(verdicts), "unmet_rules": unmet}
    point = Point(
        settings=label,
        runs=len(runs),
        epsilon=privacy.epsilon,
        sigma_n=sigma_n,
        noise_walk=sigma_n and sigma_n * math.sqrt(privacy.steps or 0),
        worst_slice=worst.title,
        figures={name: value for name, value in figures.items() if value},
        slices=slices,
        **extras,
    )
    return point, privacy, notes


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
    verdict = "pass" if "pass" in verdicts else "inconclusive" if "inconclusive" in verdicts or has_failures else "fail"
    fields = {"rule": "min_settings_meeting_policy", "limit": 1, "value": verdicts.count("pass"), "ci": None}
    return [Check.model_validate(fields | {"verdict": verdict})]


def privacy_of(privacies: list[Privacy]) -> Privacy:
    caveats = list(dict.fromkeys(caveat for privacy in privacies for caveat in privacy.caveats))
    units = " or ".join(sorted({privacy.unit for privacy in privacies if privacy.epsilon is not None})) or "record"
    reason = f"each run has its own, for each {units}; comparing runs on private data spends more than any one of them"
    return Privacy.unknown(reason).model_copy(update={"caveats": caveats, "unit": units})
