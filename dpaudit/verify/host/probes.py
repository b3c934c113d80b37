"""A probe: the experiments that are made on one step, and the entry that they leave in the observation."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from . import noise
from .readings import AtAdditions
from .replays import Failed
from .sensitivity import Sensitivity
from .steps import Step
from .tensors import length, minus
from .trials import Shift, Trials

_RARELY_EMPTY = 40  # With batches of this size, no run ever sees an empty one.


def first_probe(trials: Trials, names: dict[str, str]) -> dict[str, Any]:
    """Of a loop. It fills in the trials' setup."""
    findings = noise.choose_reading(trials, names)
    sensitivity = Sensitivity(trials)
    sensitivity.measure(is_first=True)
    if trials.loop.is_editable and len(trials.full) < _RARELY_EMPTY:
        with contextlib.suppress(Failed):
            findings["skips_empty"] = noise.skips_empty(trials)
    findings["is_editable"] = trials.loop.is_editable
    return _entry(trials, sensitivity, findings)


def later_probe(trials: Trials, with_coupling: bool, may_differ: bool) -> dict[str, Any]:
    """It fails if the step is no longer of the kind that the first probe found.

    `may_differ` says that the first probe saw the batch reach a weight or a buffer, whatever the noised sums were.
    """
    setup, sensitivity = trials.setup, Sensitivity(trials)
    batch = trials.full if setup.is_mean else [*trials.small, sensitivity.record]
    trials.hold_to(batch, setup.huge)
    noise.read_levels(trials, batch, setup.huge, 2000)
    if not trials.levels.deviations:
        raise Failed("the noise has gone")
    sensitivity.measure_briefly()
    pair = trials.step(batch, setup.huge), trials.step(trials.small, setup.huge)
    is_pinned = isinstance(setup.reading, AtAdditions) and not may_differ
    if is_pinned and (noise.differing(*pair) or noise.differing(*pair, buffers=True)):
        raise Failed("something is learnt beside the noised sums")
    if with_coupling and setup.huge > 1:
        sensitivity.measure_coupling()
    return _entry(trials, sensitivity, {})


def _entry(trials: Trials, sensitivity: Sensitivity, findings: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `observation.Probe`, but for where it stands in the run."""
    setup, largest, levels = trials.setup, sensitivity.largest, trials.levels
    step = trials.step(trials.small, setup.huge)
    return {
        "sensitivity": largest.length,
        "noise": levels.usual,
        "multiplier": _multiplier(largest) if levels.deviations else None,
        "error": levels.error(largest.squares),
        "is_resolved": largest.rounding < 0.2 * largest.length,
        "lone_multipliers": [_multiplier(each) for each in sensitivity.lone],
        "by_tensor": [_by_tensor(each, step) for each in sensitivity.lone],
        "heard": min((z for _, z, _ in step.heard), default=None),
        "rows_per_record": _rows_per_record(trials, sensitivity.record),
        "noised_updates": max(1, round(levels.coordinates / max(1, sum(map(len, step.update.values()))))),
        "coordinates": levels.coordinates,
        "is_scaled": setup.huge > 1,
        **_effect(trials, sensitivity.record),
        "properties": {**findings, **sensitivity.findings},
    }


def _multiplier(shift: Shift) -> float | None:
    return 1 / shift.size if shift.size else None


def _by_tensor(shift: Shift, step: Step) -> list[float]:
    """One flat sum is cut up as the weights are."""
    parts, sizes = list(shift.arrays.values()), [len(each) for each in step.update.values()]
    if len(parts) == 1 and sum(sizes) == len(parts[0]):
        parts = list(parts[0].split(sizes))
    return [float(each.norm()) for each in parts]


def _rows_per_record(trials: Trials, record: int) -> int:
    steps = [trials.step(batch, trials.setup.huge) for batch in (trials.small, [*trials.small, record])]
    return len(steps[1].rows) - len(steps[0].rows)


def _effect(trials: Trials, record: int) -> dict[str, Any]:
    """A script may keep the size of the batch that it drew. Only steps of different sizes can show its use."""
    loop, huge = trials.loop, trials.setup.huge
    if loop.is_editable and loop.source and loop.source.kind in ("coins", "loader", "single coins", "whole"):
        return {}
    steps = [trials.replay(trials.plan(batch, huge, pins=[])) for batch in (trials.small, [*trials.small, record])]
    if any(len(each) <= loop.lag for each in steps):
        return {}
    draws = steps[0][loop.lag - loop.batch_lag].draws_of(loop.source) if loop.is_editable else []
    effect = length(minus(steps[0][loop.lag].update, steps[1][loop.lag].update))
    records = sum(len(each.records) for each in draws) if draws else steps[0][loop.lag].records
    return {"effect": effect, "records": records} if math.isfinite(effect) else {}
