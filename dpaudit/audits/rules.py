"""The policy rules: which figure each one judges."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dpaudit import stats
from dpaudit.audits.disparity import Disparity
from dpaudit.audits.fnr import Fnr
from dpaudit.audits.membership import Membership, MembershipAttack
from dpaudit.audits.robustness import AtRadius, Robustness
from dpaudit.evaluation.gaps import Gap
from dpaudit.evaluation.slices import Slice
from dpaudit.privacy.plan import Privacy
from dpaudit.record import Interval


@dataclass(frozen=True)
class Figures:
    """Whatever a command measured."""

    privacy: Privacy
    disparity: Disparity | None = None
    fnr: Fnr | None = None
    attack: Robustness | None = None
    membership: Membership | None = None


@dataclass(frozen=True)
class Measure:
    value: float | None = None
    ci: Interval | None = None
    subject: str | None = None
    doubt: str | None = None  # With a doubt the rule can fail, but never pass.
    fails: bool = False


class Rule(NamedTuple):
    measure: Callable[[Figures], Measure]
    help: str
    is_share: bool = True


_NO_GROUPS = Measure(doubt="there are no groups; pass --group")
_NO_BASELINE = Measure(doubt="there is no baseline; pass --twin or --baseline")


def _privacy(field: str) -> Callable[[Figures], Measure]:
    def measure(figures: Figures) -> Measure:
        privacy = figures.privacy
        if privacy.epsilon is None:
            return Measure(doubt=privacy.reason, fails=privacy.is_non_private)
        return Measure(getattr(privacy, field))

    return measure


def _of_disparity(measure: Callable[[Disparity], Measure]) -> Callable[[Figures], Measure]:
    return lambda figures: measure(figures.disparity) if figures.disparity else Measure(doubt="disparity did not run")


def lowest(slices: list[Slice]) -> Measure:
    """The lowest accuracy among slices."""
    measured = [each for each in slices if each.accuracy is not None]
    if not measured:
        return _NO_GROUPS
    n, accuracy = np.array([[each.n, each.accuracy] for each in measured]).T
    worst = measured[int(accuracy.argmin())]
    empty = next((f"no test rows for {each.title}" for each in slices if not each.n), None)
    subject = worst.title if len(slices) > 1 else None
    return Measure(worst.accuracy, stats.minimum_interval(np.round(accuracy * n), n), subject, empty)


def single_groups(slices: list[Slice]) -> list[Slice]:
    return [each for each in slices if len(each.group or ()) == 1]


def _widest(gaps: dict[str, Gap] | None, disparity: Disparity, needs: Measure = _NO_GROUPS) -> Measure:
    if not gaps:
        return needs
    doubt = next((gap.reason for gap in gaps.values() if gap.reason), None)
    if disparity.collapsed is not None:
        doubt = "the model predicts one class"
    measured = {name: gap for name, gap in gaps.items() if gap.value is not None}
    if not measured:
        return Measure(doubt=doubt)
    name = max(measured, key=lambda name: measured[name].value or 0.0)
    low, high = np.max([gap.ci for gap in measured.values()], axis=0).tolist()  # type: ignore[arg-type]
    return Measure(measured[name].value, (low, high), f"{name}: {measured[name].worst}", doubt)


def _intersection_gap(disparity: Disparity) -> Measure:
    gap = disparity.gaps.intersection
    return _widest({"groups": gap} if gap else None, disparity, Measure(doubt="it needs two or more --group columns"))


def _rate_gap(field: str) -> Callable[[Disparity], Measure]:
    needs = Measure(doubt="it needs --group, and two classes or --positive")
    return lambda disparity: _widest(getattr(disparity.gaps, field), disparity, needs)


def _cost(disparity: Disparity) -> Measure:
    if disparity.baseline is None:
        return _NO_BASELINE
    return Measure(disparity.overall.privacy_cost, disparity.overall.privacy_cost_ci, None, disparity.baseline.problem)


def _cost_gap(disparity: Disparity) -> Measure:
    costs = disparity.gaps.privacy_cost
    if costs is None or disparity.baseline is None:
        return _NO_BASELINE
    gaps = {"class": costs.by_class} | {f"group {title}": gap for title, gap in costs.group.items()}
    measure = _widest(gaps, disparity)
    return replace(measure, doubt=measure.doubt or disparity.baseline.problem)


def _robust(slices: Callable[[AtRadius], list[Slice]]) -> Callable[[Figures], Measure]:
    def measure(figures: Figures) -> Measure:
        if figures.attack is None:
            return Measure(doubt="the attack did not run")
        last = figures.attack.results[-1]
        found = lowest(slices(last))
        subject = ", ".join(filter(None, [found.subject, f"{last.norm} radius {last.radius:.4g}"]))
        masked = last.masked_gradients and f"masked gradients: {last.masked_gradients}"
        return replace(found, subject=subject, doubt=masked or found.doubt)

    return measure


def _lowest_fnr(figures: Figures) -> Measure:
    if figures.fnr is None:
        return Measure(doubt="fnr did not run")
    signals = [*figures.fnr.by_class, *figures.fnr.by_cell]
    doubt = next((f"{each.title}: {each.reason}" for each in signals if each.reason), None)
    measured = [each for each in signals if each.ci is not None]
    if not measured:
        return Measure(doubt=doubt)
    worst = min(measured, key=lambda each: each.fnr or 0.0)
    low, high = np.min([each.ci for each in measured], axis=0).tolist()  # type: ignore[arg-type]
    return Measure(worst.fnr, (low, high), worst.title, doubt)


def _leak(figure: Callable[[MembershipAttack], tuple[float | None, Interval | None]]) -> Callable[[Figures], Measure]:
    def measure(figures: Figures) -> Measure:
        if figures.membership is None:
            return Measure(doubt="membership inference did not run")
        found = {attack.attack: figure(attack) for attack in figures.membership.attacks}
        if any(value is None for value, _ in found.values()):
            return Measure(doubt=figures.membership.attacks[0].reason)
        best = max(found, key=lambda name: found[name][0] or 0.0)
        low, high = np.max([ci or (0, 1) for _, ci in found.values()], axis=0).tolist()
        return Measure(found[best][0], (low, high), best)

    return measure


RULES = {
    "max_epsilon": Rule(_privacy("epsilon"), "ε. A non-private model fails; an unknown ε is undecided.", False),
    "max_delta": Rule(_privacy("delta"), "δ."),
    "min_accuracy": Rule(_of_disparity(lambda d: lowest([d.overall])), "Overall accuracy."),
    "min_class_accuracy": Rule(_of_disparity(lambda d: lowest(d.by_class)), "The worst class's accuracy."),
    "min_group_accuracy": Rule(
        _of_disparity(lambda d: lowest(single_groups(d.by_group))),
        "The worst group's accuracy, in any one column.",
    ),
    "min_cell_accuracy": Rule(_of_disparity(lambda d: lowest(d.by_cell)), "The worst accuracy of a class in a group."),
    "max_class_gap": Rule(
        _of_disparity(lambda d: _widest({"class": d.gaps.by_class}, d)), "The accuracy gap between classes."
    ),
    "max_group_gap": Rule(
        _of_disparity(lambda d: _widest(d.gaps.group, d)),
        "The widest accuracy gap between one column's groups.",
    ),
    "max_intersection_gap": Rule(_of_disparity(_intersection_gap), "The accuracy gap between intersections."),
    "max_demographic_parity_gap": Rule(_of_disparity(_rate_gap("demographic_parity")), "The gap in selection rate."),
    "max_equalized_odds_gap": Rule(
        _of_disparity(_rate_gap("equalized_odds")), "The larger of the true- and false-positive rate gaps."
    ),
    "max_privacy_cost": Rule(_of_disparity(_cost), "The overall accuracy lost to privacy."),
    "max_privacy_cost_gap": Rule(_of_disparity(_cost_gap), "The widest gap in that loss, between classes or groups."),
    "min_robust_accuracy": Rule(_robust(lambda at: [at.overall]), "Robust accuracy at the largest radius."),
    "min_group_robust_accuracy": Rule(_robust(lambda at: single_groups(at.by_group)), "The same, for the worst group."),
    "min_fnr": Rule(_lowest_fnr, "The lowest feature-to-noise ratio of a class or cell.", False),
    "max_membership_auc": Rule(_leak(lambda a: (a.auc, a.ci)), "The best membership attack's AUC."),
    "max_membership_tpr": Rule(
        _leak(lambda a: (a.tpr_at_fpr["0.01"], a.tpr_ci["0.01"])), "Its true-positive rate at 1% false positives."
    ),
}
