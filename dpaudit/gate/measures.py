"""From an audit's figures to the one number that a rule limits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from dpaudit import stats
from dpaudit.audits.disparity import Disparity
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.gaps import Gap
from dpaudit.evaluation.level import observed_over_expected
from dpaudit.evaluation.slices import Keyed, Slice, worst_slice
from dpaudit.privacy.statement import Privacy
from dpaudit.record import Interval
from dpaudit.tasks import METRICS
from dpaudit.tasks.metric import Metric

if TYPE_CHECKING:  # These load torch.
    from dpaudit.audits.attack import AtRadius
    from dpaudit.audits.fnr import Fnr
    from dpaudit.audits.membership import Membership


_LEAST_TOLERANCE = 0.1
_CALIBRATION = METRICS["calibration_error"]
_GAIN = replace(METRICS["loss"], name="gain", better="higher")  # To read a slice's `gain` and `gain_ci` by.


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
    if examples is None:
        return _noisy_levels(disparity, slices, only_rare)
    if examples.scores is None:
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


def _noisy_levels(disparity: Disparity, slices: list[Slice], only_rare: bool) -> tuple[Level, ...]:
    """The same from the classes' own slices. A ratio's interval is stretched as its logarithm's would be."""
    found = [
        own
        for each in slices
        for own in (*disparity.by_class, *disparity.by_cell)
        if own.group == each.group and not (only_rare and own.n > each.n / 4)
    ]
    levels = []
    for own in found:
        ratio, ci = own.observed_over_expected, own.observed_over_expected_ci
        if ratio is not None and ci is not None:
            stretch = special.ndtri(stats.TAIL / len(found)) / special.ndtri(stats.TAIL)
            low, high = (ratio * (end / ratio) ** stretch if ratio else stretch * end for end in ci)
            levels.append(Level(own.title, ratio, ci, (low, high)))
    return tuple(levels)


def _noisy_level_doubt(disparity: Disparity, slices: list[Slice]) -> str | None:
    """Why not every class's level is known in these slices, if it is not."""
    if len(_noisy_levels(disparity, slices, False)) < max(1, len(slices)) * max(1, len(disparity.by_class)):
        return "it needs each class's level, which the noise hides" if slices else _NO_GROUPS
    return None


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


_TOTAL_DOUBTS = {
    "account-lacks-model": "the model's training is not in this account",
    "account-not-private": "the account lists a model without privacy",
}
_NO_GROUPS = "there are no groups; pass --group"
_NO_BASELINE = "there is no baseline; pass --twin or --baseline"
_NO_BASE = "the model that it was fine-tuned from is not known; name it with --backbone"
NO_FAVOURABLE = "it depends on which outcome is the favourable one; name that with --positive"


@dataclass(frozen=True)
class Measure:
    """A rule's figure. Without a value the rule is undecided, unless it `fails` outright."""

    value: float | None = None
    ci: Interval | None = None
    subject: str | None = None
    doubt: str | None = None  # With a doubt the rule can fail, but never pass.
    fails: bool = False
    is_one_draw: bool = False  # Training again could move it by an unknown amount, so it decides nothing.
    levels: tuple[Level, ...] = ()  # Of the rare outcomes, whose errors a calibration error is too coarse to show.


def privacy_figure(privacy: Privacy, value: float | None) -> Measure:
    """ε or δ. A model known to have no privacy fails, and an unknown one is undecided."""
    if privacy.epsilon is None:
        return Measure(doubt=privacy.reason, fails=privacy.is_non_private)
    return Measure(value)


def total_epsilon(privacy: Privacy) -> Measure:
    """The account's total. The one that a model file holds may be out of date."""
    total = privacy.account
    if total is None or not total.is_current:
        return Measure(doubt="there is no account; pass --account")
    doubts = (_TOTAL_DOUBTS[each.code] for each in total.notices if each.code in _TOTAL_DOUBTS)
    return Measure(total.epsilon, doubt=next(doubts, None))


def lowest_accuracy(slices: list[Slice]) -> Measure:
    """The accuracy of the worst slice."""
    if slices and slices[0].n_ci is not None:  # Noisy figures have no counts to go by, only their intervals.
        found = worst_figure(slices, METRICS["accuracy"])
        return replace(found, ci=found.ci and (found.ci[0], min(1.0, found.ci[1])))
    measured = [each for each in slices if each.accuracy is not None]
    if not measured:
        return Measure(doubt=slices[0].reason if slices else _NO_GROUPS)
    worst = worst_slice(measured)
    hits, n = np.array([each.evidence for each in measured]).T
    by_run = np.array([each.accuracy_by_run for each in measured]).T if worst.accuracy_by_run else None
    return Measure(
        worst.accuracy,
        stats.minimum_interval(hits, n, by_run),
        subject=worst.title if len(slices) > 1 else None,
        doubt=next((f"no test rows for {each.title}" for each in slices if not each.n), None),
    )


def worst_figure(slices: list[Slice], metric: Metric, of_cost: bool = False) -> Measure:
    """The worst value of a metric that is no rate, or the highest cost in it. A bias counts by its size."""
    rows = [each.estimate(metric) for each in slices]
    figures = [(row.cost, row.cost_ci) if of_cost else (row.value, row.ci) for row in rows]
    measured = [(row.slice, value, *ci) for row, (value, ci) in zip(rows, figures, strict=True) if ci]
    doubt = next(
        (f"{row.slice.title}: {row.slice.reason}" for row, (_, ci) in zip(rows, figures, strict=True) if not ci), None
    )
    if not measured:
        if slices and metric.needs == "scores" and (slices[0].n_ci is None or metric not in slices[0].metrics):
            baseline = ", and a baseline's" if of_cost else ""
            doubt = f"it needs scores of two or more classes{baseline}; with --predictions, pass --score"
        if slices and metric not in slices[0].metrics and metric.needs == "positive":
            doubt = "it needs two classes, or --positive"
        return Measure(doubt=doubt or _NO_GROUPS)
    values, lows, highs = np.array([each[1:] for each in measured], float).T
    badness = replace(metric, better="lower").badness if of_cost else metric.badness
    # The worst was picked, so the claim that it is at least so bad is corrected for all the slices.
    stretch = special.ndtri(stats.TAIL / len(measured)) / special.ndtri(stats.TAIL)
    strict = values + stretch * (np.array([lows, highs]) - values)
    least = np.minimum(badness(strict).min(0), badness(np.clip(0, *strict))).max()
    most = badness(np.array([lows, highs])).max()
    sign = -1 if metric.better == "higher" and not of_cost else 1
    low, high = sorted([sign * float(least), sign * float(most)])
    worst = int(badness(values).argmax())
    return Measure(
        sign * float(badness(values[worst])), (low, high), measured[worst][0].title if len(slices) > 1 else None, doubt
    )


def lowest_gain(slices: list[Slice]) -> Measure:
    """The least that fine-tuning took off any slice's loss."""
    if slices and "gain" not in slices[0].model_fields_set:
        return Measure(doubt=_NO_BASE)
    return worst_figure(slices, _GAIN)


def worst_headline(slices: list[Slice], metric: Metric) -> Measure:
    """The worst slice's accuracy or RMSE."""
    return lowest_accuracy(slices) if metric.is_rate else worst_figure(slices, metric)


def overall_cost(disparity: Disparity, metric: Metric) -> Measure:
    """The overall cost of privacy in a metric that is no rate."""
    if disparity.baseline is None:
        return Measure(doubt=_NO_BASELINE)
    return _as_cost(worst_figure([disparity.overall], metric, of_cost=True), disparity)


def _as_cost(measure: Measure, disparity: Disparity) -> Measure:
    """A baseline that the user gave is one fixed model. A twin is one draw of many."""
    assert disparity.baseline is not None
    is_one_draw = disparity.baseline.kind == "twin" and disparity.runs == 1 and not disparity.cost_runs
    return replace(measure, doubt=measure.doubt or disparity.baseline.problem, is_one_draw=is_one_draw)


def calibration(disparity: Disparity, slices: list[Slice]) -> Measure:
    """The highest calibration error, with the levels of the outcomes that are rare in these slices."""
    found = replace(worst_figure(slices, _CALIBRATION), levels=levels_in(disparity, slices, only_rare=True))
    return found if disparity.table else replace(found, doubt=found.doubt or _noisy_level_doubt(disparity, slices))


def level_error(disparity: Disparity, slices: list[Slice]) -> Measure:
    """The furthest that any class's observed over expected cases are from 1, in any of these slices."""
    levels = levels_in(disparity, slices)
    doubt = worst_figure(slices, _CALIBRATION).doubt if disparity.table else _noisy_level_doubt(disparity, slices)
    if not levels:
        return Measure(doubt=doubt)
    worst = max(levels, key=lambda each: each.error)
    ci = max(each.least_error for each in levels), max(each.most_error for each in levels)
    return Measure(worst.error, ci, worst.title, doubt)


def widest_gap(disparity: Disparity, gaps: dict[str, Gap] | None, if_none: str = _NO_GROUPS) -> Measure:
    """The widest of some named gaps."""
    if not gaps:
        return Measure(doubt=if_none)
    doubt = next((gap.reason for gap in gaps.values() if gap.reason), None)
    if disparity.collapsed is not None:
        doubt = "the model predicts one class"
    measured = {name: gap for name, gap in gaps.items() if gap.value is not None}
    if not measured:
        return Measure(doubt=doubt)
    name = max(measured, key=lambda name: measured[name].value or 0.0)
    low, high = np.array([gap.ci for gap in measured.values()]).max(0).tolist()
    return Measure(measured[name].value, (low, high), f"{name}: {measured[name].worst}", doubt)


def lowest_ratio(disparity: Disparity, ratios: dict[str, Gap] | None) -> Measure:
    """The lowest of some named ratios, which is the widest of their distances from 1."""
    gaps = {
        name: each
        if each.ci is None or each.value is None
        else each.replace(value=1 - each.value, ci=(1 - each.ci[1], 1 - each.ci[0]))
        for name, each in (ratios or {}).items()
    }
    found = rate_gap(disparity, gaps)
    if found.value is None or found.ci is None:
        return found
    return replace(found, value=1 - found.value, ci=(1 - found.ci[1], 1 - found.ci[0]))


def favourable_ratio(disparity: Disparity, ratios: dict[str, Gap] | None) -> Measure:
    """The same for a rate of the positive class. Unlike a gap, it changes if the other class is the positive one."""
    if ratios and disparity.positive_assumed:
        return Measure(doubt=NO_FAVOURABLE)
    return lowest_ratio(disparity, ratios)


def intersection_gap(disparity: Disparity) -> Measure:
    """The gap between intersections of groups."""
    gap = disparity.gaps.intersection
    return widest_gap(disparity, {"groups": gap} if gap else None, "it needs two or more --group columns")


def rate_gap(disparity: Disparity, gaps: dict[str, Gap] | None) -> Measure:
    """The widest gap in a rate at which the positive class is predicted."""
    return widest_gap(disparity, gaps, "it needs --group, and two classes or --positive")


def privacy_cost(disparity: Disparity) -> Measure:
    """What privacy costs overall, in the headline metric."""
    if disparity.baseline is None:
        return Measure(doubt=_NO_BASELINE)
    return _as_cost(Measure(disparity.overall.privacy_cost, disparity.overall.privacy_cost_ci), disparity)


def privacy_cost_gap(disparity: Disparity) -> Measure:
    """The widest gap in that loss, between classes or between one column's groups."""
    costs = disparity.gaps.privacy_cost
    if costs is None or disparity.baseline is None:
        return Measure(doubt=_NO_BASELINE)
    gaps = {"class": costs.by_class} if costs.by_class and (len(disparity.by_class) > 1 or not costs.group) else {}
    gaps |= {f"group {title}": gap for title, gap in costs.group.items()}
    return _as_cost(widest_gap(disparity, gaps), disparity)


def worst_under_attack(at: AtRadius, slices: list[Slice]) -> Measure:
    """The worst of these slices, at this radius."""
    measure = worst_headline(slices, at.overall.headline)
    radius = f"{at.norm} radius {at.radius:.4g}"
    measure = replace(measure, subject=f"{measure.subject}, {radius}" if measure.subject else radius)
    return replace(measure, doubt=f"masked gradients: {at.masked_gradients}") if at.masked_gradients else measure


def lowest_fnr(fnr: Fnr) -> Measure:
    """The lowest feature-to-noise ratio of a class or cell."""
    signals = [*fnr.by_class, *fnr.by_cell]
    doubt = next((f"{each.title}: {each.reason}" for each in signals if each.reason), None)
    measured = [each for each in signals if each.ci is not None]
    if not measured:
        return Measure(doubt=doubt)
    weakest = min(measured, key=lambda each: each.fnr or 0.0)
    low, high = np.array([each.ci for each in measured]).min(0).tolist()
    return Measure(weakest.fnr, (low, high), weakest.title, doubt)


def best_auc(membership: Membership) -> Measure:
    """The highest AUC of any attack."""
    return _best_attack(membership, [Measure(each.auc, each.ci, each.attack) for each in membership.attacks])


def best_true_positive_rate(membership: Membership) -> Measure:
    """The highest true-positive rate of any attack, at 1% false positives."""
    found = [Measure(each.tpr_at_fpr["0.01"], each.tpr_ci["0.01"], each.attack) for each in membership.attacks]
    return _best_attack(membership, found)


def _best_attack(membership: Membership, found: list[Measure]) -> Measure:
    if any(each.value is None for each in found):
        return Measure(doubt=membership.attacks[0].reason)
    low, high = np.array([each.ci for each in found]).max(0).tolist()
    return replace(max(found, key=lambda each: each.value or 0.0), ci=(low, high))
