"""The files of a run: what each holds, when it is written, and that none is lost or read while damaged."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest
import torch

import dpaudit

TRAIN = "train --data people.csv --label paid --steps 5"


def test_a_checkpoint_without_its_private_file_asks_for_data_and_still_works(cli, people):
    cli.json(f"{TRAIN} --seed 0")
    assert set(torch.load("model.pt")) == {"dpaudit", "state_dict"}
    assert b"people.csv" not in Path("model.pt").read_bytes()
    assert os.stat("model.pt.private").st_mode & 0o077 == 0
    table = pd.read_csv("people.csv")
    logits = dpaudit.load_model("model.pt")(table)
    os.remove("model.pt.private")
    assert "--data" in cli.error("disparity model.pt")
    assert cli.json("disparity model.pt --data people.csv")["overall"]["n"] == 400
    cli.json("export model.pt --out model.safetensors")
    for path in ("model.pt", "model.safetensors"):
        torch.testing.assert_close(dpaudit.load_model(path)(table), logits)


def test_an_export_is_the_release_that_training_would_write(cli, people):
    cli.json(f"{TRAIN} --seed 0 --release trained.safetensors")
    assert cli.json("export model.pt --out later.safetensors")["release"] == "later.safetensors"
    assert Path("later.safetensors").read_bytes() == Path("trained.safetensors").read_bytes()
    assert ".safetensors" in cli.error("export model.pt --out model.bin")


def test_another_models_private_file_is_not_used(cli, people):
    cli.json(f"{TRAIN} --seed 0")
    cli.json(f"{TRAIN} --seed 1 --out other.pt")
    os.replace("other.pt.private", "model.pt.private")
    assert "another model" in cli.error("disparity model.pt")


@pytest.mark.parametrize("command", [TRAIN, "audit --data people.csv --label paid --steps 5 --skip twin,attack,fnr"])
def test_only_a_gate_that_passes_lets_a_release_out(cli, people, command):
    failed = cli.json(f"{command} --seed 0 --out m.pt --max-epsilon 1 --release r.safetensors", code=1)
    assert "r.safetensors" not in json.dumps(failed | {"warnings": [], "notices": []})
    cli.json("export m.pt --out r.safetensors --max-epsilon 1", code=1)
    assert Path("m.pt").exists() and not Path("r.safetensors").exists()
    cli.json(f"{command} --seed 0 --max-epsilon 3 --release r.safetensors")
    assert Path("r.safetensors").exists()


@pytest.mark.parametrize("name", ["model.pt", "model.pt.private", "r.safetensors"])
def test_one_changed_byte_is_noticed(cli, people, name):
    cli.json(f"{TRAIN} --seed 0 --release r.safetensors")
    whole = Path(name).read_bytes()
    bias = dpaudit.load_model("model.pt").net[-1].bias.detach().numpy().tobytes()
    in_tensor = len(whole) - 1 if name.endswith("private") else whole.index(bias)
    for position in (in_tensor, whole.index(b"income")):
        content = bytearray(whole)
        content[position] ^= 1
        Path(name).write_bytes(content)
        assert "damaged" in cli.error(f"card {name.removesuffix('.private')}")


def test_a_model_that_is_replaced_unasked_is_kept(cli, people):
    accuracies = [cli.json(f"{TRAIN} --seed {seed}")["overall"] for seed in range(3)]
    for name, overall in zip(("model.previous-1.pt", "model.previous.pt", "model.pt"), accuracies, strict=True):
        assert cli.json(f"disparity {name}")["overall"] == overall
    cli.json(f"{TRAIN} --seed 0 --out model.pt")
    assert not Path("model.previous-2.pt").exists()


@pytest.mark.parametrize(
    "command",
    [
        "card model.pt --report people.csv",
        "predict model.pt --data new.csv --out people.csv",
        "predict model.pt --data new.csv --out model.pt.private",
        "train --data new.csv --label paid --init model.pt --out people.csv",
        "train --data people.csv --label paid --init model.previous.pt",
    ],
)
def test_no_output_replaces_an_input(cli, people, command):
    for seed in range(2):
        cli.json(f"{TRAIN} --seed {seed}")
    Path("new.csv").write_bytes(Path("people.csv").read_bytes())
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    assert "overwrite an input" in cli.error(command)
    assert before == {path: path.read_bytes() for path in before}


def test_a_replaced_output_keeps_its_permissions(cli, people):
    cli.json(f"{TRAIN} --seed 0")
    Path("scores.csv").touch(mode=0o600)
    cli.json("predict model.pt --data people.csv --out scores.csv")
    assert os.stat("scores.csv").st_mode & 0o777 == 0o600


def test_a_declared_decimal_mark_settles_later_files(cli):
    Path("t.csv").write_text(
        "income,y\n" + "".join(f"{10 + row % 80}.500,{int(row % 80 > 40)}\n" for row in range(800))
    )
    cli.json("train --data t.csv --label y --decimal , --steps 40 --seed 0 --release r.safetensors")
    stated = cli.json("predict r.safetensors --data t.csv --decimal ,")["predictions"]
    assert cli.json("predict r.safetensors --data t.csv")["predictions"] == stated and len(set(stated)) == 2
