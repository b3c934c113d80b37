"""`predict` and `card`."""

import csv
import hashlib
import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import dpaudit
from dpaudit.privacy.ledger import Entry, ledger_of
from dpaudit.privacy.risk import risk_of
from tests.helpers import FIXTURES


@pytest.fixture
def trained(cli, people):
    return cli.json("train --data people.csv --test-data people.csv --label paid --seed 0 --release r.safetensors")


def test_a_release_scores_as_its_checkpoint_and_as_the_audit_did(cli, people, trained):
    rows = list(csv.DictReader(io.StringIO(cli.run("predict r.safetensors --data people.csv").out)))
    right = [row["prediction"] == person[4] for row, person in zip(rows, people[1:], strict=True)]
    assert np.mean(right) == trained["overall"]["accuracy"]
    text = "SEX;Job;extra;Income;age\nF;astronaut;x;;30\n;café;x;80;70\nM;?;x;1e9;-5\n"
    release, checkpoint = (cli.json(f"predict {name} --data -", stdin=text) for name in ("r.safetensors", "model.pt"))
    np.testing.assert_allclose(release["probabilities"], checkpoint["probabilities"], atol=1e-6)
    assert release["rows"] == [2, 3, 4]
    Path("short.csv").write_text("age,income,sex\n30,50,F\n")
    assert "no column 'job'" in cli.error("predict r.safetensors --data short.csv")
    assert "overwrite an input" in cli.error("predict r.safetensors --data people.csv --out people.csv")


def test_a_data_frame_scores_as_a_file_does(cli, trained):
    frame = pd.read_csv("people.csv").iloc[:, ::-1]
    frame.loc[0, ["income", "job"]] = None
    frame.to_csv("new.csv", index=False)
    assert cli.json("predict r.safetensors --data new.csv --out scores.csv")["n"] == 400
    expected = pd.read_csv("scores.csv")[["probability_0", "probability_1"]]
    np.testing.assert_allclose(dpaudit.load_model("r.safetensors")(frame).softmax(1).detach(), expected, atol=1e-5)
    np.testing.assert_allclose(dpaudit.predict("r.safetensors", frame).probabilities, expected, atol=1e-5)


def test_images_and_arrays(cli):
    model = dpaudit.train(data="digits", sigma=1, steps=3, release="r.safetensors").model
    x = np.random.default_rng(0).integers(0, 256, (3, 8, 8), np.uint8)
    expected = model(torch.from_numpy(x[:, None])).softmax(1).detach()
    np.savez("x.npz", x=x)
    Path("new").mkdir()
    for index, image in enumerate(x):
        Image.fromarray(image).save(f"new/{index}.png")
    for data, stdin in (("x.npz", None), ("new", None), ("-", Path("x.npz").read_bytes())):
        found = cli.json(f"predict r.safetensors --data {data}", stdin=stdin)["probabilities"]
        np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(dpaudit.predict("r.safetensors", x).probabilities, expected, atol=1e-5)


def test_version_1_files(cli):
    data = FIXTURES / "table.csv"
    found = [cli.json(f"predict {FIXTURES}/format-1.{end} --data {data}") for end in ("pt", "safetensors")]
    assert found[0]["probabilities"] == found[1]["probabilities"]
    assert cli.json(f"card {FIXTURES}/format-1.safetensors")["format_version"] == 1


@pytest.mark.parametrize(
    ("stretch", "mu", "advantage", "caught"), [((1, 1, 1), 1, 0.3829, 0.0924), ((1, 0.01, 1000), 0.529, 0.1610, 0.0291)]
)
def test_risk_meets_the_reference_values(stretch, mu, advantage, caught):
    risk = risk_of(ledger_of((stretch,)), [0.01])
    assert (risk.mu, risk.advantage, *risk.true_positives) == pytest.approx((mu, advantage, caught), rel=5e-3)


def test_the_odds_include_an_entrys_own_delta_and_mu_does_not():
    plain = Entry(name="lists", noise_multiplier=1, sample_rate=1, steps=1)
    without, with_it = (risk_of((entry,), [0.01]) for entry in (plain, plain.replace(delta=0.01)))
    assert math.isclose(with_it.mu, without.mu)
    assert with_it.advantage > without.advantage + 0.01


def test_the_card(cli, trained):
    card = cli.json("card r.safetensors --report card.md --report card.html")
    assert card["sha256"] == hashlib.sha256(Path("r.safetensors").read_bytes()).hexdigest()
    assert card["privacy"]["ledger"] == trained["privacy"]["ledger"]
    assert "columns' names" in card["public"][0]
    page = Path("card.md").read_text()
    for words in ("for each record", "μ = ", "right at most", "knots", "Not covered", "--seed", "cryptography"):
        assert words in page
    assert "ccuracy" not in page
    assert cli.json("card model.pt")["warnings"] == []
    assert "Never share it" in cli.json(f"card {FIXTURES}/format-1.pt")["warnings"][0]
