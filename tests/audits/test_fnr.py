from pathlib import Path

import numpy as np
import pytest
import torch

import dpaudit
from tests.helpers import slow

NORMS = {("0", "majority"): 4, ("0", "minority"): 2, ("1", "majority"): 1.5, ("1", "minority"): 0.5}


@pytest.mark.parametrize("split_seed", [0, 1, slow(2), slow(3)])
def test_the_true_norms_are_recovered_before_training(cli, split_seed):
    result = cli.json(f"fnr --sigma 2 --clip 0.5 --batch-size 100 --split-seed {split_seed}")
    assert result["sigma_n"] == pytest.approx(2 * 0.5 / 100)
    for cell in result["by_cell"]:
        assert cell["feature_norm"] == pytest.approx(NORMS[cell["class"], cell["group"]["group"]], rel=0.1)
        assert cell["fnr"] == pytest.approx(cell["feature_norm"] / 0.01)
        assert cell["effective_fnr"] == pytest.approx(cell["share"] * cell["clip_factor"] * cell["fnr"])
    assert [cell["share"] for cell in result["by_cell"]] == pytest.approx([1 / 9, 2 / 9, 2 / 9, 4 / 9])


def test_a_model_gives_the_same_ratios_as_its_options(cli, model):
    before = cli.json("fnr --sigma 4")["by_cell"]
    assert all(each.pop("forecast") is not None for each in before)
    assert cli.json(f"fnr {model}")["by_cell"] == before


@pytest.mark.slow
def test_a_small_cell_is_not_flattered_by_its_noise(cli):
    # With 18 records and noise 0.5, the plain norm of the mean would be about 1.25.
    Path("c.yaml").write_text("synthetic: {records: 162, patch_noise: 0.5}")
    cells = [cli.json(f"fnr --config c.yaml --sigma 1 --split-seed {seed}")["by_cell"][0] for seed in range(8)]
    assert np.mean([cell["feature_norm"] ** 2 for cell in cells]) == pytest.approx(0.25, abs=0.15)


@pytest.mark.slow
def test_only_the_part_of_the_mean_that_tells_classes_apart_counts_and_the_interval_covers_it():
    covered = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        y = (np.arange(400) < 60).astype(int)
        x = 0.5 + 0.05 * rng.standard_normal((400, 50))
        x[:, 0] += 0.15 * y
        result = dpaudit.fnr(None, x, y, sigma=1, steps=4, bounds=(0, 1), arch="linear", preprocessing="data")
        weakest = result.by_class[0]
        assert (weakest.class_name, weakest.feature_norm) == ("1", pytest.approx(0.15, abs=0.04))
        covered.append(weakest.ci[0] <= 0.15 / result.sigma_n <= weakest.ci[1])
    assert np.mean(covered) >= 0.9


def test_without_noise_the_ratio_is_null_with_a_reason(cli):
    cell = cli.json("fnr --no-privacy")["by_cell"][0]
    assert cell["fnr"] is None
    assert "no noise" in cell["reason"]


@pytest.mark.slow
def test_following_the_advice_lifts_the_weakest_cell_to_the_median():
    first = dpaudit.fnr(sigma=8)
    (advice,) = first.advice
    assert advice.title == "class 1, group = minority"
    followed = dpaudit.fnr(sigma=advice.sigma)
    assert followed.by_cell[0].effective_fnr == pytest.approx(advice.target)
    assert advice.sigma_epsilon == followed.privacy.epsilon < 10
    assert dpaudit.fnr(sigma=2).advice[0].sigma is None  # Its ε would be of no use.
    weak = 100 + advice.added_records
    grown = dpaudit.fnr(sigma=8, synthetic={"records": 800 + weak, "shares": [400, 200, 200, weak]})
    ratios = {cell.title: cell.effective_fnr for cell in grown.by_cell}
    assert ratios[advice.title] == pytest.approx(np.median(list(ratios.values())), rel=0.1)


def test_clip_factors_are_measured_on_the_model():
    torch.manual_seed(0)
    net, x, y = torch.nn.Linear(5, 2), 3 * torch.randn(100, 5), torch.arange(100) % 2
    norms = (net(x).softmax(1) - torch.eye(2)[y]).norm(dim=1) * (x.square().sum(1) + 1).sqrt()
    for signal in dpaudit.fnr(net, x, y, sigma=1, clip=2, batch_size=10).by_class:
        assert signal.clip_factor == pytest.approx((2 / norms[y == int(signal.class_name)]).clamp(max=1).mean().item())


def test_the_forecast_names_a_rare_class_and_declines_to_rank_equals():
    rare = dpaudit.fnr(data="digits", arch="linear", thin={"3": 0.15}, sigma=2, steps=90)
    assert max(rare.by_class, key=lambda each: each.forecast).class_name == "3"
    assert rare.too_alike is False
    y = np.arange(3000) % 6
    x = (5 * np.eye(6)[y] + np.random.default_rng(0).normal(size=(3000, 6))).astype("f4")
    assert dpaudit.fnr(None, x, y, arch="linear", sigma=2, steps=90).too_alike
