"""A sweep without a grid: which ε, and how much data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import dpaudit
from dpaudit.config.settings import build_settings
from dpaudit.studies.sweep import choice, more_rows
from dpaudit.studies.sweep.choice import AtEpsilon, least_passing
from dpaudit.studies.sweep.grid import grid_points
from dpaudit.training.mechanisms.base import PoissonRecords
from tests.helpers import make_plan

QUICK = "--seeds 1 --steps 20 --seed 0"


def write_table(rows, label, name="t.csv"):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=rows).round(2), "sex": rng.choice(["F", "M"], rows)})
    table.assign(y=label(table.a + rng.normal(0, 0.4, rows))).to_csv(name, index=False)


@pytest.fixture
def short_ladder(monkeypatch):
    """Only the ε that the policy allows, and two multiples of the rows."""
    monkeypatch.setattr(choice, "EPSILONS", ())
    monkeypatch.setattr(choice, "MULTIPLES", (4,))
    monkeypatch.setattr(choice, "_FURTHER_MULTIPLES", ())


def gaussian_true_positives(epsilon, delta=1e-5):
    def excess(mu):
        return stats.norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu) - delta

    return stats.norm.cdf(stats.norm.ppf(0.01) + optimize.brentq(excess, 1e-3, 10))


def test_a_small_table_needs_no_config_and_shows_what_is_refused(cli, monkeypatch):
    monkeypatch.setattr(choice, "EPSILONS", choice.EPSILONS[:1])
    write_table(500, lambda score: np.where(score > 0, "paid", "owing"))
    command = f"sweep --data t.csv --label y --group sex {QUICK}"
    result = cli.json(f"{command} --report r.html --report r.csv")
    found = result["choice"]
    ladder = {each["epsilon"]: each for each in found["by_epsilon"]}
    assert "overall" not in ladder[0.1]
    assert cli.run("train --data t.csv --label y --steps 20 --seed 0 --epsilon 0.1").code == 2
    trained = cli.json("train --data t.csv --label y --steps 20 --seed 0 --epsilon 3")
    assert ladder[3]["overall"]["mean"] == pytest.approx(trained["overall"]["accuracy"])
    # Sampled steps have a curve a little below the Gaussian one through the same ε and δ.
    assert 0.85 < ladder[3]["odds"]["tpr_at_fpr"]["0.01"] / gaussian_true_positives(3) <= 1
    assert ladder[3]["worst"]["mean"] < ladder[3]["overall"]["mean"]
    assert found["without_privacy"]["overall"]["mean"] > 0.8
    assert [each["times"] for each in found["forecasts"]] == [2, 4, 10]
    # The runs with less noise are no points, and have no ε.
    assert {point["settings"]["epsilon"] for point in result["results"]} <= {*map("{:g}".format, ladder), "none"}
    assert not any("epsilon" in each for each in found["forecasts"])
    assert (result["checks"], result["privacy"]["epsilon"]) == ([], None)
    page = Path("r.html").read_text()
    assert found["conclusion"] in page
    assert "0.1 (refused)" in page


def test_an_imitation_has_the_noise_and_the_recipe_of_the_larger_run():
    write_table(4000, lambda score: (score > 0).astype(int))
    pd.concat([pd.read_csv("t.csv")] * 30).to_csv("more.csv", index=False)
    options = {"label": "y", "test_data": "t.csv", "arch": "linear", "epsilon": 0.5}
    real = make_plan(**options, data="more.csv", sigma=None, clip=None)
    settings = build_settings(options | {"data": "t.csv", "grid": {"epsilon": [0.5]}})
    (run,) = grid_points(settings, 1, learns_classes=True)[0].runs.values()
    imitation = more_rows._Imitation(**vars(run), times=30)
    plan = imitation.prepare().plan

    def noise_on_the_mean(mechanism):
        return mechanism.noise.multiplier / mechanism.batch_size

    assert imitation.delta == real.mechanism.noise.delta == 1e-6
    assert noise_on_the_mean(plan.mechanism) == pytest.approx(noise_on_the_mean(real.mechanism), rel=0.03)
    assert plan.recipe.replace(lr=None) == real.recipe.replace(lr=None)
    assert plan.recipe.lr == pytest.approx(real.recipe.lr, rel=0.03)
    assert {each.name: 30 * each.noise_multiplier for each in plan.preprocessing} == pytest.approx(
        {each.name: each.noise_multiplier for each in real.preprocessing}, rel=0.15
    )


def test_a_long_run_is_imitated_in_the_usual_time_with_the_same_signal_to_noise():
    plan = make_plan(sigma=1, epochs=10, batch_size=256)
    settings = build_settings({"sigma": 2, "epochs": 10, "batch_size": 256})
    config = settings.run_config()
    larger = PoissonRecords.scheduled(config, plan.model.spec, plan.rows, 10 * plan.mechanism.units)
    larger = larger.with_noise(config.privacy, plan.model.spec, ())
    imitating = more_rows._imitating(larger, plan.with_recipe(lr=None), config)
    assert imitating.recipe.steps * imitating.batch_size == pytest.approx(plan.recipe.steps * 256)
    assert imitating.batch_size * imitating.recipe.steps**0.5 / imitating.noise.multiplier == pytest.approx(
        256 * larger.recipe.steps**0.5 / 2
    )


@pytest.mark.parametrize(
    ("unmet", "least"),
    [
        (["min_accuracy", None, None], 2),
        ([None, "min_accuracy", None], 3),
        ([None, None, "min_accuracy"], None),
        ([None, None, "refused"], None),
        (["min_accuracy", None, "max_membership_auc"], 2),
    ],
)
def test_a_pass_below_a_failure_is_not_the_least(unmet, least):
    def at(epsilon, rule):
        if rule == "refused":
            return AtEpsilon(epsilon=epsilon, verdict="inconclusive", unmet_rules=[], error="Too few rows.")
        return AtEpsilon(epsilon=epsilon, verdict="fail" if rule else "pass", unmet_rules=[rule] if rule else [])

    assert least_passing([at(epsilon, rule) for epsilon, rule in enumerate(unmet, 1)]) == least


@pytest.mark.parametrize(
    ("rule", "code", "words"),
    [
        ("min_auc: 0.7", 0, "least ε tried that meets the policy is 3."),
        ("max_brier: 0.001", 1, "not expected to help"),
        ("max_group_gap: 0.1", 3, "more rows would not decide max_group_gap: there are no groups"),
    ],
)
def test_the_conclusion_and_the_exit_code_follow_the_policy(cli, short_ladder, rule, code, words):
    write_table(3000, lambda score: (score > 1.6).astype(int))
    Path("p.yaml").write_text(f"max_epsilon: 3\n{rule}")
    found = cli.json(f"sweep --data t.csv --label y --policy p.yaml {QUICK}", code)["choice"]
    assert found["metric"] == "auc"
    assert words in found["conclusion"]
    assert found["times_rows"] is None


def test_the_rows_that_are_forecast_to_pass_do(short_ladder):
    options = {"label": "y", "task": "regression", "policy": "p.yaml", "steps": 40, "seed": 0}
    Path("p.yaml").write_text("max_epsilon: 0.5\nmin_r2: 0.75")
    write_table(1200, lambda score: 10 * score)
    result = dpaudit.sweep(data="t.csv", seeds=1, **options)
    assert (result.choice.metric, result.choice.least_epsilon) == ("r2", None)
    assert result.exit_code in (1, 3)
    write_table(round(1200 * result.choice.times_rows), lambda score: 10 * score)
    assert dpaudit.train(data="t.csv", epsilon=0.5, **options).gate == "pass"


def test_an_account_pays_for_the_private_runs_and_not_for_the_forecast(cli, short_ladder):
    cli.json("budget account --account a.json --max-epsilon 2")
    result = cli.json(f"sweep --data digits --arch linear --epsilon 1 --account a.json {QUICK}")
    assert result["choice"]["forecasts"][0]["overall"]["mean"] > result["choice"]["by_epsilon"][0]["overall"]["mean"]
    assert result["privacy"]["account"]["runs"] == 1


@pytest.mark.parametrize(("flags", "words"), [("--sigma 1", "varies ε"), ("--max-epsilon 0", "Raise max_epsilon")])
def test_what_leaves_no_choice_is_refused(cli, flags, words):
    assert words in cli.error(f"sweep --data digits {flags}")
