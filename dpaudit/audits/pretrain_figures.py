"""From the runs of two arms to a verdict."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit import stats
from dpaudit.audits.findings import worst_served
from dpaudit.audits.pretrain import AtShift
from dpaudit.audits.rules import single_groups
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.slices import Slice, breakdown, overall, partitions_of
from dpaudit.privacy.plan import Privacy


@dataclass(frozen=True)
class ArmRun:
    examples: Examples
    attacked: Examples | None
    radius: float
    privacy: Privacy
    warnings: list[str]


def _mean(by_seed: list[Slice]) -> Slice:
    first, accuracies = by_seed[0], [each.accuracy or 0.0 for each in by_seed]
    low, high = stats.proportion_limits(np.mean(accuracies) * first.n, first.n)
    figures = {
        "accuracy": float(np.mean(accuracies)),
        "ci": stats.widen_for_seeds((float(low), float(high)), accuracies, least=0),
        "loss": None if first.loss is None else float(np.mean([each.loss or 0.0 for each in by_seed])),
    }
    return first.model_copy(update=figures)


def _arm(name: str, runs: list[ArmRun]) -> dict[str, Any]:
    tables = [breakdown(run.examples, partitions_of(run.examples)) for run in runs]
    rows = [[*table.by_class, *single_groups(table.by_group), *table.by_cell] for table in tables]
    attacked = [overall(run.attacked) for run in runs if run.attacked]
    return {
        name: _mean([table.overall for table in tables]),
        f"{name}_worst": worst_served([_mean(list(each)) for each in zip(*rows, strict=True) if each[0].n]),
        f"{name}_robust": _mean(attacked) if attacked else None,
    }


def compare(shift: float, scratch: list[ArmRun], pretrained: list[ArmRun]) -> AtShift:
    pairs = zip(pretrained, scratch, strict=True)
    gains = np.array([a.examples.correct.astype(int) - b.examples.correct for a, b in pairs])
    by_row = gains.mean(0)
    low, high = stats.paired_limits(by_row.clip(min=0).sum(), (-by_row).clip(min=0).sum(), len(by_row))
    ci = stats.widen_for_seeds((float(low), float(high)), gains.mean(1), least=-1)
    return AtShift(
        shift=shift,
        **_arm("scratch", scratch),
        **_arm("pretrained", pretrained),
        difference=by_row.mean(),
        ci=ci,
        verdict="helps" if ci[0] > 0 else "hurts" if ci[1] < 0 else "unclear",
    )


def turning_points(results: list[AtShift]) -> dict[str, Any]:
    helped = [index for index, each in enumerate(results) if each.verdict == "helps"]
    after = results[helped[0] :] if helped else []
    return {
        "stops_helping_at": next((each.shift for each in after if each.verdict != "helps"), None),
        "hurts_from": next((each.shift for each in results if each.verdict == "hurts"), None),
    }
