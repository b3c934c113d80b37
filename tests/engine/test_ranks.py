"""Several ranks on gloo, against one process."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dpaudit
from dpaudit.cli.main import main
from tests.engine.ranked import LOOPBACK, command, free_port, launch, own_loop, own_loops


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    """For each case, what each of three ranks got: its outcome, its warnings and its number of noise draws."""
    with contextlib.chdir(tmp_path_factory.mktemp("ranks")):
        ended = launch(own_loops, 0, 1, 2)
        assert [each.code for each in ended] == [0, 0, 0], ended
        by_rank = [torch.load(f"{rank}.pt") for rank in range(3)]
    return {case: list(zip(*(each[case] for each in by_rank), strict=True)) for case in by_rank[0]}


def test_under_a_seed_a_loop_gives_the_weights_and_epsilon_of_one_process(loops):
    """Most batches leave some rank an empty share. The ranks' own first weights and learning rates differ."""
    weights, privacy = own_loop(seed=0)
    for own_weights, own_privacy in loops["seeded"][0]:
        torch.testing.assert_close(own_weights, weights)
        assert own_privacy == privacy


def test_without_a_seed_rank_0_draws_all_noise_and_the_ranks_agree(loops):
    ((weights, privacy), *others), warned, draws = loops["unseeded"]
    assert all(torch.equal(own_weights, weights) and own_privacy == privacy for own_weights, own_privacy in others)
    assert [each["name"] for each in privacy["ledger"]] == ["number of rows", "gradients"]
    assert "seeded" not in [each["code"] for each in privacy["notices"]]
    assert (draws, warned) == ((1 + 12, 0, 0), ([], [], []))


@pytest.mark.parametrize("case", ["all leave", "one leaves"])
def test_a_break_ends_the_loop_on_every_rank(loops, case):
    assert [len(weights) for weights, _ in loops[case][0]] == [3, 3, 3]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("one fails", "OSError: the disk has gone"),
        ("one writes", "wrote to '0.bias'"),
        ("data", "Rank 2 differs from rank 0 in its data"),
        ("options", "Rank 1 differs from rank 0 in its options"),
        ("one falls back", "Rank 1 differs from rank 0 in its precision"),
        ("bad input", "`clip=` must be a positive number"),
        ("wrapped", "leave out DistributedDataParallel"),
    ],
)
def test_every_rank_hears_what_went_wrong(loops, case, message):
    assert all(message in outcome for outcome in loops[case][0])


def weights_in(path):
    return torch.load(path)["state_dict"]


@pytest.mark.parametrize(
    "options",
    [
        "--data people.csv --label paid --classes 0,1 --epsilon 8 --top-share 0.2",
        "--arch mlp --width 8 --sigma 1 --clipping global-adapt --adapt-rate 0.5 --freeze 0.5",
        "--arch linear --sigma 1 --simulate-users 20 --batch-size 2",
    ],
)
def test_train_gives_the_model_of_one_process(cli, people, options):
    line = f"train {options} --steps 12 --seed 0"
    alone = cli.json(f"{line} --out alone.pt")
    leader, helper = launch(command, *[f"{line} --json"] * 2)
    assert (leader.code, helper) == (0, (0, "", "")), leader.err
    shared = json.loads(leader.out)
    assert shared["privacy"] == alone["privacy"]
    assert shared.get("threshold") == pytest.approx(alone.get("threshold"), abs=1e-4)
    torch.testing.assert_close(weights_in("model.pt"), weights_in("alone.pt"), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_if_a_rank_dies_the_run_ends_and_torchrun_resumes_it_on_fewer(people):
    line = "train --data people.csv --label paid --classes 0,1 --epsilon 8 --steps 9 --save-every 0 --json"
    leader, helper, killed = launch(command, line, line, f"{line}; die")
    assert (leader.code, helper.code, helper.out, killed.code) == (4, 4, "", -signal.SIGKILL)
    assert json.loads(leader.out)["error"]["code"] == "rank-failed" and "--resume" in leader.err
    saved = json.loads(torch.load("model.pt.private-resume")["identity"]["privacy options"])

    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    arguments = [sys.executable, *f"{torchrun} -m dpaudit {line} --resume".split()]
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | LOOPBACK, timeout=300)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert "Resumed after step 3 of 9." in result["warnings"]
    assert result["privacy"]["history"][:-1] == saved["earlier"] and result["privacy"]["epsilon"] <= 8
    assert "seeded" not in [each["code"] for each in result["privacy"]["notices"]]
    assert [path.name for path in sorted(Path().glob("*model*"))] == ["model.pt", "model.pt.private"]


@pytest.mark.parametrize(
    ("own", "others", "message"),
    [
        ("--sigma 1", "--sigma 2", "Rank 1 differs from rank 0 in its --sigma"),
        ("--data people.csv", "--data changed.csv", "Rank 1 differs from rank 0 in its data"),
        ("--data people.csv", "--data absent.csv", "On rank 1: "),
        ("--sigma -1", "--sigma -1", "sigma"),
    ],
)
def test_rank_0_alone_reports_bad_input(people, own, others, message):
    Path("changed.csv").write_text(Path("people.csv").read_text().replace("farm", "office", 20))
    line = "train --data people.csv --label paid --steps 2 --preprocessing data "
    leader, helper = launch(command, line + own, line + others)
    assert (leader.code, helper) == (2, (0, "", "")), leader.err
    assert message in leader.err and not Path("model.pt").exists()


def test_rank_0_trains_alone_without_privacy():
    leader, helper = launch(command, *["train --no-privacy --steps 2 --lr 0.1"] * 2)
    assert (leader.code, helper) == (0, (0, "", "")) and "rank 0 worked alone" in leader.err


def test_other_commands_and_python_calls_say_that_they_are_not_shared(cli, monkeypatch, capsys):
    for name, value in (LOOPBACK | {"WORLD_SIZE": "2", "RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    assert "rank 0 worked alone" in cli.json("budget dpsgd --sigma 1 --sample-rate 1 --steps 1")["warnings"][0]
    assert "in this process alone" in dpaudit.train(sigma=1, steps=1).warnings[0]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(sys, "argv", ["dpaudit", "audit"])
    main()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("RANK", "2")
    assert "name no rank" in cli.error("train")
