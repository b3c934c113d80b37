"""The policy rules: which figure each one judges. A metric that is no rate gets its rules from its definition."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from dpaudit.audits.figures import Figures
from dpaudit.evaluation.partitions import OTHER_GROUPS
from dpaudit.evaluation.slices import Keyed
from dpaudit.gate import measures
from dpaudit.gate.measures import Measure, favourable_ratio, lowest_accuracy, privacy_figure, rate_gap, widest_gap
from dpaudit.tasks import TASKS
from dpaudit.tasks.metric import Metric

_POOLED = "some groups are too small to be named; list them under `categories` in a config"
_UNBOUNDED = "the noise could hide a few far errors, so only an audit without --report-epsilon can pass it"
_AUDIT_NAMES = {"attack": "the attack", "membership": "membership inference"}


@dataclass(frozen=True)
class Rule:
    """`read` takes the field of `Figures` that `section` names."""

    section: str
    read: Callable[[Any], Measure]
    help: str
    over: Literal["classes", "groups", "cells", "intersections", "classes and groups"] | None = None  # Its slices.
    is_share: bool | None = True  # Then its limit cannot exceed 1. None if it is in the headline metric's unit.
    is_cost: bool = False
    headline: Metric | None = None  # That of the tasks which it suits, unless it suits all.

    @property
    def suits_one_slice(self) -> bool:
        """Whether it is about all test rows together, so that one slice can stand in their place."""
        return self.over is None and self.section in ("disparity", "attack")

    def concerns(self, each: Keyed) -> bool:
        """Whether its figure is taken over this slice."""
        if each.class_name is not None:
            return self.over in (("cells",) if each.group else ("classes", "classes and groups"))
        return self.over in (("intersections",) if each.is_intersection else ("groups", "classes and groups"))

    def measure(self, figures: Figures) -> Measure:
        """The rule's figure, or a doubt if its audit did not run or it is for another task."""
        section = getattr(figures, self.section)
        if figures.is_noisy and (section is None or self.is_cost):
            return Measure(doubt="--report-epsilon cannot cover what it measures; judge it in an audit without that")
        if section is None:
            return Measure(doubt=f"{_AUDIT_NAMES.get(self.section, self.section)} did not run")
        if self.headline and figures.headline and self.headline is not figures.headline:
            instead = _name_of(figures.headline)
            return Measure(doubt=f"it has no meaning for this model's task, whose rules are such as {instead}")
        measure = self.read(section)
        # One row can raise a mean error without bound, and no private answer may show one row.
        if figures.is_noisy and self.section == "disparity" and section.overall.cap is not None:
            return replace(measure, doubt=measure.doubt or _UNBOUNDED)
        if figures.is_noisy and any(map(self._pools_groups, getattr(section, "by_group", ()))):
            return replace(measure, doubt=measure.doubt or _POOLED)
        return measure

    def _pools_groups(self, each: Keyed) -> bool:
        return self.over not in (None, "classes") and OTHER_GROUPS in (each.group or {}).values()


def _name_of(metric: Metric, kind: str = "") -> str:
    return f"{'min' if metric.better == 'higher' else 'max'}_{kind}{metric.name}"


def _rules_of(metric: Metric, headline: Metric) -> Iterator[tuple[str, Rule]]:
    """Overall, for the worst group, and on the cost."""
    rule = partial(Rule, "disparity", is_share=metric.unit.is_share or metric.most <= 1, headline=headline)
    worst, about = (lambda _, slices: measures.worst_figure(slices, metric)), f"The overall {metric.noun}."
    if metric.better == "zero":
        about = f"The size of the overall {metric.noun}, in either direction."
    if metric.name == "calibration_error":
        worst, about = measures.calibration, f"{about} It also fails if a rare class's level is clearly off."
    yield _name_of(metric), rule(lambda found: worst(found, [found.overall]), about)
    yield (
        _name_of(metric, "group_"),
        rule(lambda found: worst(found, found.single_groups), "The same, for the worst group.", "groups"),
    )
    cost = partial(measures.overall_cost, metric=metric)
    yield f"max_{metric.name}_cost", rule(cost, "How much worse it is than the baseline's.", is_cost=True)


def _rules_under_attack(metric: Metric) -> Iterator[tuple[str, Rule]]:
    def overall(attack: Any) -> Measure:
        return measures.worst_under_attack(attack.results[-1], [attack.results[-1].overall])

    def of_groups(attack: Any) -> Measure:
        return measures.worst_under_attack(attack.results[-1], attack.results[-1].single_groups)

    rule = partial(Rule, "attack", is_share=metric.unit.is_share, headline=metric)
    yield _name_of(metric, "robust_"), rule(overall, f"Robust {metric.noun} at the largest radius.")
    yield _name_of(metric, "group_robust_"), rule(of_groups, "The same, for the worst group.", "groups")


_of_classes = partial(Rule, "disparity", headline=TASKS["classification"].headline)
_of_texts = partial(Rule, "disparity", is_share=False, headline=TASKS["next-token"].headline)
_in_headline = partial(Rule, "disparity", is_share=None)

RULES = {
    "max_epsilon": Rule(
        "privacy",
        lambda privacy: privacy_figure(privacy, privacy.epsilon),
        "ε. A non-private model fails; an unknown ε is undecided.",
        is_share=False,
    ),
    "max_delta": Rule("privacy", lambda privacy: privacy_figure(privacy, privacy.delta), "δ."),
    "max_total_epsilon": Rule(
        "privacy",
        measures.total_epsilon,
        "The total of the --account. It is undecided without one, or if that leaves the model out.",
        is_share=False,
    ),
    "min_accuracy": _of_classes(lambda found: lowest_accuracy([found.overall]), "Overall accuracy."),
    "min_class_accuracy": _of_classes(
        lambda found: lowest_accuracy(found.by_class), "The worst class's accuracy.", "classes"
    ),
    "min_group_accuracy": _of_classes(
        lambda found: lowest_accuracy(found.single_groups), "The worst group's accuracy, in any one column.", "groups"
    ),
    "min_cell_accuracy": _of_classes(
        lambda found: lowest_accuracy(found.by_cell), "The worst accuracy of a class in a group.", "cells"
    ),
    "max_class_gap": _of_classes(
        lambda found: widest_gap(found, {"class": found.gaps.by_class}), "The accuracy gap between classes.", "classes"
    ),
    "max_group_gap": _in_headline(
        lambda found: widest_gap(found, found.gaps.group),
        "The widest gap in accuracy, RMSE or loss between one column's groups.",
        "groups",
    ),
    "max_intersection_gap": _in_headline(
        measures.intersection_gap, "The same, between intersections.", "intersections"
    ),
    "max_demographic_parity_gap": _of_classes(
        lambda found: rate_gap(found, found.gaps.demographic_parity), "The gap in selection rate.", "groups"
    ),
    "max_equalized_odds_gap": _of_classes(
        lambda found: rate_gap(found, found.gaps.equalized_odds),
        "The larger of the true- and false-positive rate gaps.",
        "groups",
    ),
    "min_demographic_parity_ratio": _of_classes(
        lambda found: favourable_ratio(found, found.gaps.demographic_parity_ratio),
        "A column's lowest selection rate over its highest. 0.8 is the four-fifths rule. It needs --positive.",
        "groups",
    ),
    "min_equal_opportunity_ratio": _of_classes(
        lambda found: favourable_ratio(found, found.gaps.equal_opportunity_ratio),
        "The same, of the true-positive rates. It needs --positive.",
        "groups",
    ),
    "min_group_accuracy_ratio": _of_classes(
        lambda found: measures.lowest_ratio(found, found.gaps.accuracy_ratio), "The same, of the accuracies.", "groups"
    ),
    "max_privacy_cost": _in_headline(
        measures.privacy_cost, "The overall accuracy lost to privacy, or the rise in RMSE or loss.", is_cost=True
    ),
    "max_privacy_cost_gap": _in_headline(
        measures.privacy_cost_gap,
        "The widest gap in that cost, between classes or groups.",
        "classes and groups",
        is_cost=True,
    ),
    "max_level_error": _of_classes(
        lambda found: measures.level_error(found, [found.overall]),
        "How far any class's observed over expected cases are from 1. 0.1 allows 0.9 to 1.1.",
    ),
    "max_group_level_error": _of_classes(
        lambda found: measures.level_error(found, found.single_groups), "The same, for the worst group.", "groups"
    ),
    **{
        name: rule
        for task in TASKS.values()
        for metric in task.metrics.values()
        if not metric.is_rate
        for name, rule in _rules_of(metric, task.headline)
    },
    "min_gain": _of_texts(
        lambda found: measures.lowest_gain([found.overall]), "How much lower the loss is than the base model's."
    ),
    "min_group_gain": _of_texts(
        lambda found: measures.lowest_gain(found.single_groups), "The same, for the group that gains least.", "groups"
    ),
    **{name: rule for task in TASKS.values() if task.has_label for name, rule in _rules_under_attack(task.headline)},
    "min_fnr": Rule(
        "fnr", measures.lowest_fnr, "The lowest feature-to-noise ratio of a class or cell.", is_share=False
    ),
    "max_membership_auc": Rule("membership", measures.best_auc, "The best membership attack's AUC."),
    "max_membership_tpr": Rule(
        "membership", measures.best_true_positive_rate, "Its true-positive rate at 1% false positives."
    ),
}
