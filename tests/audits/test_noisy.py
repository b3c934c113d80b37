"""--report-epsilon: its figures against exact ones, its intervals, its verdicts, and what it refuses."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import dpaudit
from dpaudit.audits import predictions
from dpaudit.audits.noisy import noisy_disparity, report_survey
from dpaudit.audits.noisy.sums import ROWS, Term, noisy_sums, share
from dpaudit.config.run import DecisionOptions
from dpaudit.evaluation.examples import Examples
from dpaudit.privacy.account import read_account
from dpaudit.privacy.ledger import Budget, Ledger
from dpaudit.tasks import TASKS
from tests.helpers import pld_epsilon

SCORED = "disparity --predictions t.csv --label y --score p --group sex"


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    rows = 3000
    sex = np.where(np.arange(rows) < 300, "F", "M")
    p = 1 / (1 + np.exp(-rng.normal(-1, 2.5, rows)))
    mean = rng.normal(50, 10, rows)
    table = pd.DataFrame({"sex": sex, "site": rng.choice(["a", "b"], rows), "p": p, "y": (rng.random(rows) < p) + 0})
    table = table.assign(mean=mean, amount=mean + rng.normal(0, np.where(sex == "F", 8, 4)))
    table.to_csv("t.csv", index=False)
    return table


def width(ci):
    return ci[1] - ci[0]


def test_with_little_noise_the_figures_are_scikit_learns(cli, table):
    result = cli.json(f"{SCORED} --group site --report-epsilon 1000 --seed 0")
    assert result["from_private_data"] is False and result["report_privacy"]["delta"] == 1e-5
    assert len(result["by_group"]) == 8 and len(result["by_cell"]) == 8
    for each in (result["overall"], *result["by_group"][:4]):
        rows = table.query(
            " and ".join(f"{key} == '{name}'" for key, name in each.get("group", {}).items()) or "p >= 0"
        )
        expected = {
            "accuracy": metrics.accuracy_score(rows.y, rows.p >= 0.5),
            "true_positive_rate": metrics.recall_score(rows.y, rows.p >= 0.5),
            "false_positive_rate": 1 - metrics.recall_score(rows.y, rows.p >= 0.5, pos_label=0),
            "precision": metrics.precision_score(rows.y, rows.p >= 0.5),
            "auc": metrics.roc_auc_score(rows.y, rows.p),
            "brier": metrics.brier_score_loss(rows.y, rows.p),
            "observed_over_expected": rows.y.sum() / rows.p.sum(),
        }
        assert {name: each[name] for name in expected} == pytest.approx(expected, abs=0.01)
        assert each["n"] == pytest.approx(len(rows), abs=1)
    assert result["gaps"].keys() == cli.json(f"{SCORED} --group site")["gaps"].keys()


def test_and_so_are_those_of_amounts(cli, table):
    command = "disparity --predictions t.csv --task regression --label amount --prediction mean --group sex"
    result = cli.json(f"{command} --report-epsilon 1000 --seed 0")
    for each, (_, rows) in zip(result["by_group"], table.groupby("sex"), strict=True):
        assert each["rmse"] == pytest.approx(metrics.root_mean_squared_error(rows.amount, rows["mean"]), rel=0.03)
        assert each["mae"] == pytest.approx(metrics.mean_absolute_error(rows.amount, rows["mean"]), rel=0.03)
        assert each["bias"] == pytest.approx((rows["mean"] - rows.amount).mean(), abs=0.1)
    assert result["overall"]["r2"] == pytest.approx(metrics.r2_score(table.amount, table["mean"]), abs=0.01)


@pytest.mark.parametrize(("rows", "rate"), [(300, 0.85), (40, 0.5), (2000, 0.005), (100, 0.99)])
def test_an_interval_covers_the_rows_luck_and_the_noise(rows, rate):
    slices = 2000
    right = np.random.default_rng(0).random(slices * min(rows, 2000)) < rate
    query = Ledger(Budget(1, 1e-5), seed=0).query("test", 1)
    sums = noisy_sums(query, np.arange(len(right)) // rows, slices, {"right": Term(right, 0.5)})
    low, high = share(sums, sums.form("right"), sums.form(ROWS)).limits()
    assert 0.935 < ((low <= rate) & (rate <= high)).mean() < 0.985
    assert (sums.rows - rows).std() == pytest.approx(3.7306 / 0.5**0.5, rel=0.05)


@pytest.mark.parametrize("group", [["sex"], ["sex", "site"]])
def test_a_slice_of_300_rows_is_at_most_a_quarter_wider(table, group):
    options = {"predictions": "t.csv", "label": "y", "score": "p", "group": group}
    exact = dpaudit.disparity(**options).by_group[0]
    noisy = [dpaudit.disparity(**options, report_epsilon=1, seed=seed).by_group[0] for seed in range(4)]
    assert exact.n == 300 and 1 < np.mean([width(each.ci) for each in noisy]) / width(exact.ci) <= 1.25


@pytest.mark.parametrize(
    ("draw", "rmse", "rows"),
    [
        (lambda rng, rows: rng.lognormal(0, 1, rows) - np.exp(0.5), (np.e**2 - np.e) ** 0.5, 600),
        (lambda rng, rows: (rng.random(rows) < 0.05) * rng.exponential(20, rows) - 1, 39**0.5, 3000),
    ],
)
def test_a_heavy_tail_widens_the_intervals_of_amounts(draw, rmse, rows):
    rng, covered = np.random.default_rng(0), []
    for seed in range(40):
        examples = Examples([], draw(rng, rows), {}, np.zeros(rows), task=TASKS["regression"])
        with suppress(dpaudit.InputError):
            found = noisy_disparity(examples, report_survey(1, 1e-5, seed), DecisionOptions()).overall
            covered.append([low <= true <= high for true, (low, high) in ((rmse, found.rmse_ci), (0, found.bias_ci))])
    assert len(covered) >= 28 and np.mean(covered, 0).min() >= 0.9


def test_a_few_far_errors_leave_no_figure(cli, table):
    table.loc[::75, "amount"] += np.geomspace(100, 100_000, 40)
    table.to_csv("t.csv", index=False)
    command = "disparity --predictions t.csv --task regression --label amount --prediction mean --group sex"
    assert "far beyond the rest" in cli.error(f"{command} --report-epsilon 1 --seed 0")


def test_rules_that_it_cannot_judge_never_pass(cli, table):
    rules = "min_accuracy: 0.5\nmin_group_accuracy: 0.99\nmax_privacy_cost: 1\nmin_fnr: 0\nmax_group_gap: 0.9\n"
    Path("policy.yaml").write_text(rules + "slices:\n  sex=X: {min_accuracy: 0}\n")
    checks = cli.json(f"{SCORED} --report-epsilon 1 --seed 0 --policy policy.yaml", code=1)["checks"]
    assert [each["verdict"] for each in checks] == ["pass", "fail", *["inconclusive"] * 2, "pass", "inconclusive"]
    assert "--report-epsilon" in checks[2]["reason"]


def test_far_errors_that_the_noise_hides_pass_no_rule(cli, table):
    table.loc[:2, "amount"] += 500
    table.to_csv("t.csv", index=False)
    Path("policy.yaml").write_text("max_rmse: 10\nmax_group_rmse: 20\nmax_group_gap: 10\nmax_mae: 1\n")
    command = "disparity --predictions t.csv --task regression --label amount --prediction mean --group sex"
    assert metrics.root_mean_squared_error(table["amount"], table["mean"]) > 15
    checks = cli.json(f"{command} --policy policy.yaml --report-epsilon 1 --seed 0", code=1)["checks"]
    assert checks[0]["ci"][1] < 10 and "far errors" in checks[0]["reason"]
    assert [each["verdict"] for each in checks] == [*["inconclusive"] * 3, "fail"]


def test_small_groups_are_pooled_unless_declared(cli, table):
    table.loc[:89, "sex"] = np.repeat([f"rare{index}" for index in range(9)], 10)
    table.to_csv("t.csv", index=False)
    result = cli.json(f"{SCORED} --report-epsilon 1 --seed 0 --max-gap 1", code=3)
    assert [each["group"]["sex"] for each in result["by_group"]] == ["F", "M", "(other groups)"]
    assert "rare" not in json.dumps(result["by_group"]) and "too small to be named" in result["checks"][1]["reason"]
    Path("c.yaml").write_text("categories: {sex: [rare3, nobody]}\ntwin: true\nmin_cell: 5\n")
    named = {
        each["group"]["sex"]: each for each in cli.json(f"{SCORED} --report-epsilon 1 --config c.yaml")["by_group"]
    }
    assert "rare3" in named and named["nobody"]["accuracy"] is None


def test_a_model_of_one_answer_passes_no_gap(cli, table):
    table.assign(p=0.1).to_csv("t.csv", index=False)
    Path("policy.yaml").write_text("max_demographic_parity_gap: 0.5\n")
    assert cli.json(f"{SCORED} --report-epsilon 1 --seed 0 --policy policy.yaml", code=3)["collapsed"] == "0"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--baseline-score p", "--baseline-score"),
        ("--min-cell 5", "--min-cell"),
        ("--bin mean=4", "--bin mean="),
        ("--prediction mean --top-share 0.1", "--top-share"),
    ],
)
def test_what_cannot_be_covered_is_refused_by_name(cli, table, flags, named):
    assert named in cli.error(f"{SCORED} --report-epsilon 1 {flags}")


def test_repeated_people_need_user(cli, table):
    table.assign(patient_id=table.index // 3).to_csv("t.csv", index=False)
    command = f"{SCORED} --report-epsilon 1"
    assert "--user" in cli.error(command)
    assert cli.json(f"{command} --user patient_id")["overall"]["n"] == pytest.approx(1000, abs=60)


def test_an_audit_says_what_it_left_out(cli, model):
    result = cli.json(f"audit {model} --report-epsilon 1 --seed 0 --report noisy.json")
    assert result["skipped"].keys() == {"twin", "fnr", "attack"} and "baseline" not in result["disparity"]
    assert result["setup"]["model"] == "model.pt" and "outcomes" not in result["disparity"]
    assert cli.json(f"audit {model} --skip twin,fnr,attack --against noisy.json")["checks"][0]["verdict"] == "pass"
    for flags in (f"{model} --twin", f"{model} --membership", f"{model} --against noisy.json", "--no-privacy"):
        assert "cannot cover" in cli.error(f"audit {flags} --report-epsilon 1")


def test_a_model_from_elsewhere_brings_its_own_classes(table):
    x, y = table[["p"]].to_numpy(), np.where(table.y, "yes", "no")
    estimator = LogisticRegression().fit(x, y)
    result = dpaudit.disparity(estimator, x, y, groups={"sex": table.sex}, report_epsilon=1)
    assert "no known guarantee" in " ".join(result.report_privacy.caveats)
    with pytest.raises(dpaudit.InputError, match="--classes"):
        dpaudit.disparity(estimator, x, np.char.upper(y), report_epsilon=1)


def test_a_model_without_privacy_publishes_no_class_that_it_read(cli, table):
    labels = np.where(table.index % 1000, np.where(table.y, "yes", "no"), "leprosy")
    table[["p"]].assign(y=labels).to_csv("t.csv", index=False)
    cli.json("train --data t.csv --label y --no-privacy --arch linear --steps 2 --lr 0.1 --out m.pt")
    command = "disparity m.pt --report-epsilon 1"
    assert "--classes" in cli.error(command) and "--classes" in cli.error(f"{command} --classes no,yes")
    assert len(cli.json(f"{command} --classes leprosy,no,yes")["by_class"]) == 3


def test_predictions_need_no_torch(table):
    call = "dpaudit.disparity(predictions='t.csv', label='y', score='p', report_epsilon=1, report='r.md')"
    subprocess.run(
        [sys.executable, "-c", f"import dpaudit, sys; {call}; assert 'torch' not in sys.modules"], check=True
    )


def test_an_account_holds_the_report_before_a_row_is_read(cli, table, monkeypatch):
    cli.json("budget account --account a.json --max-epsilon 1.6")
    command, held = f"{SCORED} --report-epsilon 1 --account a.json", []
    read = predictions.read_table
    monkeypatch.setattr(
        predictions, "read_table", lambda *a, **k: (held.append(read_account("a.json")), read(*a, **k))[1]
    )
    assert "--bin" in cli.error(f"{command} --classes 0,1 --bin mean=4") and not read_account("a.json").runs
    totals = [cli.json(command)["privacy"]["account"]["epsilon"] for _ in range(2)]
    assert totals == pytest.approx([pld_epsilon([(3.7306, 1, runs)], 5e-6) for runs in (1, 2)], rel=0.02)
    assert [run.status for run in held[-1].runs] == ["finished", "reserved"]
    assert "--report-epsilon that fits" in cli.error(command) and len(held) == 3
    assert [(run.kind, run.status) for run in read_account("a.json").runs] == [("report", "finished")] * 2


def test_a_report_neither_wastes_a_run_nor_slips_past_its_models_account(cli, people):
    data = "--data people.csv --label paid --group age --steps 5 --account a.json"
    assert "quantiles of 'age'" in cli.error(f"audit {data} --bin age=4 --report-epsilon 1")
    assert not read_account("a.json").runs
    cli.json(f"train {data} --bin age=40,60 --out m.pt")
    for account, is_warned in (("", True), ("--account a.json", False)):
        warnings = cli.json(f"disparity m.pt --report-epsilon 4 {account}")["notices"]
        assert ("report-not-charged" in [each["code"] for each in warnings]) == is_warned
