"""`remedy`."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from torch import nn

import dpaudit
from dpaudit.evaluation.examples import Examples
from dpaudit.studies.remedy.candidates import Judge
from tests.helpers import pld_epsilon


def save(path, counts, flip_test=False, distance=2.0):
    rng = np.random.default_rng(len(path))
    arrays = {}
    for split, sizes in (("train", counts), ("test", [400, 400])):
        y = np.repeat([0, 1], sizes)
        arrays[f"x_{split}"] = (distance * np.eye(4)[y] + rng.normal(size=(len(y), 4))).astype("f4")
        arrays[f"y_{split}"] = 1 - y if flip_test and split == "test" else y
    np.savez(path, **arrays)


RECIPE = "--arch linear --bounds -14,14 --epsilon 2 --steps 30 --batch-size 600 --seed 0"


def test_a_checkpoint_is_repaired_at_its_epsilon_without_a_look_at_the_test_rows(cli):
    save("d.npz", [2800, 250])
    first = cli.json(f"train --data d.npz {RECIPE} --out m.pt")
    result = cli.json(
        "remedy m.pt --goal worst-slice --max-accuracy-loss 0.2 --seed 0 --release r.safetensors --report r.html"
    )
    assert result["chosen"] == "balance"
    assert result["before"]["overall"]["accuracy"] == first["overall"]["accuracy"]
    assert result["after"]["worst"]["accuracy"] > 0.7 and result["gain_ci"][0] > 0.1
    assert 1.95 < result["after"]["privacy"]["epsilon"] <= first["privacy"]["epsilon"]
    privacy = cli.json("card r.safetensors")["privacy"]
    own_delta = sum(each.get("delta", 0) for each in privacy["ledger"])
    assert privacy["epsilon"] == pytest.approx(pld_epsilon(privacy["history"], 1e-5 - own_delta), rel=0.01)
    assert result["composed_epsilon"] > pld_epsilon(privacy["history"] + first["privacy"]["history"], 1.5e-5)
    assert "chosen-on-private-data" not in [each["code"] for each in privacy["notices"]]
    assert "seed" not in yaml.safe_load(Path(result["config"]).read_text())
    again = cli.json(f"train --config {result['config']} --seed 0 --out again.pt")
    searched = {each["name"] for each in privacy["ledger"]} - {each["name"] for each in again["privacy"]["ledger"]}
    assert searched == {
        "search: scores",
        "search: class balance",
        "search: gradients, class weights",
        "search: gradients, the recipe as it is",
    } | {name for name in searched if "feature" in name}
    assert again["recipe"]["balance"] and again["privacy"]["noise_multiplier"] < privacy["noise_multiplier"]
    save("d.npz", [2800, 250], flip_test=True)
    cli.json(f"train --data d.npz {RECIPE} --out m.pt")
    assert (
        cli.json("remedy m.pt --goal worst-slice --max-accuracy-loss 0.2 --seed 0")["candidates"]
        == result["candidates"]
    )


@pytest.mark.slow
def test_a_remedy_that_costs_more_accuracy_than_allowed_is_not_chosen(cli):
    # The classes overlap so much that equal accuracy on both costs well over ten points overall.
    save("d.npz", [2800, 250], distance=0.8)
    command = f"remedy --goal worst-slice --data d.npz {RECIPE}"
    assert cli.json(f"{command} --max-accuracy-loss 0.9 --out lax.pt")["chosen"] == "balance"

    strict = cli.json(f"{command} --max-accuracy-loss 0 --out strict.pt")
    accuracy = {each["name"]: each["accuracy"] for each in strict["candidates"]}
    assert strict["chosen"] != "balance"
    assert strict["chosen"] is None or accuracy[strict["chosen"]] >= accuracy["the recipe as it is"]


@pytest.mark.slow
def test_when_nothing_helps_it_says_so_and_public_data_leaves_no_caveat(cli):
    save("d.npz", [900, 900], distance=9)
    save("public.npz", [900, 900], distance=9)
    command = f"remedy --data d.npz {RECIPE} --public-data public.npz --goal cost-gap"
    result = cli.json(command)
    assert result["chosen"] is None and result["after"] == result["before"]
    assert result["private_runs"] == 1
    assert result["composed_epsilon"] == pytest.approx(result["privacy"]["epsilon"], rel=0.01)
    assert "chosen-on-private-data" not in [each["code"] for each in result["privacy"]["notices"]]
    assert "No remedy helped beyond chance" in cli.run(command).out


def test_the_private_rows_cannot_pass_as_public(cli, people):
    assert "are also in" in cli.error("remedy --data people.csv --label paid --public-data people.csv")
    save("d.npz", [900, 900], distance=9)
    assert "are also in" in cli.error(f"remedy --data d.npz {RECIPE} --public-data d.npz")


def test_equal_runs_are_seldom_told_apart():
    rng = np.random.default_rng(0)
    label = np.repeat(np.arange(4), [200, 80, 30, 12])
    judge = Judge.of("worst-slice", Examples(list("abcd"), label, {}, label), smooth=True)
    claims = [judge.gain(*(rng.random((2, len(label))) < 0.7).astype(float))[1][0] > 0 for _ in range(10)]
    assert sum(claims) <= 1


def test_refusals(cli):
    assert "no privacy" in cli.error("remedy --no-privacy")
    dpaudit.train(sigma=1, steps=1, out="m.pt", release="r.safetensors")
    assert "is a release" in cli.error("remedy r.safetensors")
    assert "overwrite an input" in cli.error("remedy m.pt --out m.pt")


def test_a_module_can_be_remedied():
    save("d.npz", [2800, 250])
    net = nn.Linear(4, 2)
    result = dpaudit.remedy(net, data="d.npz", epsilon=2, steps=30, goal="worst-slice", max_accuracy_loss=0.3, seed=0)
    assert result.chosen == "balance" and result.gain > 0.1 and result.privacy.epsilon <= 2
