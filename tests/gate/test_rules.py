"""Each rule against a value known by construction, with a limit on either side of it."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import dpaudit
from dpaudit.audits.disparity import Baseline, DisparityResult, measure_disparity
from dpaudit.audits.figures import Figures
from dpaudit.data.names import Column
from dpaudit.evaluation.examples import Examples
from dpaudit.gate.policy_file import read_policy
from dpaudit.gate.rules import RULES
from dpaudit.privacy.account import open_account
from dpaudit.privacy.charging import Spend, Tab
from dpaudit.privacy.ledger import ledger_of
from dpaudit.privacy.statement import Privacy
from dpaudit.tasks import TASKS

ROWS = 4000
# Label, groups g and h, and the shares of rows that the model and the baseline get right.
CELLS = [
    (0, "a", "u", 0.95, 0.95),
    (0, "a", "v", 0.95, 0.95),
    (0, "b", "u", 0.90, 0.95),
    (0, "b", "v", 0.80, 0.95),
    (1, "a", "u", 0.80, 0.95),
    (1, "a", "v", 0.80, 0.95),
    (1, "b", "u", 0.60, 0.95),
    (1, "b", "v", 0.40, 0.95),
]


def of_predictions(policy):
    lines = ["y,p,base,g,h"]
    for label, g, h, accuracy, baseline in CELLS:
        for row in range(ROWS):
            lines.append(f"{label},{label ^ (row >= accuracy * ROWS)},{label ^ (row >= baseline * ROWS)},{g},{h}")
    Path("p.csv").write_text("\n".join(lines))
    columns = {"label": "y", "prediction": "p", "baseline_prediction": "base", "group": ["g", "h"]}
    return dpaudit.disparity(predictions="p.csv", positive="1", policy=policy, **columns)


def of_scores(policy):
    """Every score is 0.9 for the predicted class. Group a is right 90% of the time, b 70%, and the baseline 90%."""
    lines = ["y,p,base,g"]
    for label, (g, accuracy) in itertools.product((0, 1), (("a", 0.9), ("b", 0.7))):
        for row in range(ROWS):
            ours, theirs = (0.9 if label ^ (row >= share * ROWS) else 0.1 for share in (accuracy, 0.9))
            lines.append(f"{label},{ours},{theirs},{g}")
    Path("p.csv").write_text("\n".join(lines))
    return dpaudit.disparity(predictions="p.csv", label="y", score="p", baseline_score="base", group="g", policy=policy)


def of_levels(policy):
    """Every score is 0.2. The outcome comes about in 20% of group a, and 30% of group b."""
    rows = [
        f"{int(row < share * 8 * ROWS)},0.2,{g}" for g, share in (("a", 0.2), ("b", 0.3)) for row in range(8 * ROWS)
    ]
    Path("p.csv").write_text("\n".join(["y,p,g", *rows]))
    return dpaudit.disparity(predictions="p.csv", label="y", score="p", group="g", policy=policy)


def of_amounts(policy):
    """Amounts have a variance of 25. Errors are -1 ± 2 in group a and -2 ± 4 in b, and the baseline's are ±1."""
    lines = ["y,p,base,g"]
    for (g, size), y, sign in itertools.product((("a", 1), ("b", 2)), (0, 10), (-1, 1)):
        lines += [f"{y},{y - size + 2 * size * sign},{y + sign},{g}"] * ROWS
    Path("p.csv").write_text("\n".join(lines))
    columns = {"label": "y", "prediction": "p", "baseline_prediction": "base", "group": "g"}
    return dpaudit.disparity(predictions="p.csv", task="regression", policy=policy, **columns)


def of_texts(policy):
    """Losses are 2 ± 0.2 in group a and 3 ± 0.2 in b. The baseline's are 1.5 ± 0.1, and the base model's 4 ± 0.1."""
    signs, groups = np.tile([-1, 1], ROWS), Column(np.repeat([0, 1], ROWS), ("a", "b"))
    own, baseline, base = (
        Examples([], np.zeros(2 * ROWS), {"g": groups}, losses, task=TASKS["next-token"])
        for losses in (2 + groups.codes + 0.2 * signs, 1.5 + 0.1 * signs, 4 + 0.1 * signs)
    )
    found = measure_disparity(replace(own, baseline=baseline, base=base), baseline=Baseline(kind="model", loss=1.5))
    checks = read_policy(policy).judge(Figures(Privacy.none(), found))
    return DisparityResult(**found.fields(), privacy=Privacy.none(), setup={}, checks=checks)


def of_attack_on_amounts(policy):
    """The model gives x. It is out by 1 in one group and by 2 in the other, and an attack adds the radius to that."""
    x = np.linspace(-3, 3, 4000)
    y = x + np.tile([1, -1, 2, -2], 1000)
    groups = np.tile(["a", "a", "b", "b"], 1000)
    return dpaudit.attack(threshold_model(), x, y, groups=groups, task="regression", radius=0.5, policy=policy)


def of_budget(policy):
    return dpaudit.budget("dpsgd", sigma=1, sample_rate=1, steps=1, delta=1e-5, policy=policy)


def threshold_model():
    net = torch.nn.Linear(1, 1, bias=False)
    net.weight.data[:] = 1
    return net


def of_attack(policy):
    """A row survives if it is further than the radius from zero: 3/4 of those up to 2, and 1/2 of those up to 1."""
    near = (np.arange(2000) + 0.5) / 2000
    x, groups = np.concatenate([near, -near, 2 * near, -2 * near]), np.repeat(["near", "far"], 4000)
    return dpaudit.attack(threshold_model(), x, x > 0, groups=groups, radius=0.5, policy=policy)


def of_fnr(policy):
    """The weakest planted feature has the norm 0.5, and σ_n is 0.01."""
    return dpaudit.fnr(sigma=1, batch_size=100, synthetic={"patch_noise": 0.02}, policy=policy)


def of_membership(policy):
    """Members' logits are one standard deviation further on the right side."""
    rng = np.random.default_rng(0)

    def rows(count, margin):
        y = np.arange(count) % 2
        return (2 * y - 1) * rng.normal(margin, 1, count), y

    return dpaudit.membership(threshold_model(), *rows(15_000, 1), train=rows(40_000, 2), attack="P", policy=policy)


def of_account(policy):
    """One run of μ = 1, read at half of the account's δ."""
    if open_account("account.json", cap=None, delta=2e-5):
        Tab("account.json", "test").charge(Spend(ledger=ledger_of(((1.0, 1.0, 1),)), delta=1e-5))
    return dpaudit.budget("account", account="account.json", policy=policy)


# How to measure each rule, its true value, and how far to either side the limits are.
KNOWN = {
    "max_epsilon": (of_budget, 4.37718, 1e-4),
    "max_total_epsilon": (of_account, 4.37718, 1e-4),
    "max_delta": (of_budget, 1e-5, 1e-7),
    "min_accuracy": (of_predictions, 0.775, 0.02),
    "min_class_accuracy": (of_predictions, 0.65, 0.02),
    "min_group_accuracy": (of_predictions, 0.675, 0.02),
    "min_cell_accuracy": (of_predictions, 0.5, 0.02),
    "max_class_gap": (of_predictions, 0.25, 0.02),
    "max_group_gap": (of_predictions, 0.2, 0.02),
    "max_intersection_gap": (of_predictions, 0.275, 0.02),
    "max_demographic_parity_gap": (of_predictions, 0.1, 0.02),
    "max_equalized_odds_gap": (of_predictions, 0.3, 0.02),
    "min_demographic_parity_ratio": (of_predictions, 0.325 / 0.425, 0.05),
    "min_equal_opportunity_ratio": (of_predictions, 0.5 / 0.8, 0.04),
    "min_group_accuracy_ratio": (of_predictions, 0.675 / 0.875, 0.03),
    "max_privacy_cost": (of_predictions, 0.175, 0.02),
    "max_privacy_cost_gap": (of_predictions, 0.25, 0.02),
    "min_precision": (of_predictions, 0.65 / 0.75, 0.025),
    "min_group_precision": (of_predictions, 0.5 / 0.65, 0.035),
    "max_precision_cost": (of_predictions, 0.95 - 0.65 / 0.75, 0.025),
    "min_lift": (of_predictions, 2 * 0.65 / 0.75, 0.06),
    "min_group_lift": (of_predictions, 2 * 0.5 / 0.65, 0.08),
    "max_lift_cost": (of_predictions, 2 * (0.95 - 0.65 / 0.75), 0.06),
    "min_auc": (of_scores, 0.8, 0.025),
    "min_group_auc": (of_scores, 0.7, 0.025),
    "max_auc_cost": (of_scores, 0.1, 0.025),
    "max_brier": (of_scores, 0.17, 0.025),
    "max_group_brier": (of_scores, 0.25, 0.025),
    "max_brier_cost": (of_scores, 0.08, 0.025),
    "max_calibration_error": (of_scores, 0.1, 0.025),
    "max_group_calibration_error": (of_scores, 0.2, 0.025),
    "max_calibration_error_cost": (of_scores, 0.1, 0.025),
    "max_level_error": (of_levels, 0.25, 0.04),
    "max_group_level_error": (of_levels, 0.5, 0.05),
    "max_rmse": (of_amounts, 12.5**0.5, 0.1),
    "max_group_rmse": (of_amounts, 20**0.5, 0.1),
    "max_rmse_cost": (of_amounts, 12.5**0.5 - 1, 0.1),
    "max_mae": (of_amounts, 3, 0.1),
    "max_group_mae": (of_amounts, 4, 0.1),
    "max_mae_cost": (of_amounts, 2, 0.1),
    "max_bias": (of_amounts, 1.5, 0.1),
    "max_group_bias": (of_amounts, 2, 0.1),
    "max_bias_cost": (of_amounts, 1.5, 0.1),
    "min_r2": (of_amounts, 0.5, 0.02),
    "min_group_r2": (of_amounts, 0.2, 0.03),
    "max_r2_cost": (of_amounts, 0.46, 0.02),
    "max_loss": (of_texts, 2.5, 0.05),
    "max_group_loss": (of_texts, 3, 0.05),
    "max_loss_cost": (of_texts, 1, 0.05),
    "max_perplexity": (of_texts, np.exp(2.5), 0.5),
    "max_group_perplexity": (of_texts, np.exp(3), 0.5),
    "max_perplexity_cost": (of_texts, np.exp(2.5) - np.exp(1.5), 0.5),
    "min_gain": (of_texts, 1.5, 0.05),
    "min_group_gain": (of_texts, 1, 0.05),
    "max_robust_rmse": (of_attack_on_amounts, 4.25**0.5, 0.05),
    "max_group_robust_rmse": (of_attack_on_amounts, 2.5, 0.05),
    "min_robust_accuracy": (of_attack, 0.625, 0.03),
    "min_group_robust_accuracy": (of_attack, 0.5, 0.03),
    "min_fnr": (of_fnr, 50, 1),
    "max_membership_auc": (of_membership, stats.norm.cdf(1 / np.sqrt(2)), 0.02),
    "max_membership_tpr": (of_membership, stats.norm.cdf(1 + stats.norm.ppf(0.01)), 0.05),
}


@pytest.mark.parametrize("measure", dict.fromkeys(KNOWN[rule][0] for rule in RULES))
@pytest.mark.parametrize(("side", "verdict", "code"), [(1, "pass", 0), (-1, "fail", 1)])
def test_a_rule_passes_on_one_side_of_its_known_value_and_fails_on_the_other(measure, side, verdict, code):
    known = {rule: (value, margin) for rule, (own, value, margin) in KNOWN.items() if own is measure}
    limits = {
        rule: value + side * (margin if rule.startswith("max_") else -margin) for rule, (value, margin) in known.items()
    }
    Path("policy.yaml").write_text("\n".join(f"{rule}: {limit}" for rule, limit in limits.items()))
    result = measure("policy.yaml")
    assert {check.rule: (check.value, check.verdict) for check in result.checks} == {
        rule: (pytest.approx(value, abs=margin / 2), verdict) for rule, (value, margin) in known.items()
    }
    assert result.exit_code == code
