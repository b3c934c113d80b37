"""`explain`, on causes that were planted."""

import numpy as np
import pytest

import dpaudit
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import Partition
from dpaudit.studies.explain import split_cost
from tests.helpers import slow


@pytest.mark.slow
def test_a_weak_feature_comes_out_as_noise(cli, model):
    result = cli.json(f"explain {model} --seeds 5")
    weak = result["by_cell"][-1]
    assert weak["due_to_noise_ci"][0] > 0.05
    assert weak["due_to_noise"] > 2 * abs(weak["due_to_clipping"])
    for each in (result["overall"], *result["by_class"], *result["by_group"], *result["by_cell"]):
        assert each["privacy_cost"] == pytest.approx(each["due_to_clipping"] + each["due_to_noise"])
    assert weak["share"] == pytest.approx(1 / 9, abs=0.01)
    assert "Noise causes the cost for class 1" in " ".join(cli.run(f"explain {model} --seeds 5").out.split())


def test_a_rare_class_with_negligible_noise_comes_out_as_clipping():
    options = {
        "data": "digits",
        "arch": "linear",
        "thin": {"8": 0.2},
        "sigma": 0.01,
        "clip": 0.1,
        "lr": 0.03,
        "steps": 80,
    }
    result = dpaudit.audit(**options, explain=True, skip="attack", seed=0)
    rare = result.explain.by_class[8]
    assert rare.culprit == "clipping"
    assert abs(rare.due_to_noise) < 0.05
    assert result.explain.overall.recovered_by_stride > 0
    rates = {arm.name: arm.lr for arm in result.explain.arms}
    assert rates["clipped"] == rates["private"] < rates["stride"]
    assert "Clipping causes the cost for class 8" in result.findings[1]


def test_without_explain_no_cause_is_claimed(cli, model):
    findings = cli.json(f"audit {model} --skip attack")["findings"]
    assert "The cause was not measured" in findings[1]
    assert "ε = " in findings[2]


def test_intervals_cover_the_spread_between_runs():
    rng = np.random.default_rng(0)
    label = np.zeros(3000, int)

    def arm(mean):
        runs = [(rng.random(3000) > mean + rng.normal(0, 0.05)).astype(int) for _ in range(3)]
        return Examples.of_runs([Examples(["a", "b"], label, {}, run) for run in runs])

    found = [
        split_cost({"twin": arm(0.8), "clipped": arm(0.7), "private": arm(0.5)}, Partition.whole(3000))[0]
        for _ in range(200)
    ]
    assert np.mean([each.due_to_noise_ci[0] <= 0.2 <= each.due_to_noise_ci[1] for each in found]) >= 0.92


def test_refusals(cli, model):
    assert "--seeds 2" in cli.error(f"explain {model} --seeds 1")
    cli.json("train --no-privacy --steps 2 --lr 0.1")
    assert "not private" in cli.error("explain model.pt")


@pytest.mark.parametrize("options", ["", slow("--seeds 2"), slow("--baseline base.pt")])
def test_one_report_gives_a_slice_one_cost(cli, options):
    recipe = "--steps 10 --seed 0"
    accuracy = cli.json(f"train {recipe} --epsilon 1")["overall"]["accuracy"]
    if "baseline" in options:
        cli.json(f"train {recipe} --no-privacy --out base.pt")
    report = cli.json(f"audit model.pt --explain --skip attack --skip fnr {options}")
    shown, split = (
        [each["overall"], *each["by_class"], *each["by_cell"]] for each in map(report.get, ("disparity", "explain"))
    )
    for first, second in zip(shown, split, strict=True):
        assert (first["privacy_cost"], first["privacy_cost_ci"]) == (second["privacy_cost"], second["privacy_cost_ci"])
        assert second["privacy_cost"] == pytest.approx(second["due_to_clipping"] + second["due_to_noise"])
    assert (shown[0]["accuracy"] == accuracy) == ("seeds" not in options)
