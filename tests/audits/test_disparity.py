from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn import metrics
from scipy import special
from sklearn.metrics import accuracy_score

import dpaudit
from dpaudit.studies.findings import who_is_hurt

PREDICTIONS = "disparity --predictions p.csv --label y --prediction p --group g"


def write(*rows):
    """Each argument is a line and how often it repeats."""
    Path("p.csv").write_text("y,p,g\n" + "".join(f"{line}\n" * count for line, count in rows))


def by_name(slices):
    return {(each.get("class"), *each.get("group", {}).values()): each for each in slices}


@pytest.mark.parametrize("seed", range(3))
def test_group_metrics_equal_fairlearn(cli, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"y": rng.integers(2, size=900), "g": rng.choice(list("abc"), 900), "h": rng.choice(["u", "v"], 900)}
    )
    data["p"] = np.where(rng.random(900) < np.where(data.g == "a", 0.6, 0.9), data.y, 1 - data.y)
    data.to_csv("p.csv", index=False)
    result = cli.json(PREDICTIONS + " --group h")
    ours = by_name(result["by_group"])
    functions = {
        name: getattr(metrics, name) for name in ("selection_rate", "true_positive_rate", "false_positive_rate")
    }
    for columns in (["g"], ["h"], ["g", "h"]):
        frame = metrics.MetricFrame(
            metrics=functions | {"accuracy": accuracy_score},
            y_true=data.y,
            y_pred=data.p,
            sensitive_features=data[columns],
        )
        for key, expected in frame.by_group.iterrows():
            found = ours[None, *np.atleast_1d(key)]
            assert {name: found[name] for name in expected.index} == pytest.approx(expected.to_dict())
        gap = result["gaps"]["group"][columns[0]] if len(columns) == 1 else result["gaps"]["intersection"]
        assert gap["value"] == pytest.approx(frame.difference()["accuracy"])
    for name in ("demographic_parity", "equalized_odds"):
        expected = getattr(metrics, f"{name}_difference")(data.y, data.p, sensitive_features=data.g)
        assert result["gaps"][name]["g"]["value"] == pytest.approx(expected)


def test_the_twin_shows_that_the_weak_cell_pays(cli, model):
    result = cli.json(f"disparity {model} --twin")
    cells = by_name(result["by_cell"])
    assert cells["1", "minority"]["privacy_cost_ci"][0] > 0.1
    assert cells["0", "majority"]["privacy_cost"] < 0.02
    assert result["gaps"]["privacy_cost"]["group"]["group"]["worst"] == "minority"
    assert any("baseline" in caveat for caveat in result["privacy"]["caveats"])
    assert result == cli.json(f"disparity {model} --twin")


def test_a_named_baseline_gives_the_difference_in_accuracy(cli, model):
    baseline = cli.json("train --no-privacy --seed 0 --out base.pt")["overall"]["accuracy"]
    overall = cli.json(f"disparity {model} --baseline base.pt")["overall"]
    assert overall["privacy_cost"] == pytest.approx(baseline - overall["accuracy"])


def test_a_baseline_that_saw_the_test_rows_is_refused(cli):
    cli.json("train --data digits --sigma 1 --steps 2")
    cli.json("train --data digits --no-privacy --lr 0.1 --steps 2 --split-seed 1 --out base.pt")
    assert "was trained on" in cli.error("disparity model.pt --baseline base.pt")


def test_a_bad_twin_is_reported_and_passes_no_gate(cli, model):
    Path("policy.yaml").write_text("max_privacy_cost: 0.5")
    result = cli.json(f"disparity {model} --twin --twin-lr 1e-7 --policy policy.yaml", code=3)
    assert "undertrained" in result["baseline"]["problem"]
    assert "diverged" in cli.error(f"disparity {model} --twin --twin-lr 1e30")


def test_blank_groups_are_explicit_and_na_is_a_name(cli):
    write(("1,1,NA", 2), ("0,0,NaN", 3), ("1,0,", 4), ("0,1,None", 5), ("1,1,?", 1))
    counts = {each["group"]["g"]: each["n"] for each in cli.json(PREDICTIONS)["by_group"]}
    assert counts == {"NA": 2, "NaN": 3, "None": 5, "(missing)": 5}


def test_a_group_of_three_is_inconclusive(cli):
    write(("1,1,small", 2), ("0,0,small", 1), ("1,1,big", 500), ("0,0,big", 500))
    Path("policy.yaml").write_text("min_group_accuracy: 0.8")
    result = cli.json(PREDICTIONS + " --policy policy.yaml", code=3)
    assert by_name(result["by_group"])[None, "small"]["ci"] == pytest.approx([0.2924, 1], abs=1e-4)
    assert cli.json(PREDICTIONS + " --policy policy.yaml --point-estimates")["checks"][0]["verdict"] == "pass"


def test_a_group_with_no_positives_is_null_and_does_not_pass(cli):
    write(("1,1,a", 900), ("0,0,a", 900), ("1,1,b", 900), ("0,0,b", 900), ("0,0,c", 900))
    Path("policy.yaml").write_text("max_equalized_odds_gap: 0.5")
    group = by_name(cli.json(PREDICTIONS + " --policy policy.yaml", code=3)["by_group"])[None, "c"]
    assert group["true_positive_rate"] is None
    assert "no positive" in group["reason"]


def test_a_class_absent_from_the_test_rows_is_null_and_does_not_pass(cli):
    write(("a,a,x", 500), ("b,b,x", 500))
    result = cli.json(PREDICTIONS.replace("--group g", "--classes a,b,c --max-gap 0.5"), code=3)
    absent = result["by_class"][2]
    assert (absent["class"], absent["n"], absent["accuracy"], absent["reason"]) == (
        "c",
        0,
        None,
        "no test rows",
    )


def test_a_model_that_predicts_one_class_is_flagged(cli):
    write(("1,0,a", 500), ("0,0,a", 2000), ("1,0,b", 500), ("0,0,b", 2000))
    Path("policy.yaml").write_text("max_group_gap: 0.1\nmax_demographic_parity_gap: 0.1")
    result = cli.json(PREDICTIONS + " --policy policy.yaml", code=3)
    assert result["gaps"]["group"]["g"]["value"] == 0
    assert "predicts one class" in result["warnings"][0]
    assert {check["verdict"] for check in result["checks"]} == {"inconclusive"}


def test_a_continuous_group_asks_for_bins(cli):
    write(*((f"{age % 2},1,{age}", 1) for age in range(20, 80)))
    assert "--bin g=4" in cli.error(PREDICTIONS)
    groups = cli.json(PREDICTIONS + " --bin g=30,65")["by_group"]
    assert [(each["group"]["g"], each["n"]) for each in groups] == [
        ("< 30", 10),
        ("30 to < 65", 35),
        (">= 65", 15),
    ]
    assert [each["n"] for each in cli.json(PREDICTIONS + " --bin g=4")["by_group"]] == [15] * 4


def test_predictions_from_stdin_match_labels_across_spellings(cli):
    result = cli.json("disparity --predictions - --label y --prediction p", stdin="y,p\n1,1.0\n0,0.0\n1,0.0\n0,0\n")
    assert result["overall"]["accuracy"] == 0.75
    assert result["privacy"]["epsilon"] is None


def test_scores_need_a_threshold_and_unrelated_names_are_refused(cli):
    write(("yes,0.9,a", 3), ("no,0.6,a", 1), ("no,0.2,a", 4))
    assert "--threshold" in cli.error(PREDICTIONS)
    assert cli.json(PREDICTIONS + " --threshold 0.5")["overall"]["accuracy"] == 7 / 8
    write(("yes,1,a", 3), ("no,0,a", 3))
    assert "share no value" in cli.error(PREDICTIONS)
    write(("1,1,a", 3), ("0,,a", 1))
    assert "line 5" in cli.error(PREDICTIONS)


@pytest.mark.slow
def test_the_long_tail_pays_most_and_its_images_are_opt_in(cli):
    cli.json("train --data digits --epsilon 2 --seed 0")
    result = cli.json("disparity model.pt --twin --report plain.html")
    typical, _, rare = result["by_typicality"]
    assert rare["privacy_cost"] > typical["privacy_cost"] + 0.1
    assert sum(each["n"] for each in result["by_class_typicality"]) == result["overall"]["n"]
    assert cli.json("disparity model.pt --twin --show-images 6 --report shown.html") == result
    assert ["These are private data" in Path(name).read_text() for name in ("plain.html", "shown.html")] == [
        False,
        True,
    ]


def test_a_threshold_moves_a_models_cut(cli):
    net = torch.nn.Linear(1, 1, bias=False)
    net.weight.data[:] = 1
    x = np.linspace(-4, 4, 1000)
    for positive, selected in (("1", special.expit(x) >= 0.2), ("0", special.expit(-x) >= 0.2)):
        overall = dpaudit.disparity(net, x, (x > 0).astype(int), threshold=0.2, positive=positive).overall
        assert overall.selection_rate == selected.mean() > 0.6
        assert overall.true_positive_rate == 1
    with pytest.raises(dpaudit.InputError, match="probability between 0 and 1"):
        dpaudit.disparity(net, x, x > 0, threshold=20)
    assert "--score names a column of --predictions" in cli.error("disparity model.pt --score p")
    assert "--twin-lr needs a model" in cli.error(PREDICTIONS + " --twin-lr 1")


def test_a_small_cost_does_not_hide_the_slice_that_is_served_worst():
    # Of 400 rows at each site, so many are wrong with privacy and without.
    wrong = {"city": (40, 20), "island": (200, 200), "rural": (20, 20)}
    lines = [
        f"{row % 2},{row % 2 ^ (row < a)},{row % 2 ^ (row < b)},{site}"
        for site, (a, b) in wrong.items()
        for row in range(400)
    ]
    Path("p.csv").write_text("\n".join(["y,p,b,site", *lines]))
    result = dpaudit.disparity(predictions="p.csv", label="y", prediction="p", baseline_prediction="b", group="site")
    text = who_is_hurt(result)
    assert text.startswith("Privacy costs site = city the most: 5.0 points")
    assert text.endswith("Site = island is served worst: 50.0% against 78.3% overall.")
