"""`verify`, on the corpus. benchmarks/verify.py runs each script many times, and in fresh processes."""

import json
from pathlib import Path

import pytest

import dpaudit
from dpaudit.config.settings import Settings
from dpaudit.verify import launch, run
from tests.forking import host_in_copy
from tests.helpers import pld_epsilon, slow
from tests.verify.corpus import FAULTY, SCRIPTS, SOUND, STATED, TINY, faults_of, is_named

# These are costly, or near to another script. Further tests here run the CNN and the one with vmap.
SLOW = {
    "sound": "lightning transformers cnn vmap closure nested_loaders numpy memory_manager plateau noise_in_shares",
    "faulty": "closure_erases_noise dropped_history class_weights second_optimizer divided_twice clip_ignored",
}


def cases(corpus, kind):
    return [slow(name) if name in SLOW[kind].split() else name for name in corpus]


def write_script(code):
    """As s.py, which can import the corpus's modules."""
    Path("s.py").write_text(f"import sys\nsys.path.append({str(SCRIPTS)!r}){code}")


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr(launch, "_run", host_in_copy)


@pytest.mark.parametrize("name", cases(SOUND, "sound"))
def test_a_sound_script_is_not_accused(forked, name):
    result = dpaudit.verify(SCRIPTS / f"sound_{name}.py", **SOUND[name])
    assert [(check.rule, check.reason) for check in result.checks if check.verdict != "pass"] == []
    noise = next(check for check in result.checks if check.rule == "noise_multiplier")
    if name == "microbatches":  # No record that is tried turns a group all the way round.
        assert noise.limit <= result.measured.noise_multiplier < 2 * noise.limit
    else:
        tolerance = 0.03 if name in ("adaptive", "noise_in_shares") else 0.002
        assert result.measured.noise_multiplier == pytest.approx(noise.limit, rel=tolerance)
    assert result.measured.is_whole_run
    assert result.measured.implied_epsilon == result.claimed.epsilon
    warned = {"adaptive": ["steps-taken-as-public"], "cnn": ["script-seeded"], "transformers": ["script-seeded"]}
    assert [each.code for each in result.notices] == warned.get(name, [])
    if name == "clients":
        assert result.claimed.epsilon == pytest.approx(pld_epsilon([(1.1, 0.05, 506)], 1e-5), rel=0.01)


@pytest.mark.parametrize("name", cases(FAULTY, "faulty"))
def test_each_fault_is_caught_and_named(forked, name):
    result = dpaudit.verify(SCRIPTS / f"faulty_{name}.py", **FAULTY[name][0])
    assert result.exit_code == 1 and is_named(result, name), faults_of(result)
    if name == "clip_squared":
        assert result.measured.implied_epsilon == pytest.approx(pld_epsilon([(0.55, 0.025, 8)], 1e-5), rel=0.01)
        assert next(check for check in result.checks if check.verdict == "fail").subject.startswith("common.py:")


def test_a_run_that_is_cut_short_leaves_its_epsilon_undecided(forked):
    settings = Settings(**STATED)
    seen = run.observe(str(SCRIPTS / "sound_vmap.py"), settings)
    assert run.judge("", seen, settings).verdict == "pass"
    cut_short = run.judge("", seen.replace(ending="stopped"), Settings(**STATED | {"steps": 2000})).measured
    assert (cut_short.is_whole_run, cut_short.steps_watched, cut_short.implied_epsilon) == (False, 8, None)
    assert cut_short.watched_epsilon == pytest.approx(pld_epsilon([(1.1, 0.025, 8)], 1e-5), rel=0.01)
    unclaimed = run.judge("", seen, Settings(**STATED | {"sigma": None}))
    assert unclaimed.verdict == "inconclusive"
    assert unclaimed.measured.noise_multiplier == pytest.approx(1.1, rel=0.002)


@pytest.mark.parametrize(
    ("scaled", "is_own"),
    [
        ("(raw - raw.mean(0)) / raw.std(0)", True),  # Before the split, so that only NumPy holds all the rows.
        slow("(raw - raw.mean()) / raw.std(ddof=1)", True),
        slow("(raw - raw.min(0)) / np.ptp(raw, axis=0)", True),
        ("(raw - public.mean(0)) / public.std(0)", False),
    ],
)
def test_records_that_are_scaled_by_their_own_statistics_do_not_pass(forked, scaled, is_own):
    write_script(f"""
import common, numpy as np, torch
raw, public = np.random.default_rng(0).normal(3, 2, (2, 2500, 40))
unused = (public - public.mean(0)) / public.std(0)
table = {scaled}
common.X = torch.tensor(table[:2000]).float()
import sound_vmap
""")
    others = [check for check in dpaudit.verify("s.py", **STATED).checks if check.verdict != "pass"]
    assert [(check.verdict, "records' own" in check.reason) for check in others] == [("inconclusive", True)] * is_own


def test_two_gradients_of_one_length_are_no_sign_of_a_clip(forked):
    """Half of the records are equal, and theirs is the longest gradient."""
    write_script("""
import common
common.X[1::2] *= 0.1
common.X[::2], common.Y[::2] = 1, 0
import faulty_no_clip
""")
    assert "not clipped" in faults_of(dpaudit.verify("s.py", **STATED))["clipping"]


def test_empty_draws_before_each_step_do_not_raise_the_rate(forked):
    """The seed of each step is one whose first draw is empty."""
    write_script("""
from common import *
coins, model = torch.Generator(), network()
def starts_empty(seed):
    return torch.rand(N, generator=torch.Generator().manual_seed(seed)).min() > 2 / N
for seed in [seed for seed in range(200) if starts_empty(seed)][:STEPS]:
    coins.manual_seed(seed)
    chosen = torch.zeros(N, dtype=bool)
    while not chosen.any():
        chosen = torch.rand(N, generator=coins) < 2 / N
    descend(model, noised(clipped_sums(gradients(model, X[chosen], Y[chosen]))), 2)
""")
    assert list(faults_of(dpaudit.verify("s.py", **TINY))) == ["empty_batches"]


def test_workers_that_draw_their_own_batches_do_not_pass(forked):
    write_script("""
import torch
from common import *
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (poisson_batch() for _ in range(STEPS))
model = network()
for x, y in DataLoader(Stream(), batch_size=None, num_workers=2):
    descend(model, noised(clipped_sums(gradients(model, x, y))))
""")
    (check,) = [check for check in dpaudit.verify("s.py", **STATED).checks if check.verdict != "pass"]
    assert (check.rule, check.verdict) == ("sampling", "inconclusive") and "worker" in check.reason


def test_weights_that_never_move_are_no_fault_of_the_noise(forked):
    Path("s.py").write_text("import torch\nfor _ in range(9): torch.nn.Linear(2, 1)(torch.ones(3, 2)).sum().backward()")
    (check,) = dpaudit.verify("s.py", **STATED).checks
    assert check.verdict == "inconclusive" and "no weight ever moves" in check.reason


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
