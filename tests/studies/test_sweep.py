import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import dpaudit
from dpaudit.training import runs as many

CONFIG = "seed: 0\nseeds: 2\nsteps: 30\nradius: 0.02\nattack_rows: 200\n"


def write(text):
    Path("s.yaml").write_text(CONFIG + text)
    return "sweep s.yaml"


def test_means_and_intervals_are_those_of_separate_runs(cli):
    (point,) = cli.json(write("grid: {sigma: [4]}") + " --seeds 3")["results"]
    runs = [dpaudit.train(sigma=4, steps=30, seed=seed) for seed in range(3)]
    losses = [run.overall.loss for run in runs]
    assert point["figures"]["loss"]["mean"] == pytest.approx(np.mean(losses))
    assert point["figures"]["loss"]["ci"] == pytest.approx(
        stats.t.interval(0.95, 2, np.mean(losses), stats.sem(losses))
    )
    assert point["epsilon"] == runs[0].privacy.epsilon


def test_twins_are_shared_and_only_new_work_is_done(cli):
    def counts(text):
        result = cli.json(write(text))
        return result["computed"], result["reused"]

    assert counts("audits: twin\ngrid: {sigma: [1, 4]}") == (5, 0)
    assert counts("audits: twin\ngrid: {sigma: [4, 1, 2]}") == (2, 5)
    os.truncate(min(Path("cache/runs").iterdir()), 100)
    assert counts("audits: twin\ngrid: {sigma: [4, 1, 2]}") == (1, 6)
    assert counts("split_seed: 1\ngrid: {sigma: [4]}") == (2, 0)


def test_changed_data_is_not_served_from_the_cache(cli, people):
    command = write("data: people.csv\nlabel: paid\ngrid: {sigma: [1]}")
    cli.json(command)
    Path("people.csv").write_text(Path("people.csv").read_text().replace("farm", "office", 1))
    assert cli.json(command)["reused"] == 0


def test_one_failure_loses_nothing_else(cli):
    result = cli.json(write("sigma: 1\ngrid: {arch: [cnn, linear]}"))
    assert [point["settings"] for point in result["results"]] == [{"arch": "linear"}]
    assert "needs images" in result["failures"][0]["error"]


@pytest.mark.slow
def test_the_policy_picks_settings_and_all_reports_are_written(cli):
    command = write("audits: [twin, attack, fnr]\ngrid: {epsilon: [0.1, 8, none]}") + " --max-epsilon 9 --min-accuracy"
    result = cli.json(f"{command} 0.93 --report r.csv --report r.html --report r.png --report r.md")
    assert [point["verdict"] for point in result["results"]] == ["fail", "pass", "fail"]
    assert result["best"]["robust_accuracy"] == {"epsilon": "8"}
    assert "results.figures.accuracy" in Path("r.csv").read_text()
    assert "ε is per run" in cli.run(f"{command} 1").out
    cli.json(f"{command} 1", code=1)


@pytest.mark.slow
def test_shift_and_padding_can_be_swept(cli):
    result = cli.json(write("sigma: 4\nlr: 2\ngrid: {shift: [scratch, 0, 90]}"))
    scratch, near, far = (point["figures"]["accuracy"]["mean"] for point in result["results"])
    assert near > max(scratch, far)
    result = cli.json(write("data: digits\narch: linear\nsigma: 1\npad: 8\ngrid: {pad_with: [zeros, noise]}"))
    assert result["best"]["accuracy"] == {"pad_with": "zeros"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs `grid`"),
        ("grid: {epsilom: [1]}", "Did you mean 'epsilon'"),
        ("grid: {clip: [1, -1]}", "at clip -1"),
        ("grid: {arch: ['net.py:make']}", "names code to run"),
        ("methods: {a: {trust: true}}", "cannot grant"),
        (f"grid: {{lr: {list(range(1, 200))}, clip: {list(range(1, 200))}}}", "the limit is 10,000"),
    ],
)
def test_bad_grids_are_named_before_any_run(cli, text, message):
    assert message in cli.error(write(text))


@pytest.mark.slow
def test_local_workers_give_the_same_results(cli, monkeypatch):
    alone = cli.json(write("grid: {sigma: [1, 4]}"))
    monkeypatch.setenv("DPAUDIT_CACHE", "other")
    assert_close(cli.json("sweep s.yaml --workers 2"), alone)


def assert_close(found, expected):
    assert found["failures"] == []
    for ours, theirs in zip(found["results"], expected["results"], strict=True):
        assert ours["figures"]["loss"]["mean"] == pytest.approx(theirs["figures"]["loss"]["mean"], rel=1e-4)


def test_an_interrupted_sweep_resumes(cli, monkeypatch):
    run, calls = many.fit, []

    def interrupt_the_third(*arguments, **named):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return run(*arguments, **named)

    monkeypatch.setattr(many, "fit", interrupt_the_third)
    assert cli.run(write("grid: {sigma: [1, 4]}")).code == 130
    assert cli.json("sweep s.yaml")["reused"] == 2


@pytest.fixture
def cluster(tmp_path):
    """A real scheduler and two workers, on loopback."""
    dask, file = str(Path(sys.executable).with_name("dask")), tmp_path / "scheduler.json"
    common = [
        "--host",
        "127.0.0.1",
        "--scheduler-file",
        str(file),
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    commands = [[dask, "scheduler", "--port", "0", *common]] + [
        [dask, "worker", "--nthreads", "1", "--no-nanny", *common]
    ] * 2
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    try:
        from distributed import Client

        with Client(scheduler_file=str(file), timeout=60) as client:
            client.wait_for_workers(2, timeout=90)
        yield json.loads(file.read_text())["address"], processes[1]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_a_cluster_gives_the_same_results_though_a_worker_is_killed(cli, cluster, monkeypatch):
    address, worker = cluster
    alone = cli.json(write("grid: {sigma: [1, 2, 3, 4]}") + " --steps 150")
    monkeypatch.setenv("DPAUDIT_CACHE", "other")
    finished_at_kill = []

    def kill_midway():
        deadline = time.monotonic() + 120
        while not list(Path("other/runs").glob("*.npz")) and time.monotonic() < deadline:
            time.sleep(0.01)
        worker.kill()
        finished_at_kill.append(len(list(Path("other/runs").glob("*.npz"))))

    killer = threading.Thread(target=kill_midway)
    killer.start()
    assert_close(cli.json(f"sweep s.yaml --steps 150 --scheduler {address}"), alone)
    killer.join()
    assert 0 < finished_at_kill[0] < 8


def test_a_point_without_privacy_has_the_private_points_architecture(cli):
    """Only an MLP could learn this label."""
    x = np.random.default_rng(0).normal(size=(1500, 2)).round(2)
    Path("t.csv").write_text("a,b,y\n" + "".join(f"{a},{b},{int(a * b > 0)}\n" for a, b in x))
    Path("s.yaml").write_text("data: t.csv\nlabel: y\nseeds: 1\nseed: 0\nsteps: 60\ngrid: {epsilon: [20, none]}\n")
    assert all(each["figures"]["accuracy"]["mean"] < 0.65 for each in cli.json("sweep s.yaml")["results"])
