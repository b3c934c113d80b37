import re
from pathlib import Path

import pytest

from dpaudit.cli.commands import COMMANDS
from dpaudit.config.settings import describe_option
from tests.helpers import ROOT


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_a_screen_and_help_all_has_the_rest(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "100")
    short, whole = cli.run(f"{name} --help"), cli.run(f"{name} --help-all")
    assert (short.code, whole.code) == (0, 0)
    assert len(short.out.splitlines()) <= 45
    assert "--help-all" in short.out
    assert set(COMMANDS[name].common.split()) <= set(COMMANDS[name].options)
    flags = {option.flag for option in map(describe_option, COMMANDS[name].options) if option.metavar is not None}
    assert flags <= set(re.findall(r"^│ (--[\w-]+)", whole.out, re.M))


def test_switches_show_no_value(cli):
    assert "<bool>" not in cli.run("--help").out + cli.run("audit --help-all").out
    assert re.fullmatch(r"dpaudit [\d.]+\n", cli.run("--version").out)


def test_samples_are_found_from_anywhere_unless_the_user_has_their_own(cli):
    listed = cli.run("samples").out.split()
    mentioned = {
        name
        for path in (ROOT / "dpaudit").rglob("*.py")
        for name in re.findall(r"sample_configs/\S+yaml", path.read_text())
    }
    assert mentioned | {"sample_configs/remedies.yaml"} <= set(listed)
    assert "max_epsilon" in cli.run("samples policies/release.yaml").out
    assert "Did you mean" in cli.error("samples remedy.yaml")
    command = "budget init --policy sample_configs/policies/release.yaml"
    assert len(cli.json(command, code=3)["checks"]) > 1
    Path("sample_configs/policies").mkdir(parents=True)
    Path("sample_configs/policies/release.yaml").write_text("max_delta: 0.1")
    assert len(cli.json(command, code=3)["checks"]) == 1
