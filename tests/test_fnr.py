from pathlib import Path

import numpy as np
import pytest

import dpaudit

NORMS = {("0", "majority"): 4, ("0", "minority"): 2, ("1", "majority"): 1.5, ("1", "minority"): 0.5}


@pytest.mark.parametrize("split_seed", range(4))
def test_the_true_norms_are_recovered_before_training(cli, split_seed):
    result = cli.json(f"fnr --sigma 2 --clip 0.5 --batch-size 100 --split-seed {split_seed}")
    assert result["sigma_n"] == pytest.approx(2 * 0.5 / 100)
    for cell in result["by_cell"]:
        assert cell["feature_norm"] == pytest.approx(NORMS[cell["class"], cell["group"]["group"]], rel=0.1)
        assert cell["fnr"] == pytest.approx(cell["feature_norm"] / 0.01)
        assert cell["effective_fnr"] == pytest.approx(cell["share"] * cell["clip_factor"] * cell["fnr"])
    assert [cell["share"] for cell in result["by_cell"]] == pytest.approx([1 / 9, 2 / 9, 2 / 9, 4 / 9])


def test_a_model_gives_the_same_ratios_as_its_options(cli, model):
    assert cli.json(f"fnr {model}")["by_cell"] == cli.json("fnr --sigma 4")["by_cell"]


def test_a_small_cell_is_not_flattered_by_its_noise(cli):
    # With 18 records and noise 0.5, the plain norm of the mean would be about 1.25.
    Path("c.yaml").write_text("synthetic: {records: 162, patch_noise: 0.5}")
    cells = [cli.json(f"fnr --config c.yaml --sigma 1 --split-seed {seed}")["by_cell"][0] for seed in range(8)]
    assert np.mean([cell["feature_norm"] ** 2 for cell in cells]) == pytest.approx(0.25, abs=0.15)


def test_only_the_part_of_the_mean_that_tells_classes_apart_counts_and_the_interval_covers_it():
    covered = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        y = (np.arange(400) < 60).astype(int)
        x = 0.5 + 0.05 * rng.standard_normal((400, 50))
        x[:, 0] += 0.15 * y
        result = dpaudit.fnr(None, x, y, sigma=1, bounds=(0, 1), arch="linear")
        weakest = result.by_class[0]
        assert (weakest.class_name, weakest.feature_norm) == ("1", pytest.approx(0.15, abs=0.04))
        covered.append(weakest.ci[0] <= 0.15 / result.sigma_n <= weakest.ci[1])
    assert np.mean(covered) >= 0.9


def test_without_noise_the_ratio_is_null_with_a_reason(cli):
    cell = cli.json("fnr --no-privacy")["by_cell"][0]
    assert cell["fnr"] is None
    assert "no noise" in cell["reason"]
