"""The manual and the sample configs must match the product."""

import hashlib
import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

import dpaudit
from dpaudit.cli.generate import generated_files
from tests.helpers import ROOT, slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIGS = sorted(ROOT.glob("sample_configs/**/*.yaml"))
SLOW_CONFIGS = {"remedies", "mnist-unbalanced", "fashion-scatter", "noise-walk", "pretrain-mnist", "release"}


def test_the_generated_pages_are_current(cli):
    assert [path for path, text in generated_files().items() if (ROOT / path).read_text() != text] == []
    assert json.loads((ROOT / "docs/result.schema.json").read_text()) == json.loads(cli.run("schema").out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_ci_runs_the_readmes_test_command():
    (command,) = [line for line in (ROOT / "README.md").read_text().splitlines() if ".venv/bin/pytest" in line]
    assert command in (ROOT / ".ci/run").read_text()


def test_the_tutorial(cli, real_data):
    shutil.copy(real_data / "adult.csv", "adult.csv")
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, content in re.findall(r"```yaml\n# (\S+)\n(.*?)```", text, re.S):
        Path(name).write_text(content)
    (preparation,) = re.findall(r"^awk .*", text, re.M)
    subprocess.run(preparation, shell=True, check=True)
    commands = re.findall(r"^dpaudit (.*?)(?: +# exits with (\d))?$", text, re.M)
    assert [cli.run(command).code for command, _ in commands] == [int(code or 0) for _, code in commands]
    assert [code for _, code in commands if code] == ["1", "0"]
    (program,) = re.findall(r"```python\n(.*?)```", text, re.S)
    exec(program, {})
    with closing(sqlite3.connect("people.db")) as database:
        in_database = pd.read_sql("SELECT * FROM scores ORDER BY dpaudit_row", database)
    predicted = pd.read_csv("scores.csv")
    assert in_database["probability_>50K"].to_numpy() == pytest.approx(
        predicted["probability_>50K"].to_numpy(), abs=1e-5
    )
    assert (in_database.prediction == ">50K").mean() == pytest.approx(0.05, abs=0.01)
    release = hashlib.sha256(Path("model.safetensors").read_bytes()).hexdigest()
    assert all(release in Path(name).read_text() for name in ("audit.html", "card.html", "model.sql"))


@pytest.mark.parametrize(
    "config", [slow(each) if each.stem in SLOW_CONFIGS else each for each in CONFIGS], ids=lambda path: path.stem
)
def test_each_sample_config_runs_by_its_own_command(cli, model, config, request):
    """Shortened, and on the digits where it would download images."""
    text = config.read_text()
    values = yaml.safe_load(text)
    command = re.search(r"^# dpaudit (.*?)( \[--data FOLDER\])?$", text, re.M)[1]
    if "policies" in config.parts:
        outcome = cli.run(command.replace("model.pt", str(model)) + " --json")
        assert [check["rule"] for check in json.loads(outcome.out)["checks"]] == list(values)
        return
    command = re.sub(r" --report \S+", "", command) + " --steps 2 --batch-size 20"
    if "adult.csv" in command:
        command = command.replace("adult.csv", str(request.getfixturevalue("real_data") / "adult.csv"))
    command += " --data digits" * ("data" in values)
    command += (
        f" --backbone {request.getfixturevalue('backbone_folder')} --backbone-size 32" if "backbone" in values else ""
    )
    command += " --seeds 1 --attack-steps 1" * command.startswith("sweep") + " --seeds 2" * command.startswith(
        "compare"
    )
    command += " --attack-rows 20 --attack-steps 1" * command.startswith("audit")
    result = cli.json(command)
    assert result["command"] == command.split()[0]
    assert not result.get("failures")


def test_a_released_model_can_be_served(cli):
    trained = dpaudit.train(data="digits", sigma=1, steps=3, release="m.safetensors")
    x = torch.rand(4, 1, 8, 8)
    torch.testing.assert_close(dpaudit.load_model("m.safetensors")(x), trained.model(x))
