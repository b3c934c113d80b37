"""With the noisy answers held fixed, one hostile row or user changes no byte of a report under --report-epsilon."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dpaudit
from dpaudit.report.formats import FORMATS
from dpaudit.report.terminal import render_text
from tests.helpers import pld_epsilon
from tests.privacy.test_neighbours import Answers

TEXT_FORMATS = [".json", ".md", ".xml", ".csv"]


class Moves(Answers):
    """Also keeps how far each answer's true values moved."""

    def answer(self, truth, deviation, draw):
        before = self.moved
        answer = super().answer(truth, deviation, draw)
        self.longest = max(getattr(self, "longest", 0), math.sqrt(self.moved - before) * deviation)
        return answer


def clinic(rows=1200):
    rng = np.random.default_rng(0)
    dose = rng.normal(0, 1.5, rows)
    chance = 1 / (1 + np.exp(-dose))
    cost = np.exp(dose / 2 + rng.normal(0, 0.4, rows))
    return pd.DataFrame(
        {
            "dose": dose.round(3),
            "outcome": np.where(rng.random(rows) < chance, "Better", "worse"),
            "guess": np.where(dose > 0, "Better", "worse"),
            "chance": 1 - chance.round(4),
            "stage": rng.choice(["I", "II", "III"], rows),
            "staged": rng.choice(["I", "II", "III"], rows),
            "cost": cost.round(3),
            "estimate": np.exp(dose / 2).round(3),
            "ward": np.resize(
                ["North", "NORTH", "south", "-"], rows
            ),  # The spellings tie, and a `+` would keep the dash.
            "age": rng.integers(18, 90, rows),
            "case": [f"c{row // 2}" for row in range(rows)],
        }
    ).astype(str)


def rendered(result, formats):
    return [render_text(result), *(FORMATS[suffix](result) for suffix in formats)]


def assert_covered(monkeypatch, make, table, additions, formats=TEXT_FORMATS):
    answers = Moves(monkeypatch)
    table.to_csv("t.csv", index=False)
    first = make()
    expected, report = rendered(first, formats), first.report_privacy
    paid = sum(each.steps / each.noise_multiplier**2 for each in report.ledger)
    for rows in additions:
        added = pd.concat([table[:1].assign(**{"case": "new"} | row) for row in rows])
        pd.concat([added, table]).to_csv("t.csv", index=False)
        answers.replay()
        assert rendered(make(), formats) == expected
        assert answers.position == len(answers.recorded)
        if first.privacy.reason or first.command == "disparity":  # Training's answers have a ledger of their own.
            assert answers.moved <= paid * (1 + 1e-6)
            assert answers.longest <= 1 + 1e-9
    return answers, report


HOSTILE = [
    {"ward": "NORTH", "age": "", "cost": "1e90", "estimate": "0", "chance": "1", "outcome": "BETTER", "guess": "worse"},
    {"ward": "+", "age": "500", "cost": "-7e9", "estimate": "99", "chance": "0", "outcome": "worse", "staged": "IV"},
    {"ward": "Zürich", "outcome": "leprosy", "stage": "IV", "cost": "", "estimate": "1e-200"},
]
GROUPS = {"group": ["ward", "age"], "bin": {"age": [30, 60]}}
PREDICTIONS = {
    "two classes": {"label": "outcome", "score": "chance"},
    "top share": {"label": "outcome", "score": "chance", "top_share": 0.2},
    "three classes": {"label": "stage", "prediction": "staged", "positive": "II"},
    "amounts": {"label": "cost", "prediction": "estimate", "task": "regression"},
    "losses": {"prediction": "estimate", "task": "next-token"},
}


@pytest.mark.parametrize(
    ("name", "user"), [*((name, None) for name in PREDICTIONS), ("two classes", "case"), ("amounts", "case")]
)
def test_predictions(monkeypatch, name, user):
    options = PREDICTIONS[name] | GROUPS | {"predictions": "t.csv", "report_epsilon": 4, "user": user, "seed": 0}
    additions = [[row] * 30 + HOSTILE for row in HOSTILE[:2]] if user else [[row] for row in HOSTILE]
    answers, report = assert_covered(monkeypatch, lambda: dpaudit.disparity(**options), clinic(), additions)
    assert answers.longest > 0.99  # The rows were hostile enough to reach the bound.
    assert report.unit == ("user" if user else "record")
    history = [(each.noise_multiplier, 1, each.steps) for each in report.ledger]
    own_delta = sum(each.delta or 0 for each in report.ledger)
    mu = math.sqrt(sum(steps / z**2 for z, _, steps in history))
    assert 3.9 < pld_epsilon([(1 / mu, 1, 1)], report.delta - own_delta) <= 4.001


def test_pages_and_pictures_under_a_policy(monkeypatch):
    Path("policy.yaml").write_text("min_group_accuracy: 0.74\nmax_level_error: 0.1\nmin_slice_size: 50\n")
    options = {"predictions": "t.csv", "label": "outcome", "score": "chance", "policy": "policy.yaml", "seed": 0}

    def make():
        return dpaudit.disparity(**options, group="ward", report_epsilon=1)

    assert_covered(monkeypatch, make, clinic(), [HOSTILE[:1]], [".html", ".png"])


@pytest.mark.parametrize("labels", [["outcome"], ["outcome", "guess"]])
def test_an_audit_that_trains_its_model(monkeypatch, labels):
    """The hostile rows fall on either side of the split. The model's answers are held fixed too."""
    table = clinic()[["dose", "ward", "case", *labels]]
    options = {"data": "t.csv", "label": labels, "group": "ward", "drop": "case", "steps": 3, "epsilon": 8, "seed": 0}
    options |= {"task": "multi-label" if labels[1:] else None, "test_fraction": 0.5, "arch": "linear"}
    additions = [[{"ward": ward, "dose": dose}] for ward, dose in (("NORTH", "1e37"), ("+", ""))]
    assert_covered(monkeypatch, lambda: dpaudit.audit(**options, report_epsilon=3, out="m.pt"), table, additions)


def test_the_check_catches_an_exact_count(monkeypatch):
    monkeypatch.setattr("dpaudit.audits.noisy.sums.Sums.rows", property(lambda own: own.totals[:, 0] * 0 + exact()))

    def exact():
        return len(pd.read_csv("t.csv"))

    options = PREDICTIONS["amounts"] | {"predictions": "t.csv", "report_epsilon": 2, "seed": 0}
    with pytest.raises(AssertionError):
        assert_covered(monkeypatch, lambda: dpaudit.disparity(**options), clinic(), [HOSTILE[:1]])


def test_one_seed_repeats_a_report_and_shares_no_noise_with_another():
    table = clinic()
    options = {"predictions": "t.csv", "label": "outcome", "score": "chance", "classes": ["Better", "worse"]}
    options |= {"group": "stage", "report_epsilon": 1, "seed": 0}

    def noise(rows, **more):
        rows.to_csv("t.csv", index=False)
        result = dpaudit.disparity(**options | more)
        return (
            np.array([sum(each.n_ci) / 2 for each in result.by_group]) - rows.stage.value_counts().sort_index().values
        )

    first = noise(table)
    assert (noise(table) == first).all()
    for other in (noise(table[1:]), noise(table, threshold=0.5001), noise(table, positive="Better")):
        assert abs(other - first).max() > 1
