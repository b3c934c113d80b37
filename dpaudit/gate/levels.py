"""The level of each outcome, as the calibration rules judge it."""

from dataclasses import dataclass

import numpy as np

from dpaudit import stats
from dpaudit.audits.disparity.result import Disparity
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.level import observed_over_expected
from dpaudit.evaluation.slices import Keyed, Slice
from dpaudit.record import Interval

_LEAST_TOLERANCE = 0.1


@dataclass(frozen=True)
class Level:
    """One class's observed over expected cases in one slice. `strict_ci` is corrected for all that were looked at."""

    title: str
    ratio: float
    ci: Interval
    strict_ci: Interval

    @property
    def error(self) -> float:
        """How far the ratio is from 1."""
        return abs(self.ratio - 1)

    @property
    def least_error(self) -> float:
        """The lower end of that error's interval."""
        return max(0.0, self.strict_ci[0] - 1, 1 - self.strict_ci[1])

    @property
    def most_error(self) -> float:
        """Its upper end."""
        return max(self.ci[1] - 1, 1 - self.ci[0])


def levels_in(disparity: Disparity, slices: list[Slice], only_rare: bool = False) -> tuple[Level, ...]:
    """Of every class, so that it does not matter which is the positive one. A rare one has under half an even share."""
    examples: Examples | None = disparity.table
    if examples is None or examples.scores is None:
        return ()
    wanted = []
    for each in slices:
        if each.calibration_error is None:
            continue
        rows, count = _rows_of(each, examples), examples.scores.shape[1]
        shares = np.minimum(
            np.bincount(examples.label[rows], minlength=count) / len(rows), examples.scores[rows].mean(0)
        )
        outcomes = np.flatnonzero(shares < 0.5 / count).tolist() if only_rare else range(count)
        wanted += [(Keyed(**each.key(), class_name=examples.classes[index]), rows, index) for index in outcomes]
    return tuple(
        Level(
            key.title,
            *observed_over_expected(examples, rows, index),
            observed_over_expected(examples, rows, index, stats.TAIL / len(wanted))[1],
        )
        for key, rows, index in wanted
    )


def _rows_of(each: Keyed, examples: Examples) -> np.ndarray:
    is_member = np.ones(len(examples), bool)
    for title, name in (each.group or {}).items():
        column = examples.groups[title]
        is_member &= column.codes == column.names.index(name)
    return np.flatnonzero(is_member)


def level_objection(levels: tuple[Level, ...], limit: float, point_estimates: bool) -> tuple[bool, str | None]:
    """Whether a rare outcome's level is surely too far off for a calibration `limit`; and if it may be, how far.

    On an even outcome, the limit lets the level be out by twice as much of itself. A rare one is held to the same.
    """
    tolerance = max(2 * limit, _LEAST_TOLERANCE)
    off = [each for each in levels if each.error > tolerance and (point_estimates or each.least_error > 0)]
    if not off:
        return False, None
    worst = max(off, key=lambda each: each.least_error)
    reason = (
        f"{worst.title} is rare, and comes about {worst.ratio:.2f} times as often as predicted "
        f"({worst.ci[0]:.2f} to {worst.ci[1]:.2f}), where this limit allows an error of {tolerance:.0%}"
    )
    return point_estimates or worst.least_error > tolerance, reason
