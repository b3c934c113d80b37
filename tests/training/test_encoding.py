"""Private preprocessing: what it spends, and that no one record shows in a release."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from scipy import stats
from torch import nn

import dpaudit
from dpaudit.data.dataset import Feature, Layout
from dpaudit.engine.loop import PrivateLoop
from dpaudit.models.preprocessing import KnotEncoder
from dpaudit.privacy.ledger import Budget, Ledger, Query
from dpaudit.training import encoding
from dpaudit.training.encoding import Needs, Queries, queries_for
from tests.helpers import pld_epsilon, slow

TRAIN = "train --data t.csv --label y --epsilon 1"
SECRET = ["987654321", "zebra-keeper", "u-secret", "1"]


def write_table(rows=3000, extra=(), name="t.csv"):
    rng = np.random.default_rng(0)
    amount, job = rng.lognormal(8, 1, rows), rng.choice(["clerk", "Smith", "nurse"], rows)
    y = np.log(amount) - 8 + (job == "nurse") + rng.normal(0, 0.4, rows) > 0.3
    lines = [[f"{a:.0f}", b, f"u{i // 2}", str(int(c))] for i, (a, b, c) in enumerate(zip(amount, job, y, strict=True))]
    Path(name).write_text("\n".join(map(",".join, [["amount", "job", "who", "y"], *lines, *extra])))


def header_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["dpaudit"])


def codes(result):
    return {each["code"] for each in result["privacy"]["notices"]}


def test_the_ledger_holds_every_query_within_epsilon(cli):
    write_table()
    result = cli.json(f"{TRAIN} --seed 0")
    privacy = result["privacy"]
    assert [each["name"] for each in privacy["ledger"]] == [
        *("number of rows", "class names", "column types", "category lists"),
        *("ranges", "narrow ranges", "knots", "centring"),
        *("choice: gradients, additive model", "choice: pairs of columns", "choice: signs of the residuals"),
        *("class counts", "confidence of the probabilities", "level of the probabilities", "gradients"),
    ]
    assert 0.99 <= privacy["epsilon"] <= 1
    own_delta = sum(each.get("delta", 0) for each in privacy["ledger"])
    assert privacy["epsilon"] == pytest.approx(pld_epsilon(privacy["history"], 1e-5 - own_delta), 2e-3)
    assert privacy["steps"] == result["recipe"]["steps"]
    assert codes(result) == {"one-run", "public-facts", "seeded"}
    assert result["overall"]["accuracy"] > 0.83


@pytest.mark.parametrize("options", ["--steps 2", slow("--steps 2 --user who"), slow("--hidden-state --epochs 1")])
def test_one_person_does_not_show_in_the_release(cli, options):
    write_table(extra=[SECRET] * (40 if "--user" in options else 1))
    write_table(50, name="test.csv")
    for seed in range(4):
        result = cli.json(f"{TRAIN} --test-data test.csv {options} --seed {seed} --release r.safetensors")
        assert result["privacy"]["epsilon"] <= 1
        assert b"zebra" not in Path("r.safetensors").read_bytes()
        amount = header_of("r.safetensors")["model"]["layout"]["features"][0]
        assert max(amount["high"], amount["center"], amount["scale"]) <= 1


def test_neighbours_give_the_same_encodings_over_many_runs():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.lognormal(8, 1, 3000), rng.integers(0, 2, 3000)])
    layout = Layout(
        kind="table",
        shape=(2,),
        classes=["a", "b"],
        features=[Feature(name="amount"), Feature(name="job", categories=["a", "b", "zebra"], buckets=16)],
    )
    tops = []
    for rows in (x, np.vstack([x, [987654321, 2]])):
        found = []
        for seed in range(300):
            queries = queries_for(
                encoding.needs_of_knots(layout), 3000, Ledger(Budget(1, 1e-5), seed + 1000 * len(tops))
            )
            amount, job = encoding.learn_columns(layout, rows, queries)[0].features
            assert job.named == ["a", "b"]
            found.append(amount.knots[-1])
        tops.append(np.array(found))
    assert stats.ks_2samp(*tops).pvalue > 0.01
    assert (tops[1] > 1e8).sum() <= (tops[0] > 1e8).sum() + 3


@pytest.mark.parametrize(
    "learn", [encoding.learn_columns, lambda layout, x, queries: encoding.learn_scales(layout, x, 500, queries)]
)
@pytest.mark.parametrize("added", [[0.0, 0], [1e300, 1], [np.nan, 2], [-3.5, 3], [2981.0, 0]])
def test_one_record_moves_each_histogram_by_at_most_one(learn, added):
    x = np.column_stack([np.random.default_rng(0).lognormal(8, 1, 500), np.arange(500) % 2])
    features = [Feature(name="amount"), Feature(name="job", categories=["a", "b", "c"], buckets=16)]
    layout = Layout(kind="table", shape=(2,), classes=["a", "b"], features=features)
    first, second = [], []

    class Recording(Query):
        def _noised(self, counts):
            first.append(counts.astype(float))
            return first[-1]

    class Replaying(Query):  # It answers as on the first rows, so that both runs ask the same questions.
        def _noised(self, counts):
            second.append(counts)
            return first[len(second) - 1]

    learn(layout, x, Queries(*[Recording()] * 4))
    learn(layout, np.vstack([x, added]), Queries(*[Replaying()] * 4))
    assert len(first) >= 4
    assert max(np.linalg.norm(a - b) for a, b in zip(first, second, strict=True)) <= 1 + 1e-9


@pytest.mark.parametrize(("replaces", "reach"), [(False, 1), (True, math.sqrt(2))])
def test_the_noise_is_what_the_ledger_says(replaces, reach):
    ledger = Ledger(Budget(1, 1e-5, replaces), 0)
    queries, names = queries_for(Needs(4, 9), 5000, ledger), ledger.query("names", 0.1, histograms=5, delta_share=0.1)
    every = (queries.first, queries.narrowing, queries.finer, queries.shares, names)
    for query, entry, histograms in zip(every, ledger.entries, (4, 4, 4, 9, 5), strict=True):
        assert query.sum(np.zeros(20_000)).std() == pytest.approx(
            entry.noise_multiplier * reach * histograms**0.5, rel=0.02
        )
    assert [each.steps for each in ledger.entries] == [1, 7, 2, 1, 1]
    assert 5 * stats.norm.sf(names.threshold, 1, names.deviation) == pytest.approx(ledger.entries[-1].delta)


def test_the_encoder_interpolates_and_is_bounded():
    encoder = KnotEncoder([Feature(name="x", knots=[0, 1, 5], shares=[0, 0, 0, 0])])
    values = [-1e30, 0, 0.25, 2, 1e30]
    found = encoder(torch.tensor([*values, math.nan], dtype=torch.float64)[:, None])[:, :4] / encoder.factor
    expected = [[*(np.interp(value, [0, 1, 5], hat) for hat in np.eye(3)), 0] for value in values]
    np.testing.assert_allclose(found, [*expected, [0, 0, 0, 1]], atol=1e-6)


def test_a_wide_declared_range_does_no_harm_and_declared_categories_cost_nothing(cli):
    write_table()
    Path("c.yaml").write_text("ranges: {amount: [0, 1e12]}\ncategories: {job: [clerk, Smith, nurse, king]}")
    declared, plain = cli.json(f"{TRAIN} --seed 0 --config c.yaml --drop who"), cli.json(f"{TRAIN} --seed 0")
    assert declared["overall"]["auc"] > plain["overall"]["auc"] - 0.01
    assert "category lists" not in [each["name"] for each in declared["privacy"]["ledger"]]


def test_a_small_table_names_what_it_could_not_afford(cli):
    write_table(150)
    assert "too few rows to learn 'job'" in " ".join(cli.json(f"{TRAIN} --seed 0 --steps 2 --drop who")["warnings"])


def test_sparse_identifiers_and_dates_are_no_categories(cli):
    lines = [
        f"{i % 50},2020-01-{1 + i % 9:02},{f'CASE{i}' * (i % 60 == 0)},{10**6 + i // 2},{i % 2}" for i in range(600)
    ]
    Path("t.csv").write_text("\n".join(["age,seen,case,patient_nbr,y", *lines]))
    cli.json("train --data t.csv --label y --sigma 1 --steps 1 --release r.safetensors")
    assert [each["name"] for each in header_of("r.safetensors")["model"]["layout"]["features"]] == ["age"]


def test_init_keeps_the_encoding_and_its_cost(cli):
    write_table()
    first = cli.json(f"{TRAIN} --steps 5 --out a.pt --release a.safetensors")["privacy"]
    for start in ("a.pt", "a.safetensors"):
        second = cli.json(f"train --data t.csv --label y --epsilon 2 --steps 5 --init {start} --release b.safetensors")
        assert second["privacy"]["ledger"][: len(first["ledger"])] == first["ledger"]
        assert header_of("b.safetensors")["model"]["layout"] == header_of("a.safetensors")["model"]["layout"]


def test_a_resumed_run_gets_the_same_noisy_answers(cli, monkeypatch):
    write_table()
    command, step = f"{TRAIN} --steps 6 --save-every 0", PrivateLoop.step

    def interrupted(loop):
        if loop.steps_taken == 3:
            raise KeyboardInterrupt
        step(loop)

    with monkeypatch.context() as patch:
        patch.setattr(PrivateLoop, "step", interrupted)
        assert cli.run(command).code == 130
    saved = torch.load("model.pt.private-resume")["identity"]
    resumed = cli.json(f"{command} --resume")
    assert "Resumed after step 3" in " ".join(resumed["warnings"])
    assert json.loads(saved["privacy options"])["earlier"] == resumed["privacy"]["history"][:-1]
    knots = dpaudit.load_model("model.pt").spec.layout.features[0].knots
    assert json.loads(saved["model"])["layout"]["features"][0]["knots"] == knots


@pytest.mark.parametrize("net", [None, nn.Linear(3, 2)])
def test_an_arrays_scale_is_private(net):
    x = np.random.default_rng(0).normal([1000, 0, -5], [10, 0.01, 1], (6000, 3)).astype("f4")
    result = dpaudit.train(net, x, x[:, 0] > 1000, epsilon=1, seed=0, release="r.safetensors")
    layout = header_of("r.safetensors")["model"]["layout"]
    assert result.overall.accuracy > 0.9
    assert layout["bounds"] is None
    assert np.log2(layout["scale"]) == pytest.approx(np.log2([10, 0.01, 1]), abs=1)
    assert "scale-from-data" not in {each.code for each in result.privacy.notices}


def test_a_policy_forbids_caveats(cli):
    write_table()
    Path("p.yaml").write_text("forbid_caveats: [seeded, columns-from-data]")
    train = f"{TRAIN} --steps 2 --policy p.yaml"
    cli.json(train)
    assert cli.json(f"{train} --seed 0", code=1)["checks"][0]["reason"] == "it bears seeded"
    cli.json(f"{train} --preprocessing data", code=1)
    Path("p.yaml").write_text("forbid_caveats: seedd")
    assert "seeded" in cli.error(train)


def test_a_table_trains_alike_whether_it_is_encoded_once_or_by_the_batch(people, monkeypatch):
    options = {"data": "people.csv", "label": "paid", "epsilon": 3, "steps": 20, "seed": 0}
    once = dpaudit.train(**options).overall.loss
    monkeypatch.setattr("dpaudit.training.inputs._MOST_ENCODED", 0)
    assert dpaudit.train(**options).overall.loss == once
