"""Regression, from reading amounts to every command that serves them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import MetricFrame
from sklearn import metrics

import dpaudit
from dpaudit.data.names import Column
from dpaudit.evaluation.estimates import Estimator
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.gaps import gap
from dpaudit.evaluation.partitions import Partition
from dpaudit.evaluation.slices import overall
from dpaudit.gate import rules
from dpaudit.tasks import TASKS
from dpaudit.tasks.metric import AMOUNT, Figure, Metrics
from tests.helpers import slow

REGRESSION = TASKS["regression"]
ORACLES = {
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
    "bias": lambda y, p: np.mean(p - y),
    "r2": metrics.r2_score,
}
TRAIN = "--data claims.csv --label cost --task regression --group sex --seed 0"


def claims(rows=3000, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.integers(18, 80, rows), "dose": rng.normal(size=rows).round(3)})
    table["sex"] = rng.choice(["F", "M"], rows)
    logs = (table.age - 50) / 30 + 0.5 * table.dose + 0.3 * (table.sex == "M")
    return table.assign(cost=(800 * np.exp(logs + rng.normal(0, 0.4, rows))).round(2))


@pytest.fixture
def table():
    found = claims()
    found.to_csv("claims.csv", index=False)
    return found


def test_metrics_gaps_and_costs_equal_scikit_learns_and_fairlearns(cli, table):
    rng = np.random.default_rng(1)
    table = table.assign(
        p=0.8 * table.cost + rng.normal(0, 300, len(table)), q=table.cost + rng.normal(0, 90, len(table))
    )
    table.to_csv("p.csv", index=False, sep=";", decimal=",")
    columns = "--label cost --prediction p --baseline-prediction q --group sex"
    result = cli.json(f"disparity --predictions p.csv --task regression {columns} --report r.html")
    own, other = (
        MetricFrame(metrics=ORACLES, y_true=table.cost, y_pred=table[name], sensitive_features=table.sex)
        for name in "pq"
    )
    for name in ORACLES:
        assert result["overall"][name] == pytest.approx(own.overall[name])
        assert [each[name] for each in result["by_group"]] == pytest.approx(list(own.by_group[name]))
    assert result["gaps"]["group"]["sex"]["value"] == pytest.approx(own.difference()["rmse"])
    assert [each["privacy_cost"] for each in result["by_group"]] == pytest.approx(
        list((own.by_group - other.by_group).rmse)
    )
    assert result["overall"]["r2_cost"] == pytest.approx(other.overall["r2"] - own.overall["r2"])
    assert (result["by_class"], "accuracy" in result["overall"]) == ([], False)
    assert "Predicted against observed" in Path("r.html").read_text()


@pytest.mark.parametrize(("spread", "rows_per_user"), [(0, 1), (0.5, 1), slow(0, 10)])
def test_intervals_cover_at_their_stated_rate(spread, rows_per_user):
    rng = np.random.default_rng(0)

    def draw(users):
        owner = np.repeat(np.arange(users), rows_per_user)
        x, noise, slip = (rng.normal(size=users)[owner] for _ in range(3))
        mean, y = (np.exp(x / 2), np.exp(x / 2 + spread * noise)) if spread else (x, x + noise)
        own = Examples(
            [], y, {}, mean * (0.8 + 0.3 * slip), users=Column.of(owner) if rows_per_user > 1 else None, task=REGRESSION
        )
        return overall(own.beside(Examples([], y, {}, mean, task=REGRESSION))).to_dict()

    truth, draws = draw(400_000 // rows_per_user), [draw(300) for _ in range(400)]
    for name in (*ORACLES, "privacy_cost"):
        covered = np.mean([each[f"{name}_ci"][0] <= truth[name] <= each[f"{name}_ci"][1] for each in draws])
        assert 0.925 <= covered <= 0.995, name


def test_a_gap_in_rmse_is_covered():
    rng = np.random.default_rng(0)
    halves = Partition(np.arange(400) % 2, [{"group": {"g": "a"}}, {"group": {"g": "b"}}])
    covered = 0
    for _ in range(200):
        examples = Examples([], rng.normal(size=400) * (1 + halves.codes), {}, np.zeros(400), task=REGRESSION)
        low, high = gap(Estimator(examples, halves).value(REGRESSION.headline), halves).ci
        covered += low <= 1 <= high
    assert covered >= 185


def test_one_row_has_no_interval_and_passes_no_rule(cli):
    Path("p.csv").write_text("y,p,g\n" + "1,2,a\n3,3,a\n5,4,b\n2,2,b\n" * 20 + "4,4,c\n")
    Path("policy.yaml").write_text("max_group_rmse: 9\nmax_group_gap: 9\nmin_accuracy: 0.1")
    command = "disparity --predictions p.csv --task regression --label y --prediction p --group g --policy policy.yaml"
    result = cli.json(f"{command} --report r.html", code=3)
    assert [result["by_group"][2][name] for name in ("rmse", "rmse_ci", "r2")] == [0, None, None]
    assert [check["verdict"] for check in result["checks"]] == ["inconclusive"] * 3


def test_one_function_makes_a_metric_with_its_intervals_and_rules():
    own = Metrics()

    @own.figure("MAPE", better="lower", unit=AMOUNT, least=0)
    def mape(records):
        return Figure.mean_of(abs(records.prediction / records.label - 1))

    examples = Examples([], np.array([1.0, 2, 4, 5]), {}, np.array([2.0, 2, 2, 5]), task=REGRESSION)
    (value,), (ci,) = Estimator(examples, Partition.whole(4)).value(own["mape"]).listed()
    assert ci[0] <= value == metrics.mean_absolute_percentage_error(examples.label, examples.prediction) < ci[1]
    assert list(dict(rules._rules_of(own["mape"], REGRESSION.headline))) == [
        "max_mape",
        "max_group_mape",
        "max_mape_cost",
    ]


def test_bike_rentals_at_epsilon_1(real_data):
    path = real_data / "bike.csv.gz"
    with pytest.raises(dpaudit.InputError, match="--task regression"):
        dpaudit.train(data=path, label="rentals")
    result = dpaudit.train(data=path, label="rentals", task="regression", epsilon=1, release="m.safetensors")
    assert result.overall.r2 >= 0.58 and result.privacy.epsilon <= 1
    assert dpaudit.predict("m.safetensors", data=path).mean == pytest.approx(pd.read_csv(path).rentals.mean(), rel=0.03)
    assert {each.code for each in result.privacy.notices} == {"one-run", "public-facts"}


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-6), (-5e6, 1e3)])
def test_the_units_need_no_declaring(offset, unit):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 2)), columns=["a", "b"])
    y = offset + unit * (x.a - x.b / 2)
    result = dpaudit.train(None, x, y, label="y", task="regression", seed=0)
    assert result.overall.r2 > 0.9
    assert result.model(x)[:, 0].mean().item() == pytest.approx(y.mean(), abs=0.05 * unit)


def test_a_rare_large_amount_is_not_clipped_out_of_the_mean():
    """With residuals capped at a standard deviation, the fit would be a third of the mean."""
    rng = np.random.default_rng(0)
    y = 10.0 * (rng.random(20_000) < 0.1)
    result = dpaudit.train(None, rng.normal(size=(20_000, 1)), y, task="regression", arch="linear", seed=0)
    assert result.model(torch.zeros(1, 1)).item() == pytest.approx(y.mean(), rel=0.06)


def test_every_command_serves_it(cli, table):
    asked = "--epsilon 2 --steps 60 --explain --seeds 2 --membership --attack all --references 1 --attack-rows 100"
    result = cli.json(f"audit {TRAIN} {asked} --out m.pt --report r.json --report r.html --report r.csv")
    assert result["disparity"]["overall"]["r2"] > 0.5 and list(result["skipped"]) == ["fnr"]
    cause = result["explain"]["overall"]
    assert cause["privacy_cost"] == pytest.approx(cause["due_to_clipping"] + cause["due_to_noise"])
    attacked = [result["attack"]["clean"]["rmse"], *(each["overall"]["rmse"] for each in result["attack"]["results"])]
    assert attacked == sorted(set(attacked))
    assert all(0.4 < each["auc"] < 0.6 for each in result["membership"]["attacks"])

    cli.json("export m.pt --out m.safetensors")
    assert "range of the amounts" in cli.run("card m.safetensors").out
    cli.json("predict m.safetensors --data claims.csv --out scores.csv")
    scores = pd.read_csv("scores.csv")
    assert list(scores) == [*table, "prediction"] and (scores.prediction > 0).all()
    assert cli.json("disparity m.safetensors --data claims.csv")["overall"]["rmse"] == pytest.approx(
        ORACLES["rmse"](scores.cost, scores.prediction)
    )

    again = "audit m.pt --skip twin,attack --against r.json"
    report = json.loads(Path("r.json").read_text()) | {"attack": None}
    for factor, code in ((1, 0), (0.3, 1)):
        was = report["disparity"]["overall"]
        was |= {"rmse": factor * was["rmse"], "rmse_ci": [factor * end for end in was["rmse_ci"]]}
        Path("r.json").write_text(json.dumps(report))
        assert cli.json(again, code)["checks"][0]["rule"] == "max_rmse_rise"

    Path("grid.yaml").write_text("grid: {sigma: [1, 200]}")
    swept = cli.json(f"sweep grid.yaml {TRAIN} --steps 60 --lr 0.1 --seeds 1 --report s.html")
    assert swept["best"]["rmse"] == {"sigma": "1"}


@pytest.mark.parametrize("search", ["", "--public-data public.csv", "--goal robustness --radius 0.05"])
@pytest.mark.slow
def test_remedy_mends_a_poor_learning_rate(cli, table, search):
    claims(seed=1).to_csv("public.csv", index=False)
    result = cli.json(
        f"remedy {TRAIN} --epsilon 8 --steps 60 --lr {0.001 if 'public' in search else 0.0001} {search} --report r.html"
    )
    before, after = (result[side].get("robust", result[side]["worst"])["rmse"] for side in ("before", "after"))
    assert result["chosen"] and result["gain"] == pytest.approx(before - after) and after < before


def test_the_attack_on_a_linear_model_is_exact():
    net = torch.nn.Linear(3, 1)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 3)).astype("f4"), rng.normal(size=200)
    with torch.no_grad():
        worst = abs(net(torch.from_numpy(x))[:, 0].numpy() - y) + 0.2 * net.weight.abs().sum().item()
    result = dpaudit.attack(net, x, y, task="regression", radius=0.2)
    assert result.results[0].overall.rmse == pytest.approx(np.sqrt(np.mean(worst**2)), rel=1e-4)


def test_a_network_and_a_loss_of_ones_own():
    x = np.random.default_rng(0).normal(size=(3000, 2))
    y = 50 + 10 * x[:, 0]
    trained = dpaudit.train(torch.nn.Linear(2, 1), x, y, task="regression", loss=torch.nn.L1Loss(), seed=0)
    assert trained.overall.r2 > 0.9
    with pytest.raises(dpaudit.InputError, match="returns 2 number"):
        dpaudit.train(torch.nn.Linear(2, 2), x, y, task="regression")


@pytest.mark.parametrize(
    "command",
    [
        *("fnr", "canary", "exposure", "compare-pretrain", "train --balance", "train --class-weight 1=2"),
        *("train --thin 1=0.5", "train --hidden-state", "train --classes a,b", "train --simulate-users 5"),
        "sweep grid.yaml --audits fnr",
    ],
)
def test_what_has_no_meaning_says_so(cli, table, command):
    Path("grid.yaml").write_text("grid: {sigma: [1, 2]}")
    assert "no meaning for --task regression" in cli.error(f"{command} {TRAIN}")


def test_a_label_that_is_no_number_is_named_and_a_blank_one_left_out(cli, table):
    table = table.astype({"cost": object})
    table.loc[3, "cost"] = ""
    table.to_csv("claims.csv", index=False)
    assert "1 rows of claims.csv have no 'cost'" in " ".join(cli.json(f"train {TRAIN} --steps 2")["warnings"])
    table.loc[5, "cost"] = "pending"
    table.to_csv("claims.csv", index=False)
    assert "line 7: 'pending'" in cli.error(f"train {TRAIN}")
    assert "trained for --task regression" in cli.error("disparity model.pt --task classification")


def test_a_scaffold_finds_the_task(cli, table):
    cli.json("scaffold --data claims.csv --label cost")
    assert cli.json("train --config config.yaml --steps 60", code=3)["overall"]["r2"] > 0.3


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (14_203_939, "14.2M"),
        (-230_374, "-230,374"),
        (0.01234, "0.0123"),
        (5.234e-6, "5.23e-6"),
        (1e15, "1e15"),
        (0, "0"),
    ],
)
def test_amounts_are_written_briefly(value, text):
    assert AMOUNT.bare(value) == text


@pytest.mark.parametrize(("unit", "columns"), [(1e4, 80), (300, 80), (1e-9, 80), (1e-9, 50)])
def test_a_terminal_cuts_no_amount_short(cli, table, monkeypatch, unit, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    table = table.head(200).assign(cost=unit * table.cost, p=-unit * table.cost, q=unit * table.age)
    table.to_csv("p.csv", index=False)
    Path("policy.yaml").write_text(f"max_bias: {1e4 * unit}")
    command = "disparity --predictions p.csv --task regression --label cost --prediction p --baseline-prediction q"
    command += " --group sex --policy policy.yaml"
    result, shown = cli.json(command), cli.run(command).out
    assert max(map(len, shown.splitlines())) <= columns
    for each in result["by_group"]:
        assert AMOUNT.span(each["privacy_cost_ci"]) in shown and AMOUNT.span(each["bias_ci"], "..") in shown
    assert AMOUNT.span(result["checks"][0]["ci"]) in shown


def test_a_declared_range_holds_the_predictions_and_one_in_other_units_is_doubted(cli, table):
    for high, is_doubted in ((10_000, False), (100, True)):
        Path("c.yaml").write_text(f"ranges: {{cost: [0, {high}]}}")
        result = cli.json(f"train {TRAIN} --config c.yaml --steps 2")
        assert ("outside the label's declared range" in str(result["warnings"])) == is_doubted
    assert max(dpaudit.predict("model.pt", data="claims.csv").predictions) <= 100


def test_amounts_beyond_the_declared_range_do_not_make_training_diverge(cli, table):
    Path("c.yaml").write_text("ranges: {cost: [0, 3000]}")
    assert cli.json(f"train {TRAIN} --config c.yaml --steps 40 --no-privacy")["overall"]["r2"] > 0.5


def test_a_model_that_goes_on_to_another_amount_learns_its_scale(cli, table):
    cli.json(f"train {TRAIN} --steps 40 --epsilon 1 --out m.pt")
    other = claims(seed=1)
    other.assign(days=other.pop("cost") / 1000).to_csv("stays.csv", index=False)
    further = "train --init m.pt --data stays.csv --task regression --steps 20 --other-people --seed 0"
    assert cli.json(f"{further} --label days")["overall"]["r2"] > 0.5
    assert "is an input" in cli.error(f"{further} --label age")


def test_a_mistaken_option_or_limit_gets_advice_that_suits_amounts(cli, table):
    assert "predicts one amount" in cli.error(f"train {TRAIN} --label age")
    assert "no meaning for --task regression" in cli.error(f"train {TRAIN} --loss cross-entropy")
    Path("policy.yaml").write_text("max_rmse: $1,500")
    assert "thousands separator" in cli.error(f"train {TRAIN} --policy policy.yaml")
    np.savez("rows.npz", x=table[["age", "dose"]], y=table.sex.to_numpy(str))
    assert "are not numbers" in cli.error("train --data rows.npz --task regression")


def test_the_cost_in_bias_is_covered_when_chance_may_turn_the_signs():
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(200):
        y = rng.normal(size=100)
        own, other = (Examples([], y, {}, np.full(100, level), task=REGRESSION) for level in (0.05, 0.01))
        low, high = Estimator(own.beside(other), Partition.whole(100)).cost(REGRESSION.metrics["bias"]).limits()
        covered += low[0] - 1e-9 <= 0.04 <= high[0] + 1e-9
    assert covered >= 190


def test_a_small_group_without_any_claim_passes_no_rule(cli):
    Path("p.csv").write_text("y,p,g\n" + "0,50,a\n1000,60,a\n" * 20 + "0,50,b\n0,51,b\n" * 10)
    Path("policy.yaml").write_text("slices: {g=b: {max_rmse: 100, max_bias: 10}}")
    command = "disparity --predictions p.csv --task regression --label y --prediction p --group g --policy policy.yaml"
    assert [check["verdict"] for check in cli.json(command, code=3)["checks"]] == ["inconclusive"] * 2


def test_a_dash_may_mean_zero_so_no_gate_passes(cli):
    Path("p.csv").write_text("y,p\n" + "1,2\n3,3\n-,900\n" * 20)
    Path("policy.yaml").write_text("max_rmse: 9")
    command = "disparity --predictions p.csv --task regression --label y --prediction p --policy policy.yaml"
    assert "a dash in 'y'" in str(cli.json(command, code=3)["warnings"])


def test_a_trained_module_keeps_its_units_when_it_is_trained_further():
    x = np.random.default_rng(0).normal(size=(3000, 2))
    y = 5000 + 100 * x[:, 0]
    first = dpaudit.train(None, x, y, task="regression", arch="linear", steps=60, seed=0)
    further = dpaudit.train(first.model, x, y, task="regression", epsilon=6, steps=20, seed=0)
    assert further.overall.r2 > 0.8


def test_a_loss_of_ones_own_may_take_logarithms():
    def loss(prediction, y):
        return (prediction - y * prediction.log()).mean()

    table = claims()
    trained = dpaudit.train(None, table[["dose", "sex"]], table.cost, task="regression", loss=loss, steps=2, seed=0)
    assert "loss-couples-records" not in [each.code for each in trained.notices]


def test_a_total_that_fills_its_row_is_refused(cli, table):
    rows = table.head(40)[["sex", "cost", "age"]]
    Path("p.csv").write_text(f"{rows.to_csv(index=False)}Total,{rows.cost.sum():.0f},{rows.age.sum()}\n")
    command = "disparity --predictions p.csv --task regression --label cost --prediction age"
    assert "line 42: 'cost' is the sum" in cli.error(command)
