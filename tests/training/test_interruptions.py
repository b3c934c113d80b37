"""Interruptions, full disks and damaged files: one clear message, and nothing lost."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from dpaudit.config.commands import PublicOptions
from dpaudit.engine.loop import PrivateLoop
from dpaudit.privacy.randomness import Randomness
from dpaudit.training import cache
from tests.helpers import slow

LONG = "train --sigma 20 --steps 1500 --save-every 0.2"


@pytest.mark.parametrize(
    ("number", "code"), [slow(signal.SIGINT, 130), slow(signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_keeps_the_old_model_and_resumes_with_the_right_epsilon(cli, number, code):
    cli.json("train --sigma 1 --steps 1")
    before, saved = Path("model.pt").read_bytes(), Path("model.pt.private-resume")
    with subprocess.Popen(
        [sys.executable, "-m", "dpaudit", *LONG.split()],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits "ignore".
    ) as process:
        while not saved.exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait() == code
        assert b"Traceback" not in process.stderr.read()
    assert Path("model.pt").read_bytes() == before
    assert saved.stat().st_mode & 0o077 == 0
    assert torch.load(saved)["notice"].startswith("PRIVATE")
    assert "--resume" in cli.error(LONG)
    assert "other privacy options" in cli.error(LONG.replace("20", "10") + " --resume")
    resumed = cli.json(f"{LONG} --resume")
    assert "Resumed after step" in resumed["warnings"][0]
    assert resumed["privacy"]["history"] == [[20, 128 / 900, 1500]]
    assert not saved.exists()


def interrupt_at(monkeypatch, step):
    real = PrivateLoop.step

    def stepping(self):
        if self.steps_taken == step:
            monkeypatch.setattr(PrivateLoop, "step", real)
            raise KeyboardInterrupt
        real(self)

    monkeypatch.setattr(PrivateLoop, "step", stepping)


def test_resuming_never_reuses_noise_even_with_a_seed(cli, monkeypatch):
    draws, fill = [], Randomness.fill_normal
    monkeypatch.setattr(Randomness, "fill_normal", lambda self, out: fill(self, out) or draws.append(out[:4].tobytes()))
    command = "train --sigma 1 --steps 9 --save-every 0 --resume"
    for step in (3, 6):
        interrupt_at(monkeypatch, step)
        assert cli.run(f"{command} --seed 1").code == 130
    assert any("--seed" in caveat for caveat in cli.json(command)["privacy"]["caveats"])
    assert len(draws) == len(set(draws)) == 9


def test_a_resumed_run_equals_an_unbroken_one_but_for_its_randomness(cli, monkeypatch):
    monkeypatch.setattr(Randomness, "fill_normal", lambda self, out: out.fill(0.01))
    command = (
        "train --data digits --sigma 1 --steps 8 --batch-size 9999 --seed 0 --save-every 0 --optimizer adam "
        "--average 0.9 --freeze 0.5 --clipping global-adapt"
    )
    cli.json(f"{command} --out whole.pt")
    interrupt_at(monkeypatch, 3)
    cli.run(command)
    cli.json(f"{command} --resume")
    torch.testing.assert_close(
        *(torch.load(name)["state_dict"] for name in ("model.pt", "whole.pt")), atol=1e-4, rtol=0
    )


def test_a_run_resumes_only_from_the_weights_that_it_began_with(cli, monkeypatch):
    for name in "ab":
        cli.json(f"train --sigma 1 --steps 1 --out {name}.pt")
    interrupt_at(monkeypatch, 2)
    cli.run("train --sigma 1 --steps 5 --save-every 0 --init a.pt")
    assert "other starting weights" in cli.error("train --sigma 1 --steps 5 --init b.pt --resume")


def test_a_changed_file_deep_in_a_folder_is_a_new_cache_key():
    Path("images/cat").mkdir(parents=True)
    digests = {
        Path("images/cat/1.png").write_text(text) and cache.Keys().of(PublicOptions(public_data="images"))
        for text in "ab"
    }
    assert len(digests) == 2


def test_a_full_disk_leaves_the_old_files_and_no_drafts(cli, monkeypatch):
    cli.json("train --sigma 1 --steps 1 --report r.json")
    before = {path: path.read_bytes() for path in Path().iterdir()}

    def full(handle):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in cli.error("train --sigma 1 --steps 1")
    assert "No space left" in cli.error("disparity model.pt --report r.json")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("output", ["--out file/model.pt", "--out .", "--report file/r.json", "--out a --release a"])
def test_outputs_are_checked_before_any_work(cli, monkeypatch, output):
    Path("file").write_text("")
    monkeypatch.setattr("dpaudit.data.loading.load_source", None)
    assert "Error" in cli.error(f"train {output}")


def test_an_unwritable_cache_costs_a_warning_and_not_the_result(cli, monkeypatch):
    Path("file").write_text("")
    Path("s.yaml").write_text("grid: {sigma: [1]}\nsteps: 2\nseeds: 1")
    monkeypatch.setenv("DPAUDIT_CACHE", "file/cache")
    assert "DPAUDIT_CACHE" in cli.json("sweep s.yaml")["warnings"][0]


def test_writers_sharing_a_cache_never_show_a_mixed_entry():
    def write_and_read(value):
        cache.store("key", {"x": np.full(20_000, value)})
        return len(np.unique(cache.load("key")["x"]))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(60))) == {1}
    assert os.listdir("cache/runs") == ["key.npz"]


def flip_a_weight(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "empty"),
        (lambda content: content[: len(content) // 2], "damaged"),
        (flip_a_weight, "checksum"),
        (lambda content: b"a,b\n1,2\n", "not a model"),
    ],
)
def test_damaged_checkpoints(cli, model, damage, message):
    Path("m.pt").write_bytes(damage(model.read_bytes()))
    assert message in cli.error("disparity m.pt")


def test_a_checkpoint_from_a_newer_version(cli, model):
    content = torch.load(model)
    torch.save(content | {"dpaudit": json.dumps({"format_version": 99})}, "m.pt")
    assert "Upgrade dpaudit" in cli.error("disparity m.pt")


def test_a_model_given_as_data(cli, model):
    assert "not a readable" in cli.error(f"train --data {model} --label y")
