"""The policy rules: which figure each one judges."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from dpaudit.audits.figures import Figures
from dpaudit.evaluation.slices import Keyed
from dpaudit.gate import measures
from dpaudit.gate.measures import Measure

_AUDIT_NAMES = {"attack": "the attack", "membership": "membership inference"}


@dataclass(frozen=True)
class Rule:
    """`read` takes the field of `Figures` that `section` names. A share's limit cannot exceed 1."""

    section: str
    read: Callable[[Any], Measure]
    help: str
    is_share: bool = True
    over: Literal["classes", "groups", "cells", "intersections", "classes and groups"] | None = None  # Its slices.
    is_cost: bool = False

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
        """The rule's figure, or a doubt if its audit did not run."""
        section = getattr(figures, self.section)
        if section is None:
            return Measure(doubt=f"{_AUDIT_NAMES.get(self.section, self.section)} did not run")
        return self.read(section)


RULES = {
    "max_epsilon": Rule(
        "privacy",
        lambda privacy: measures.privacy_figure(privacy, privacy.epsilon),
        "ε. A non-private model fails; an unknown ε is undecided.",
        is_share=False,
    ),
    "max_delta": Rule("privacy", lambda privacy: measures.privacy_figure(privacy, privacy.delta), "δ."),
    "min_accuracy": Rule("disparity", lambda found: measures.lowest_accuracy([found.overall]), "Overall accuracy."),
    "min_class_accuracy": Rule(
        "disparity",
        lambda found: measures.lowest_accuracy(found.by_class),
        "The worst class's accuracy.",
        over="classes",
    ),
    "min_group_accuracy": Rule(
        "disparity",
        lambda found: measures.lowest_accuracy(found.single_groups),
        "The worst group's accuracy, in any one column.",
        over="groups",
    ),
    "min_cell_accuracy": Rule(
        "disparity",
        lambda found: measures.lowest_accuracy(found.by_cell),
        "The worst accuracy of a class in a group.",
        over="cells",
    ),
    "max_class_gap": Rule(
        "disparity",
        lambda found: measures.widest_gap(found, {"class": found.gaps.by_class}),
        "The accuracy gap between classes.",
        over="classes",
    ),
    "max_group_gap": Rule(
        "disparity",
        lambda found: measures.widest_gap(found, found.gaps.group),
        "The widest accuracy gap between one column's groups.",
        over="groups",
    ),
    "max_intersection_gap": Rule(
        "disparity", measures.intersection_gap, "The accuracy gap between intersections.", over="intersections"
    ),
    "max_demographic_parity_gap": Rule(
        "disparity",
        lambda found: measures.rate_gap(found, found.gaps.demographic_parity),
        "The gap in selection rate.",
        over="groups",
    ),
    "max_equalized_odds_gap": Rule(
        "disparity",
        lambda found: measures.rate_gap(found, found.gaps.equalized_odds),
        "The larger of the true- and false-positive rate gaps.",
        over="groups",
    ),
    "min_demographic_parity_ratio": Rule(
        "disparity",
        lambda found: measures.favourable_ratio(found, found.gaps.demographic_parity_ratio),
        "A column's lowest selection rate over its highest. 0.8 is the four-fifths rule. It needs --positive.",
        over="groups",
    ),
    "min_equal_opportunity_ratio": Rule(
        "disparity",
        lambda found: measures.favourable_ratio(found, found.gaps.equal_opportunity_ratio),
        "The same, of the true-positive rates. It needs --positive.",
        over="groups",
    ),
    "min_group_accuracy_ratio": Rule(
        "disparity",
        lambda found: measures.lowest_ratio(found, found.gaps.accuracy_ratio),
        "The same, of the accuracies.",
        over="groups",
    ),
    "max_privacy_cost": Rule("disparity", measures.privacy_cost, "The overall accuracy lost to privacy.", is_cost=True),
    "max_privacy_cost_gap": Rule(
        "disparity",
        measures.privacy_cost_gap,
        "The widest gap in that loss, between classes or groups.",
        over="classes and groups",
        is_cost=True,
    ),
    "min_auc": Rule("disparity", lambda found: measures.worst_score([found.overall], "auc"), "The overall AUC."),
    "min_group_auc": Rule(
        "disparity",
        lambda found: measures.worst_score(found.single_groups, "auc"),
        "The same, for the worst group.",
        over="groups",
    ),
    "max_auc_cost": Rule(
        "disparity",
        lambda found: measures.score_cost(found, "auc"),
        "How much worse it is than the baseline's.",
        is_cost=True,
    ),
    "max_brier": Rule(
        "disparity", lambda found: measures.worst_score([found.overall], "brier"), "The overall Brier score."
    ),
    "max_group_brier": Rule(
        "disparity",
        lambda found: measures.worst_score(found.single_groups, "brier"),
        "The same, for the worst group.",
        over="groups",
    ),
    "max_brier_cost": Rule(
        "disparity",
        lambda found: measures.score_cost(found, "brier"),
        "How much worse it is than the baseline's.",
        is_cost=True,
    ),
    "max_calibration_error": Rule(
        "disparity",
        lambda found: measures.calibration(found, [found.overall]),
        "The overall calibration error. It also fails if a rare class's level is clearly off.",
    ),
    "max_group_calibration_error": Rule(
        "disparity",
        lambda found: measures.calibration(found, found.single_groups),
        "The same, for the worst group.",
        over="groups",
    ),
    "max_calibration_error_cost": Rule(
        "disparity",
        lambda found: measures.score_cost(found, "calibration_error"),
        "How much worse it is than the baseline's.",
        is_cost=True,
    ),
    "max_level_error": Rule(
        "disparity",
        lambda found: measures.level_error(found, [found.overall]),
        "How far any class's observed over expected cases are from 1. 0.1 allows 0.9 to 1.1.",
    ),
    "max_group_level_error": Rule(
        "disparity",
        lambda found: measures.level_error(found, found.single_groups),
        "The same, for the worst group.",
        over="groups",
    ),
    "min_robust_accuracy": Rule(
        "attack",
        lambda attack: measures.lowest_robust_accuracy(attack.results[-1], [attack.results[-1].overall]),
        "Robust accuracy at the largest radius.",
    ),
    "min_group_robust_accuracy": Rule(
        "attack",
        lambda attack: measures.lowest_robust_accuracy(attack.results[-1], attack.results[-1].single_groups),
        "The same, for the worst group.",
        over="groups",
    ),
    "min_fnr": Rule(
        "fnr", measures.lowest_fnr, "The lowest feature-to-noise ratio of a class or cell.", is_share=False
    ),
    "max_membership_auc": Rule("membership", measures.best_auc, "The best membership attack's AUC."),
    "max_membership_tpr": Rule(
        "membership", measures.best_true_positive_rate, "Its true-positive rate at 1% false positives."
    ),
}
