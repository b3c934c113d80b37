"""Shared fixtures. Real data is found through DPAUDIT_TEST_DATA and DPAUDIT_TEST_FASHION, or skipped."""

import functools
import gc
import json
import os
import random
import shlex
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file
from typer import testing

from dpaudit import notices
from dpaudit.cli.main import app
from tests.helpers import ROOT

SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/result.schema.json").read_text()))
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(50_000)  # With torch and transformers loaded, the usual threshold wastes a few percent.
# Building every command's flags takes longer than most commands do.
testing._get_command = functools.cache(testing._get_command)


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


class Cli:
    """Runs dpaudit in this process. Every JSON result is held to the published schema."""

    def run(self, command, stdin=None):
        result = testing.CliRunner().invoke(app, shlex.split(command), input=stdin, catch_exceptions=False)
        return Outcome(result.exit_code, result.stdout, result.stderr)

    def json(self, command, code=0, stdin=None):
        outcome = self.run(command + " --json", stdin)
        assert outcome.code == code, outcome.err
        document = json.loads(outcome.out, parse_constant=refuse_constant)
        SCHEMA.validate(document)
        return document

    def error(self, command):
        outcome = self.run(command)
        assert (outcome.code, outcome.out) == (2, ""), outcome.err
        assert "Traceback" not in outcome.err
        return outcome.err


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DPAUDIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DPAUDIT_DEBUG", "1")
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture(autouse=True)
def repeatable_noise(monkeypatch):
    """Runs without --seed still differ from each other, but a test gets the same ones every time."""
    stream = random.Random(0)
    source = SimpleNamespace(token_bytes=stream.randbytes, randbits=stream.getrandbits)
    for module in ("dpaudit.privacy.randomness", "dpaudit.training.resume"):
        monkeypatch.setattr(f"{module}.secrets", source)


@pytest.fixture
def warned():
    """The warnings that library code has given so far in this test, as one text."""
    with notices.collect() as found:
        yield lambda: " ".join(each.text for each in found)


@pytest.fixture(scope="session")
def cli():
    return Cli()


@pytest.fixture(scope="session")
def model(cli, tmp_path_factory):
    """A checkpoint on the synthetic data, noisy enough that the weak cell suffers."""
    path = tmp_path_factory.mktemp("model") / "model.pt"
    cli.json(f"train --sigma 4 --seed 0 --out {path}")
    return path


def find_data(variable):
    if not os.environ.get(variable):
        assert not os.environ.get("CI"), f"CI must set {variable}"
        pytest.skip(f"{variable} is not set")
    return (ROOT / os.environ[variable]).resolve()


@pytest.fixture(scope="session")
def real_data():
    return find_data("DPAUDIT_TEST_DATA")


@pytest.fixture(scope="session")
def fashion():
    return find_data("DPAUDIT_TEST_FASHION")


@pytest.fixture
def people():
    """A small table, as people.csv and as its rows."""
    rng = np.random.default_rng(0)
    rows = [["age", "income", "job", "sex", "paid"]]
    for _ in range(400):
        age, income = int(rng.integers(18, 80)), round(float(rng.normal(50, 15)), 2)
        job, sex = rng.choice(["café", "farm", "office"]), rng.choice(["F", "M"])
        score = (age - 45) / 15 + (income - 50) / 10 + (job == "office") + rng.normal(0, 0.5)
        rows.append([str(age), str(income), str(job), str(sex), str(int(score > 0.3))])
    Path("people.csv").write_text("".join(",".join(row) + "\n" for row in rows), encoding="utf-8")
    return rows


@pytest.fixture
def backbone_folder():
    import timm

    torch.manual_seed(0)
    Path("backbone").mkdir()
    save_file(timm.create_model("test_resnet").state_dict(), "backbone/model.safetensors")
    config = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3, "classifier": "fc", "num_classes": 1000}
    Path("backbone/config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": config}))
    return "backbone"
