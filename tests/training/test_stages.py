"""Several trainings of one model: whom each saw, and what the last release may claim."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import dpaudit
from tests.helpers import FIXTURES, pld_epsilon

# With these, the gradients are all that is spent on, so that ε has a closed form.
EXACT = {"preprocessing": "data"}
QUICK = "--preprocessing data --arch linear --steps 20 --batch-size 40 --seed 0"
HISTORY = [(1.0, 0.05, 400)]


def save_rows(name, start, stop, patients=10):
    rng = np.random.default_rng(0)
    x = rng.random((4000, 4)).astype("f4")
    rows = np.arange(start, stop)
    train = {"x": x[rows], "y": x[rows, 0] > 0.5, "visit": rows, "patient": rows // patients}
    test = {"x": x[-100:], "y": x[-100:, 0] > 0.5, "visit": -1 - np.arange(100), "patient": -1 - np.arange(100)}
    np.savez(name, **{f"{k}_train": v for k, v in train.items()}, **{f"{k}_test": v for k, v in test.items()})


def test_the_release_bears_the_largest_epsilon_of_disjoint_stages(cli):
    save_rows("a.npz", 0, 400)
    save_rows("b.npz", 400, 800)
    first = cli.json(f"train --data a.npz --epsilon 20 {QUICK} --out a.pt")["privacy"]
    command = f"train --data b.npz --init a.pt --other-people --epsilon 1 {QUICK} --out b.pt --max-epsilon 1"
    privacy = cli.json(command, code=1)["privacy"]
    assert privacy["epsilon"] == first["epsilon"] == pytest.approx(pld_epsilon(privacy["history"], 1e-5), rel=2e-3)
    assert [stage["borne"] for stage in privacy["stages"]] == pytest.approx([20, 1], rel=0.01)
    cli.json("export b.pt --out b.safetensors")
    shown = cli.run("disparity b.safetensors --data b.npz --max-epsilon 1")
    assert shown.code == 1
    assert "Stage 1: ε = " in shown.out and "Stage 2: ε = " in shown.out


def test_a_third_stage_adds_to_all_earlier_ones(cli):
    save_rows("a.npz", 0, 400)
    save_rows("b.npz", 400, 800)
    cli.json(f"train --data a.npz --sigma 1 {QUICK} --out a.pt")
    cli.json(f"train --data b.npz --init a.pt --other-people --sigma 3 {QUICK} --out b.pt")
    privacy = cli.json(f"train --data a.npz --init b.pt --sigma 2 {QUICK} --out c.pt")["privacy"]
    assert privacy["epsilon"] == pytest.approx(pld_epsilon([(1, 0.1, 20), (3, 0.1, 20), (2, 0.1, 20)], 1e-5), rel=2e-3)


@pytest.mark.parametrize("start", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize(
    ("first", "second"), [("--user visit", "--user patient"), ("--user patient", ""), ("", "--user patient")]
)
def test_stages_of_different_units_do_not_add(cli, start, first, second):
    save_rows("a.npz", 0, 400)
    cli.json(f"train --data a.npz {first} --sigma 2 {QUICK} --out a.pt --release a.safetensors")
    assert "cannot add" in cli.error(f"train --data a.npz {second} --init {start} --sigma 2 {QUICK}")


def test_one_column_name_for_other_users_does_not_add(cli):
    save_rows("a.npz", 0, 400, patients=2)
    save_rows("b.npz", 0, 400, patients=10)
    cli.json(f"train --data a.npz --user patient --sigma 2 {QUICK} --out a.pt")
    assert "belonged to another" in cli.error(f"train --data b.npz --user patient --init a.pt --sigma 2 {QUICK}")
    again = cli.json(f"train --data a.npz --user Patient --init a.pt --sigma 2 {QUICK}")["privacy"]
    assert again["epsilon"] == pytest.approx(pld_epsilon([(2, 0.2, 40)], 1e-5), rel=2e-3)


def test_a_small_public_start_inside_the_training_rows_is_refused(cli):
    x = np.random.default_rng(0).random((3100, 4)).astype("f4")
    y = x[:, 0] > 0.5
    # Its own test rows repeat its training rows, which makes chance duplicates look common.
    np.savez("small.npz", x_train=x[:30], y_train=y[:30], x_test=x[20:40], y_test=y[20:40])
    np.savez("large.npz", x_train=x[:3000], y_train=y[:3000], x_test=x[3000:], y_test=y[3000:])
    cli.json("train --data small.npz --no-privacy --arch linear --steps 5 --lr 0.1 --out small.pt")
    assert "no ε would hold" in cli.error(f"train --data large.npz --init small.pt {QUICK}")


def test_an_accountant_counts_with_a_module_and_with_a_path():
    save_rows("a.npz", 0, 400)
    options = {"data": "a.npz", "sigma": 2, "steps": 20, "batch_size": 40} | EXACT
    both = pytest.approx(pld_epsilon([*HISTORY, (2, 0.1, 20)], 1e-5), rel=2e-3)
    assert dpaudit.train(nn.Linear(4, 2), accountant=HISTORY, **options).privacy.epsilon == both
    Path("net.py").write_text("from torch import nn\ndef net(): return nn.Linear(4, 2)\n")
    torch.save(nn.Linear(4, 2).state_dict(), "w.pt")
    assert dpaudit.train(init="w.pt", arch="net.py:net", accountant=HISTORY, **options).privacy.epsilon == both
    audited = dpaudit.disparity("w.pt", arch="net.py:net", data="a.npz", accountant=HISTORY)
    assert audited.privacy.epsilon == pytest.approx(pld_epsilon(HISTORY, 1e-5), rel=2e-3)
    with pytest.raises(dpaudit.InputError, match="carries its own ε"):
        dpaudit.disparity(FIXTURES / "format-1.pt", accountant=HISTORY)


def test_a_model_that_dpaudit_trained_carries_its_epsilon_into_further_training():
    save_rows("a.npz", 0, 400)
    options = {"data": "a.npz", "sigma": 2, "steps": 20, "batch_size": 40} | EXACT
    again = dpaudit.train(dpaudit.train(arch="linear", **options).model, **options)
    assert again.privacy.epsilon == pytest.approx(pld_epsilon([(2, 0.1, 40)], 1e-5), rel=2e-3)


def test_a_version_1_file_that_understates_its_stages_is_corrected(cli):
    save_rows("a.npz", 0, 400)
    save_rows("b.npz", 400, 800)
    cli.json(f"train --data a.npz --sigma 0.6 {QUICK} --out a.pt")
    true = cli.json(f"train --data b.npz --init a.pt --other-people --sigma 4 {QUICK} --out b.pt")["privacy"]
    content = torch.load("b.pt")
    header = json.loads(content["dpaudit"])
    del header["checksum"]
    own = header["privacy"].pop("stages")[-1]
    header["privacy"] |= {"epsilon": own["epsilon"], "history": [[4, 0.1, 20]], "ledger": None}
    header["earlier"][0] |= {"history": [[0.6, 0.1, 20]], "caveats": []}
    torch.save(content | {"dpaudit": json.dumps(header | {"format_version": 1})}, "b.pt")
    result = cli.json("card b.pt")
    assert result["privacy"]["epsilon"] == pytest.approx(true["epsilon"])
    assert "too low" in " ".join(result["warnings"])


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("--user patient", "", "fail"),
        ("", "--user patient", "inconclusive"),
        ("--user patient", "--user visit", "inconclusive"),
        ("", "--delta 1e-4", "inconclusive"),
        ("", "--hidden-state", "inconclusive"),
        ("--user patient", "--user patient", "pass"),
    ],
)
def test_against_compares_what_epsilon_is_about(cli, before, after, verdict):
    save_rows("a.npz", 0, 400)
    train = "train --data a.npz --epsilon 3 --arch linear --epochs 2 --batch-size 20 --seed 0"
    cli.json(f"{train} {before} --out old.pt")
    cli.json(f"{train} {after} --out new.pt")
    cli.json("audit old.pt --skip attack --skip fnr --report old.json")
    checks = json.loads(cli.run("audit new.pt --skip attack --skip fnr --against old.json --json").out)["checks"]
    assert [check["verdict"] for check in checks if check["rule"] == "max_epsilon_rise"] == [verdict]
