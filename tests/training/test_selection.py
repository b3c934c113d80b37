"""The default table model takes a network, or another link, where a private test says that it pays."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import dpaudit
from dpaudit.engine.loop import PrivateLoop
from dpaudit.training import runs, selection

QUICK = {"data": "t.csv", "epsilon": 3, "steps": 100, "seed": 0}


@pytest.fixture(autouse=True)
def table():
    rng = np.random.default_rng(0)
    x, causes = rng.normal(size=(3000, 3)), rng.exponential(size=(3000, 2))
    table = pd.DataFrame(x, columns=["a", "b", "c"]).assign(ward=rng.choice(["north", "south"], 3000))
    labels = {
        "xor": (x[:, 0] * x[:, 1] > 0).astype(int),
        "additive": (x[:, 0] + x[:, 1] ** 2 + rng.logistic(size=3000) > 1).astype(int),
        "three": np.where(x[:, 2] > 0.7, 2, (x[:, 0] > 0) == (table.ward == "north")),
        "product": x[:, 0] * x[:, 1],
        "sum": 3 * np.maximum(0, x[:, 0]) ** 2 + 2 * np.maximum(0, x[:, 1]) ** 2 + 0.1 * causes[:, 0],
        "ratio": np.exp(0.7 * x.sum(1)),
    }

    def write(*names, rows=None):
        table.assign(**{name: labels[name] for name in names})[:rows].round(4).to_csv("t.csv", index=False)
        return QUICK | {"label": list(names)}

    return write


def choice_entries(result):
    return [each.name for each in result.privacy.ledger if each.name.startswith("choice")]


def test_the_entries_are_the_same_whatever_is_chosen(table, monkeypatch):
    options = table("xor")
    found = dpaudit.train(**options, out="m.pt")
    assert found.model.spec.arch == "interactions" and found.overall.auc > 0.9
    assert len(choice_entries(found)) == 3 and 2.95 < found.privacy.epsilon <= 3
    reopened = dpaudit.disparity("m.pt", twin=True).overall
    assert reopened.auc == found.overall.auc and reopened.baseline_accuracy > 0.85

    monkeypatch.setattr(selection, "_LEAST_SEPARATION", 2)
    additive = dpaudit.train(**options)
    assert additive.model.spec.arch == "linear" and additive.overall.auc < 0.6
    assert additive.privacy.ledger == found.privacy.ledger


@pytest.mark.parametrize("epsilon", [3, 50])
def test_an_additive_table_keeps_the_additive_model(table, epsilon):
    result = dpaudit.train(**table("additive") | {"epsilon": epsilon})
    assert result.model.spec.arch == "linear" and choice_entries(result)


@pytest.mark.parametrize(
    ("rows", "options"), [(None, {"arch": "linear"}), (None, {"steps": 20}), (None, {"epsilon": 0.5}), (900, {})]
)
def test_nothing_is_spent_where_there_is_no_choice_to_make(table, rows, options):
    result = dpaudit.train(**table("xor", rows=rows) | options)
    assert result.model.spec.arch == "linear" and not choice_entries(result)


def test_every_task_finds_interactions(table):
    assert dpaudit.train(**table("product"), task="regression").overall.r2 > 0.5
    assert dpaudit.train(**table("three")).overall.accuracy > 0.8
    xor, additive = dpaudit.train(**table("xor", "additive"), task="multi-label").by_label
    assert xor.overall.auc > 0.85 and additive.overall.auc > 0.7


def test_skewed_amounts_get_the_link_that_fits(table, monkeypatch):
    assert dpaudit.train(**table("ratio"), task="regression").model.spec.layout.amounts.is_log
    options = table("sum") | {"task": "regression", "arch": "linear"}
    result = dpaudit.train(**options, out="m.pt")
    assert not result.model.spec.layout.amounts.is_log and result.overall.r2 > 0.75
    assert min(dpaudit.predict("m.pt", data="t.csv").predictions) >= 0

    monkeypatch.setattr(selection, "_LINK_GAIN", 10)
    assert dpaudit.train(**options).privacy.ledger == result.privacy.ledger


def test_a_resumed_run_makes_the_same_choice(table, monkeypatch):
    options, step = table("xor") | {"seed": None, "out": "m.pt", "save_every": 0, "resume": True}, PrivateLoop.step

    def interrupted(loop):
        if len(loop) == 100 and loop.steps_taken == 2:
            raise KeyboardInterrupt
        step(loop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PrivateLoop, "step", interrupted)
        dpaudit.train(**options)
    result = dpaudit.train(**options | {"save_every": 1000})
    assert result.model.spec.arch == "interactions" and "resumed" in [each.code for each in result.notices]


def test_new_classes_get_new_output_layers(table):
    first = dpaudit.train(**table("xor") | {"steps": 3}, arch="interactions", out="m.pt").model.net
    options = table("three") | {"steps": 3, "epsilon": 6, "init": "m.pt", "tune": "head", "split_seed": 0}
    Path("m.pt.private").unlink()
    second = dpaudit.train(**options).model.net
    assert torch.equal(first.network[0].weight, second.network[0].weight)
    assert all(layer.out_features == 3 and layer.bias.any() for layer in (second.linear, second.network[-1]))


def test_a_sweeps_twin_and_plain_run_have_the_network_too(table, monkeypatch):
    trained, fit = [], runs.fit
    monkeypatch.setattr(runs, "fit", lambda plan, **named: trained.append(plan.model.spec.arch) or fit(plan, **named))
    dpaudit.sweep(**table("xor") | {"epsilon": None}, grid={"epsilon": [3, "none"]}, seeds=1, audits=["twin"])
    assert trained == 3 * ["interactions"]


@pytest.mark.parametrize(("options", "words"), [({"freeze": 0.5}, "--freeze"), ({"preprocessing": "data"}, "Use mlp")])
def test_what_the_network_cannot_go_with(table, options, words):
    with pytest.raises(dpaudit.InputError, match=words):
        dpaudit.train(**table("xor"), arch="interactions", **options)
