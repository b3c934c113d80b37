"""Probabilities have the right level, whatever the outcome's rate, and no cell can ruin them."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import log_loss

import dpaudit
from dpaudit.privacy.ledger import Query
from dpaudit.training import calibration
from tests.helpers import slow


def risks(rows, offset, strength=1.0):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 3)).round(2), columns=list("abc"))
    table["y"] = (rng.random(rows) < special.expit(strength * (0.9 * table.a + 0.6 * table.b) - offset)).astype(int)
    table.to_csv("t.csv", index=False)
    return table


def train(**options):
    return dpaudit.train(**{"data": "t.csv", "label": "y", "seed": 0} | options)


@pytest.mark.parametrize("offset", [5.1, slow(2.6), slow(0)])
def test_observed_over_expected_is_near_one_from_1_to_50_percent(offset):
    table = risks(30_000, offset)
    expected = train(epsilon=1).model(table).softmax(1)[:, 1].sum().item()
    assert 0.9 < table.y.sum() / expected < 1.1


def test_an_mlp_beats_a_constant():
    table = risks(6000, 2)
    assert train(arch="mlp").overall.loss < 0.95 * log_loss(table.y, np.full(len(table), table.y.mean()))


@pytest.mark.slow
def test_balance_does_not_collapse_on_a_weak_signal():
    risks(15_000, 4, strength=0.45)
    assert all(0.25 < train(balance=True, steps=100, seed=seed).overall.selection_rate < 0.65 for seed in range(3))


@pytest.mark.parametrize("classes", [2, 4])
def test_without_noise_the_true_scale_and_level_are_found(classes):
    rng = np.random.default_rng(0)
    honest = rng.normal(0, 1.5, (40_000, classes)) + np.linspace(0, -2, classes)
    labels, weights = (honest + rng.gumbel(size=honest.shape)).argmax(1), np.ones(len(honest))
    assert calibration._confidence(3 * honest, labels, weights, Query()) == pytest.approx(1 / 3, rel=0.12)
    wrong = honest + np.linspace(0, -0.8, classes)
    chances = special.softmax(wrong + calibration._level(wrong, labels, weights, Query()), axis=1)
    np.testing.assert_allclose(chances.sum(0), np.bincount(labels), rtol=0.01)


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_one_row_moves_a_newton_step_by_at_most_one(monkeypatch, classes):
    seen = []
    monkeypatch.setattr(Query, "_noised", lambda own, sums: (seen.append(sums), sums)[1])
    for logits in np.random.default_rng(0).normal(size=(100, 1, classes)) * np.geomspace(0.1, 50, 100)[:, None, None]:
        calibration._level(logits, np.array([0]), np.ones(1), Query())
    assert 0.99 < np.linalg.norm(seen, axis=1).max() <= 1 + 1e-9


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-9), (0, 1e15), (202401, 11), (1.7e12, 6e8), (-1e9, 1)])
def test_shifting_or_scaling_a_column_changes_little(shift, scale):
    level = np.random.default_rng(0).random(1500)
    pd.DataFrame({"level": shift + scale * level, "y": level > 0.4}).to_csv("t.csv", index=False)
    assert train(steps=60).overall.accuracy > 0.93


@pytest.mark.parametrize(
    "options",
    [{}, {"preprocessing": "data"}, {"no_privacy": True}, {"mean": [0], "std": [1]}, {"arch": "mlp", "sigma": 1}],
)
def test_no_finite_cell_ruins_a_run(options):
    table = risks(1000, 0, strength=30)
    table.loc[:5, "a"] = [1e37, -1e37, 1e300, -1.7e308, 3e38, 1e20]
    table.to_csv("t.csv", index=False)
    assert train(steps=80, **options).overall.accuracy > 0.88


def test_no_finite_value_ruins_a_run_on_arrays():
    x = np.random.default_rng(0).normal(0, 0.05, (1500, 4))
    y = x[:, 0] > 0
    x[:3, 0] = 1e37, -1e300, 3e38
    for options in ({}, {"mean": [0], "std": [0.05]}, {"preprocessing": "data"}):
        assert dpaudit.train(None, x, y, steps=60, seed=0, **options).overall.accuracy > 0.9
