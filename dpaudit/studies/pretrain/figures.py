"""From the runs of two arms to a verdict."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dpaudit import stats
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.metrics import Metric, estimate
from dpaudit.evaluation.partitions import Partition, partitions_of
from dpaudit.evaluation.slices import Slice, breakdown, overall
from dpaudit.evaluation.worst import large_enough, worst_slice
from dpaudit.privacy.statement import Privacy
from dpaudit.record import Interval
from dpaudit.studies.pretrain.result import AtShift


@dataclass(frozen=True)
class ArmRun:
    """One run of one arm, on the test rows and under attack."""

    examples: Examples
    attacked: Examples | None
    radius: float
    privacy: Privacy


def compare(shift: float, scratch: list[ArmRun], pretrained: list[ArmRun]) -> AtShift:
    """Both arms at one shift, paired by seed and by test row."""
    pairs = zip(pretrained, scratch, strict=True)
    gains = np.array([ours.examples.correct.astype(int) - theirs.examples.correct for ours, theirs in pairs])
    by_row = gains.mean(0)
    gain = Metric(by_row, "difference", users=scratch[0].examples.users)
    low, high = estimate(gain, Partition.whole(len(by_row))).limits()
    ci = stats.widen_for_seeds((float(low[0]), float(high[0])), gains.mean(1), least=-1)
    return AtShift(
        shift=shift,
        scratch=_mean([overall(run.examples) for run in scratch]),
        pretrained=_mean([overall(run.examples) for run in pretrained]),
        scratch_worst=_worst(scratch),
        pretrained_worst=_worst(pretrained),
        scratch_robust=_robust(scratch),
        pretrained_robust=_robust(pretrained),
        difference=by_row.mean(),
        ci=ci,
        verdict=_verdict(ci),
    )


def _verdict(gain: Interval) -> Literal["helps", "hurts", "unclear"]:
    if stats.clearly_above(gain, 0):
        return "helps"
    return "hurts" if stats.clearly_below(gain, 0) else "unclear"


def _mean(by_seed: list[Slice]) -> Slice:
    first, accuracies = by_seed[0], [each.accuracy or 0.0 for each in by_seed]
    n = min(each.evidence[1] for each in by_seed)
    low, high = stats.proportion_limits(np.mean(accuracies) * n, n)
    return first.replace(
        accuracy=float(np.mean(accuracies)),
        ci=stats.widen_for_seeds((float(low), float(high)), accuracies, least=0),
        loss=None if first.loss is None else float(np.mean([each.loss or 0.0 for each in by_seed])),
    )


def _worst(runs: list[ArmRun]) -> Slice:
    by_run = [breakdown(run.examples, partitions_of(run.examples)).measured_slices for run in runs]
    return worst_slice(large_enough([_mean(list(by_seed)) for by_seed in zip(*by_run, strict=True)]))


def _robust(runs: list[ArmRun]) -> Slice | None:
    attacked = [overall(run.attacked) for run in runs if run.attacked]
    return _mean(attacked) if attacked else None


def first_not_helping(results: list[AtShift]) -> float | None:
    """The first shift that does not help, after one that does."""
    has_helped = False
    for each in results:
        if has_helped and each.verdict != "helps":
            return each.shift
        has_helped |= each.verdict == "helps"
    return None


def first_hurting(results: list[AtShift]) -> float | None:
    """The first shift at which pre-training hurts."""
    return next((each.shift for each in results if each.verdict == "hurts"), None)
