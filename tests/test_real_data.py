"""The core commands on real data, with short recipes. The full ones are in benchmarks/."""

import tarfile

import numpy as np
import pytest

from tests.helpers import slow


@pytest.fixture(scope="session")
def cifar(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar")
    with tarfile.open(real_data / "cifar10-jpeg-subset.tar.gz") as archive:
        archive.extractall(folder, [entry for entry in archive if entry.isfile()][::6], filter="data")
    return folder


def test_adult_at_epsilon_1_with_defaults(cli, real_data):
    data = f"--data {real_data}/adult.csv --label Salary --group sex --group race --epsilon 1 --seed 0"
    result = cli.json(f"audit {data} --attack-rows 500")
    assert result["disparity"]["overall"]["accuracy"] >= 0.84
    assert 0.99 <= result["privacy"]["epsilon"] <= 1
    assert [each["class"] for each in result["disparity"]["by_class"]] == ["<=50K", ">50K"]
    overall = result["disparity"]["overall"]
    assert (overall["auc"] > 0.9, overall["loss"] < 0.34, overall["calibration_error"] < 0.035) == (True, True, True)
    assert np.ptp([each["privacy_cost"] for each in result["disparity"]["by_cell"][:4]]) < 0.06
    assert [each["shift"] for each in cli.json(f"compare-pretrain {data} --steps 20 --seeds 2")["results"]] == [0]


@pytest.mark.parametrize(("name", "least"), [slow("mnist", 0.75), ("fashion", 0.6), slow("cifar", 0.2)])
def test_images(cli, real_data, request, name, least):
    folder = real_data / "mnist" if name == "mnist" else request.getfixturevalue(name)
    accuracy = cli.json(f"train --data {folder} --sigma 1 --steps 80 --batch-size 128 --seed 0")["overall"]["accuracy"]
    assert accuracy > least
    result = cli.json("audit model.pt --attack-rows 100 --radius 8/255 --twin-lr 0.03")
    assert result["disparity"]["overall"]["accuracy"] == accuracy
    assert len(result["fnr"]["by_class"]) == 10
    assert result["attack"]["results"][0]["overall"]["accuracy"] < result["attack"]["clean"]["accuracy"]
