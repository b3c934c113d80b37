"""`verify`, on the corpus. benchmarks/verify.py runs each script many times, and in fresh processes."""

import json
from pathlib import Path

import pytest

import dpaudit
from dpaudit.verify import launch
from tests.forking import host_in_copy
from tests.helpers import pld_epsilon
from tests.verify.corpus import FAULTY, SCRIPTS, SOUND, STATED


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr(launch, "_run", host_in_copy)


@pytest.mark.parametrize("name", [name for name in SOUND if name != "cnn"])
def test_a_sound_script_is_not_accused(forked, name):
    result = dpaudit.verify(SCRIPTS / f"sound_{name}.py", **SOUND[name])
    assert [(check.rule, check.reason) for check in result.checks if check.verdict != "pass"] == []
    noise = next(check for check in result.checks if check.rule == "noise_multiplier")
    assert result.measured.noise_multiplier == pytest.approx(noise.limit, rel=0.03)
    assert result.measured.implied_epsilon == result.claimed.epsilon
    assert result.warnings == []


@pytest.mark.parametrize("name", FAULTY)
def test_each_fault_is_caught_and_named(forked, name):
    options, rule, words = FAULTY[name]
    result = dpaudit.verify(SCRIPTS / f"faulty_{name}.py", **options)
    (check,) = [check for check in result.checks if check.rule == rule]
    assert (result.exit_code, check.verdict) == (1, "fail"), result.checks
    assert words in check.reason
    if name == "clip_squared":
        expected = pld_epsilon([(result.measured.noise_multiplier, 0.025, 2000)], 1e-5)
        assert result.measured.implied_epsilon == pytest.approx(expected, rel=0.01)
        assert check.subject.startswith("common.py:")


def test_the_command_leaves_the_users_model_alone_and_never_passes_an_epsilon(cli):
    Path("model.pt").write_text("mine")
    outcome = cli.run(
        f"verify {SCRIPTS}/sound_cnn.py --max-epsilon 50 --report r.json --report r.html -- --batch-size 30"
    )
    result = json.loads(Path("r.json").read_text())
    assert (outcome.code, Path("model.pt").read_text()) == (3, "mine")
    assert [check["rule"] for check in result["checks"] if check["verdict"] != "pass"] == ["max_epsilon"]
    assert result["measured"]["sample_rate"] == pytest.approx(0.01, rel=0.02)
    assert result["measured"]["noise_multiplier"] == pytest.approx(1.1, rel=0.03)
    assert [each["code"] for each in result["notices"]] == ["script-seeded"]


def test_a_crash_is_the_scripts_own_error(cli, forked):
    Path("s.py").write_text("x = 1\nopen('absent.csv')")
    assert "FileNotFoundError" in (error := cli.error("verify s.py")) and "s.py:2" in error
    Path("s.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()")
    assert "unrecognized arguments" in cli.error("verify s.py -- --what")


def test_what_cannot_be_followed_is_undecided_and_changes_no_file(cli, forked):
    Path("kept.txt").write_text("mine")
    Path("s.py").write_text("import os, pathlib\npathlib.Path('kept.txt').write_text('lost')\nos.remove('kept.txt')")
    assert cli.json("verify s.py", code=3)["verdict"] == "inconclusive"
    assert Path("kept.txt").read_text() == "mine"
    result = dpaudit.verify(SCRIPTS / "sound_vmap.py", **STATED | {"sigma": None})
    assert result.verdict == "inconclusive"
    assert result.measured.noise_multiplier == pytest.approx(1.1, rel=0.03)
