import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import dpaudit
from dpaudit.engine.loop import PrivateLoop
from dpaudit.engine.mechanism import FlatClipping
from dpaudit.privacy.risk import best_bound, epsilon_lower_bound

SMALL = {"synthetic": {"records": 100, "test_records": 10, "dimension": 5}, "arch": "linear"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [((100, 100, 75, 0), 0.70221), ((1000, 100, 75, 1e-4), 0.67298), ((100_000, 1510, 1439, 1e-5), 2.67585)],
)
def test_reference_values(arguments, expected):
    assert epsilon_lower_bound(*arguments) == pytest.approx(expected, abs=1e-5)


def test_the_bound_is_valid_for_randomised_response_which_is_the_tight_case():
    rng, accused = np.random.default_rng(0), 0
    for _ in range(100):
        included = rng.random(400) < 0.5
        told = included ^ (rng.random(400) < 1 / (1 + np.e))
        accused += best_bound(told + 0.1 * rng.random(400), included, 0).epsilon > 1
    assert accused <= 5


def scaled_noise(factor):
    correct = PrivateLoop.add_noise

    def add_noise(loop):
        clipped = loop.gradient.clone()
        correct(loop)
        loop.gradient.copy_(clipped.lerp(loop.gradient, factor(loop.mechanism)))

    return PrivateLoop, "add_noise", add_noise


BUGS = {
    "a quarter of the noise": scaled_noise(lambda mechanism: 0.25),
    "noise divided by the batch size": scaled_noise(lambda mechanism: 1 / mechanism.batch_size),
    "no clipping": (FlatClipping, "__call__", lambda self, norms: torch.ones_like(norms)),
}


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bugs_are_refuted(cli, monkeypatch, bug):
    monkeypatch.setattr(*BUGS[bug])
    result = cli.json("canary --epsilon 1 --canaries 3000 --seed 0", code=1)
    print(bug, result["epsilon_lower_bound"])
    assert result["verdict"] == "refuted"
    assert result["epsilon_lower_bound"] > result["privacy"]["epsilon"]


def test_half_the_noise_is_refuted_by_the_curve_though_not_by_epsilon(cli, monkeypatch):
    monkeypatch.setattr(*scaled_noise(lambda mechanism: 0.5))
    result = cli.json("canary --epsilon 8 --seed 0", code=1)
    assert result["curve_refuted"] and result["epsilon_lower_bound"] < 8


@pytest.mark.slow
def test_the_correct_trainer_is_rarely_accused():
    results = [
        dpaudit.canary(**SMALL, epsilon=1, steps=5, batch_size=100, canaries=500, seed=seed) for seed in range(100)
    ]
    print("accused", sum(result.verdict == "refuted" for result in results))
    assert sum(result.verdict == "refuted" for result in results) <= 5
    assert np.mean([result.epsilon_lower_bound for result in results]) > 0.02


def test_a_claim_of_4_gives_a_bound_of_1_3_and_no_proof(cli):
    outcome = cli.run("canary --epsilon 4 --seed 0 --report r.json")
    bound = json.loads(Path("r.json").read_text())["epsilon_lower_bound"]
    assert 1.3 <= bound <= 4
    assert outcome.code == 0
    assert "Nor does it prove it" in " ".join(outcome.out.split())


@pytest.mark.parametrize("options", ["--engine opacus", "--clipping global-adapt", "--augment 2 --freeze 0.5"])
def test_canaries_pass_through_engines_and_remedies(cli, options):
    result = cli.json(f"canary --data digits --epsilon 8 --steps 10 --canaries 600 --seed 0 {options}")
    assert 0.5 < result["epsilon_lower_bound"] < 8


@pytest.mark.slow
def test_input_canaries_see_memorisation(cli):
    base = "canary --canary-kind input --data digits --arch mlp --seed 0"
    leaky = cli.json(f"{base} --no-privacy --optimizer adam --lr 0.005 --steps 600")
    assert (leaky["verdict"], leaky["epsilon_lower_bound"] > 1) == ("no claim", True)
    assert cli.json(f"{base} --epsilon 1")["verdict"] == "not refuted"


class Own(nn.Module):
    """Its bare weight is beyond the fast engine, and its own draws beyond any but the single one."""

    def __init__(self, outputs=2, is_random=False):
        super().__init__()
        self.layer, self.scale, self.is_random = nn.Linear(4, outputs), nn.Parameter(torch.ones(4)), is_random

    def forward(self, x):
        return self.layer(self.scale * x + (torch.randn_like(x) if self.is_random and self.training else 0))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 2)

    def forward(self, ids, mask):
        return self.head((self.table(ids) * mask[..., None]).sum(1))


X = np.random.default_rng(0).normal(size=(100, 4)).astype("float32")
Y = (X[:, 0] > 0).astype(int)
QUICK = {"epsilon": 3, "steps": 2, "batch_size": 80, "canaries": 600, "seed": 0}


@pytest.mark.parametrize(
    ("make", "x", "options"),
    [
        (lambda: nn.Linear(4, 2), X, {"balance": True}),
        (lambda: nn.Linear(4, 2).double(), X, {}),
        (lambda: Own(is_random=True), X, {}),
        (lambda: Own(outputs=1), X, {"loss": nn.BCEWithLogitsLoss()}),
        (Tokens, {"mask": X > 0, "ids": (np.abs(X) % 5).astype(int)}, {}),
    ],
    ids=["balanced", "double", "one record at a time", "one output", "several inputs"],
)
def test_canaries_have_power_in_a_network_of_ones_own(make, x, options, monkeypatch):
    torch.manual_seed(0)
    honest = dpaudit.canary(x, Y, model=make(), **QUICK, **options)
    assert honest.verdict == "not refuted" and honest.epsilon_lower_bound > 0.1
    monkeypatch.setattr(*BUGS["no clipping"])
    assert dpaudit.canary(x, Y, model=make(), **QUICK, **options).verdict == "refuted"


def test_canaries_follow_a_public_start_but_not_one_that_shares_the_epsilon():
    Path("net.py").write_text("import torch\nmake = lambda: torch.nn.Linear(4, 2)")
    torch.save(nn.Linear(4, 2).state_dict(), "public.pt")
    assert dpaudit.canary(X, Y, init="public.pt", arch="net.py:make", **QUICK).epsilon_lower_bound > 0.3
    dpaudit.train(x=X, y=Y, epsilon=1, steps=2, out="private.pt")
    with pytest.raises(dpaudit.InputError, match="had no canaries"):
        dpaudit.canary(X, Y, init="private.pt", **QUICK)
