"""`audit --against`, on two models whose every answer is known."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import dpaudit

ROWS = 3000


def reader(*weights):
    net = torch.nn.Linear(len(weights), 1, bias=False)
    net.weight.data[:] = torch.tensor(weights)
    return net


def answers(lost, won, path="t.csv", seed=0):
    """The column `old` gives the label in 85% of the rows, and `new` differs from it in so many."""
    rng = np.random.default_rng(seed)
    y, old = rng.integers(2, size=ROWS), np.arange(ROWS) >= 450
    new = old.copy()
    new[:won], new[ROWS - lost :] = True, False
    frame = {
        name: np.where(right == y, 1, -1) * rng.uniform(0.5, 1, ROWS) for name, right in (("old", old), ("new", new))
    }
    frame = pd.DataFrame(frame | {"y": y})
    frame.to_csv(path, index=False)
    return frame


def audit(net, path="t.csv", skip=("twin", "fnr", "attack"), **options):
    return dpaudit.audit(net, test_data=path, label="y", skip=list(skip), **options)


@pytest.mark.parametrize(("lost", "won"), [(60, 10), (30, 0), (60, 50), (0, 0), (10, 60)])
def test_the_verdict_is_mcnemars(lost, won):
    answers(lost, won)
    audit(reader(1.0, 0), report="old.json")
    checks = audit(reader(0, 1.0), against="old.json").checks
    is_worse = lost and stats.binomtest(lost, lost + won, alternative="greater").pvalue < 0.025 / 3
    assert {(check.verdict, check.paired) for check in checks} == {("fail" if is_worse else "pass", True)}


def test_rows_are_paired_in_any_order_and_whichever_columns_are_read():
    answers(60, 10).sample(frac=1, random_state=0).to_csv("shuffled.csv", index=False)
    audit(reader(1.0, 0), report="old.json", min_cell=10)
    for result in (
        audit(reader(0, 1.0), "shuffled.csv", against="old.json"),
        audit(reader(1.0), drop="old", against="old.json"),
    ):
        overall = next(check for check in result.checks if check.subject == "overall")
        assert (overall.verdict, overall.value) == ("fail", pytest.approx(50 / ROWS))


def test_other_rows_and_reports_without_outcomes_are_compared_unpaired():
    answers(60, 10), answers(60, 10, "other.csv", seed=1)
    audit(reader(1.0, 0), report=["old.json", "old.csv"])
    (check,) = audit(reader(0, 1.0), "other.csv", against="old.json").checks
    assert (check.verdict, check.paired) == ("pass", False)
    report = json.loads(Path("old.json").read_text())
    assert report["disparity"]["outcomes"][0] not in Path("old.csv").read_text()
    for outcomes in (None, ["", "é", "AAAA"]):
        report["disparity"]["outcomes"] = outcomes
        Path("old.json").write_text(json.dumps(report))
        assert audit(reader(0, 1.0), against="old.json").checks[0].paired is False


def test_accuracy_under_attack_is_paired_too():
    answers(60, 10)
    options = {"skip": ("twin", "fnr"), "radius": 0.01, "attack_steps": 1}
    audit(reader(1.0, 0), report="old.json", **options)
    failed = [check.subject for check in audit(reader(0, 1.0), against="old.json", **options).checks]
    assert "overall at linf radius 0.01" in failed
