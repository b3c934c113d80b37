"""Closed streams, full disks and rival runs, in real processes."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from dpaudit.files import locked

DPAUDIT = [sys.executable, "-m", "dpaudit"]
SCORE = ["disparity", "--predictions", "p.csv", "--label", "y", "--prediction", "p"]


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def test_training_outlives_a_reader_that_has_left():
    Path("net.py").write_text("from torch import nn\ndef net():\n    print('hello')\n    return nn.Linear(200, 2)\n")
    pipe = closed_pipe()
    command = ["train", "--arch", "net.py:net", "--sigma", "1", "--steps", "3", "--delta", "0.1"]
    assert subprocess.run([*DPAUDIT, *command], stdout=pipe, stderr=pipe, check=False).returncode == 0
    assert sorted(path.name for path in Path().iterdir() if path.is_file()) == [
        "model.pt",
        "model.pt.private",
        "net.py",
    ]


@pytest.mark.parametrize("redirect", [">&- 2>&-", "2>/dev/full"])
@pytest.mark.parametrize(("options", "code"), [("", 0), ("--min-accuracy 0.999", 1), ("--group absent", 2)])
@pytest.mark.slow
def test_the_verdict_survives(redirect, options, code):
    Path("p.csv").write_text("A title\ny,p\n0,0\n1,0\n1,1\n")
    command = f"{' '.join([*DPAUDIT, *SCORE])} {options} {redirect}"
    assert subprocess.run(command, shell=True, stdout=subprocess.DEVNULL, check=False).returncode == code


def test_a_result_that_is_cut_off_is_an_error():
    Path("p.csv").write_text("y,p\n0,0\n1,0\n1,1\n")
    with open("out.json", "w") as out:
        done = subprocess.run(
            [*DPAUDIT, *SCORE, "--json"],
            stdout=out,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
            check=False,
        )
    assert (done.returncode, b"Cannot write the result" in done.stderr) == (2, True)


@pytest.mark.parametrize("option", ["--out", "--release", "--report"])
def test_two_runs_cannot_share_an_output(cli, option):
    name = {"--out": "m.pt", "--release": "m.safetensors", "--report": "m.json"}[option]
    with locked([name]):
        assert "Another run is writing" in cli.error(f"train --sigma 1 --steps 2 {option} ./{name}")
    cli.json(f"train --sigma 1 --steps 2 {option} {name}")
    assert not list(Path().glob(".*"))
