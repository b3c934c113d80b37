"""From an audit's figures to the one number that a rule limits."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from dpaudit import stats
from dpaudit.audits.disparity.result import Disparity
from dpaudit.audits.fnr.result import Fnr
from dpaudit.audits.membership.result import Membership
from dpaudit.audits.robustness.result import AtRadius
from dpaudit.evaluation.gaps import Gap
from dpaudit.evaluation.slices import Slice
from dpaudit.evaluation.worst import worst_slice
from dpaudit.gate.levels import Level, levels_in
from dpaudit.privacy.statement import Privacy
from dpaudit.record import Interval

_NO_GROUPS = "there are no groups; pass --group"
_NO_BASELINE = "there is no baseline; pass --twin or --baseline"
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


def lowest_accuracy(slices: list[Slice]) -> Measure:
    """The accuracy of the worst slice."""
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


def worst_score(slices: list[Slice], name: str) -> Measure:
    """The lowest `auc`, or the highest `brier` or `calibration_error`, or the highest cost in one of them."""
    measured = [each for each in slices if getattr(each, name) is not None]
    if not measured:
        needs = "scores of two or more classes" + (", and a baseline's" if name.endswith("_cost") else "")
        return Measure(doubt=f"it needs {needs}; with --predictions, pass --score" if slices else _NO_GROUPS)
    sign = -1 if name == "auc" else 1
    worst = max(measured, key=lambda each: sign * getattr(each, name))
    values = sign * np.array([getattr(each, name) for each in measured])
    lows, highs = np.sort(sign * np.array([getattr(each, f"{name}_ci") for each in measured])).T
    # The worst was picked, so the claim that it is at least so bad is corrected for all the slices.
    stretch = special.ndtri(stats.TAIL / len(measured)) / special.ndtri(stats.TAIL)
    low, high = sorted([sign * (values - stretch * (values - lows)).max(), sign * highs.max()])
    doubt = next((f"{each.title}: {each.reason}" for each in slices if getattr(each, name) is None), None)
    return Measure(getattr(worst, name), (float(low), float(high)), worst.title if len(slices) > 1 else None, doubt)


def score_cost(disparity: Disparity, name: str) -> Measure:
    """The overall cost of privacy in a metric of the scores."""
    if disparity.baseline is None:
        return Measure(doubt=_NO_BASELINE)
    return _as_cost(worst_score([disparity.overall], f"{name}_cost"), disparity)


def _as_cost(measure: Measure, disparity: Disparity) -> Measure:
    """A baseline that the user gave is one fixed model. A twin is one draw of many."""
    assert disparity.baseline is not None
    is_one_draw = disparity.baseline.kind == "twin" and disparity.runs == 1 and not disparity.cost_runs
    return replace(measure, doubt=measure.doubt or disparity.baseline.problem, is_one_draw=is_one_draw)


def calibration(disparity: Disparity, slices: list[Slice]) -> Measure:
    """The highest calibration error, with the levels of the outcomes that are rare in these slices."""
    return replace(worst_score(slices, "calibration_error"), levels=levels_in(disparity, slices, only_rare=True))


def level_error(disparity: Disparity, slices: list[Slice]) -> Measure:
    """The furthest that any class's observed over expected cases are from 1, in any of these slices."""
    levels, doubt = levels_in(disparity, slices), worst_score(slices, "calibration_error").doubt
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
    """The accuracy gap between intersections of groups."""
    gap = disparity.gaps.intersection
    return widest_gap(disparity, {"groups": gap} if gap else None, "it needs two or more --group columns")


def rate_gap(disparity: Disparity, gaps: dict[str, Gap] | None) -> Measure:
    """The widest gap in a rate at which the positive class is predicted."""
    return widest_gap(disparity, gaps, "it needs --group, and two classes or --positive")


def privacy_cost(disparity: Disparity) -> Measure:
    """The overall accuracy lost to privacy."""
    if disparity.baseline is None:
        return Measure(doubt=_NO_BASELINE)
    return _as_cost(Measure(disparity.overall.privacy_cost, disparity.overall.privacy_cost_ci), disparity)


def privacy_cost_gap(disparity: Disparity) -> Measure:
    """The widest gap in that loss, between classes or between one column's groups."""
    costs = disparity.gaps.privacy_cost
    if costs is None or disparity.baseline is None:
        return Measure(doubt=_NO_BASELINE)
    gaps = {"class": costs.by_class} if len(disparity.by_class) > 1 or not costs.group else {}
    gaps |= {f"group {title}": gap for title, gap in costs.group.items()}
    return _as_cost(widest_gap(disparity, gaps), disparity)


def lowest_robust_accuracy(at: AtRadius, slices: list[Slice]) -> Measure:
    """The accuracy of the worst of these slices, at this radius."""
    measure = lowest_accuracy(slices)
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
