"""Files of format versions 2 and 3 keep opening.

Version 2 holds two stages by user, on version-1/visits.csv. Version 3 holds centring, a shift and class weights.
"""

import json
import shutil

import pytest

from tests.helpers import FIXTURES


@pytest.fixture(autouse=True)
def files(scratch):
    shutil.copytree(FIXTURES / "version-2", ".", dirs_exist_ok=True)
    shutil.copy(FIXTURES / "version-1/visits.csv", ".")


def test_a_checkpoint_gives_the_figures_that_it_was_saved_with(cli):
    with open("trained.json") as file:
        then = json.load(file)
    now = cli.json("disparity model.pt")
    assert now["privacy"] == then["privacy"]
    assert now["overall"]["loss"] == pytest.approx(then["overall"]["loss"], rel=1e-4)


def test_a_release_keeps_its_privacy_and_can_be_trained_further(cli):
    privacy = cli.json("disparity model.safetensors --data visits.csv --user person")["privacy"]
    assert privacy == cli.json("disparity model.pt")["privacy"]
    further = cli.json(
        "train --data visits.csv --label paid --user person --init model.safetensors --sigma 2 --steps 5"
    )
    assert len(further["privacy"]["stages"]) == 3
    assert further["privacy"]["epsilon"] > privacy["epsilon"]


@pytest.mark.parametrize("name", ["balanced", "adversarial"])
def test_version_3_keeps_its_figures(cli, name):
    shutil.copytree(FIXTURES / "version-3", ".", dirs_exist_ok=True)
    with open(f"{name}.json") as file:
        then = json.load(file)
    for model in (f"{name}.pt", f"{name}.safetensors --data rows.npz"):
        now = cli.json(f"disparity {model}")
        assert now["privacy"] == then["privacy"]
        assert now["overall"]["loss"] == pytest.approx(then["overall"]["loss"], rel=1e-4)
