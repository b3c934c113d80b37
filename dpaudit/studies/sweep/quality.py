"""The one figure that a choice of ε goes by: over all test rows, and in the slice that is served worst."""

from typing import Any

import numpy as np

from dpaudit.audits.disparity import Disparity
from dpaudit.audits.figures import Figures
from dpaudit.evaluation.slices import HEADLINE_ROWS, Slice
from dpaudit.record import Record
from dpaudit.studies.sweep.points import Estimate, over_seeds
from dpaudit.tasks import METRICS
from dpaudit.tasks.metric import Metric


class Quality(Record):
    """Means over the seeds. A figure is left out where no run finished, or no slice has enough test rows."""

    overall: Estimate | None = None
    worst: Estimate | None = None
    worst_slice: str | None = None


def fitting_metric(figures: Figures) -> Metric:
    """AUC on a rare outcome, R² for amounts, and otherwise the task's headline."""
    disparity = figures.disparity
    assert disparity is not None
    parts = _parts(disparity)
    wanted = "auc" if any(part.judged_by for part in parts) else "r2"
    is_measured = all(getattr(part.overall, wanted) is not None for part in parts)
    return METRICS[wanted] if is_measured else disparity.overall.headline


def quality_of(by_seed: list[Figures], metric: Metric) -> dict[str, Any]:
    """The fields of a `Quality`. Several labels give the mean of their own figures."""
    found = [figures.disparity for figures in by_seed if figures.disparity]
    if not found:
        return {}
    overall = [np.mean([getattr(part.overall, metric.name) for part in _parts(each)]) for each in found]
    fields: dict[str, Any] = {"overall": over_seeds(overall, metric.unit.is_share)}
    slices = [_large_slices(each) for each in found]
    means = {
        title: mean
        for title in slices[0]
        if (mean := over_seeds([getattr(each[title], metric.name) for each in slices], metric.unit.is_share))
    }
    if not means:
        return fields
    title = max(means, key=lambda title: metric.badness(means[title].mean))
    return fields | {"worst": means[title], "worst_slice": title}


def _parts(disparity: Disparity) -> list[Disparity]:
    return [*disparity.by_label] if disparity.by_label else [disparity]


def _large_slices(disparity: Disparity) -> dict[str, Slice]:
    named = {each.title: each for each in disparity.measured_slices if each.key()}
    if disparity.by_label:
        named = {
            f"{label.label}: {each.title}": each
            for label in disparity.by_label
            for each in (label.overall, *label.single_groups)
        }
    return {title: each for title, each in named.items() if each.n >= HEADLINE_ROWS}
