"""One running total: its mathematics, its file, and what each command is charged."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy import stats

import dpaudit
from dpaudit.errors import InputError
from dpaudit.privacy.account import Account, CapError, Charge, open_account, read_account
from dpaudit.privacy.charging import Price, Spend, Tab, charge, charging, reserved
from dpaudit.privacy.ledger import Entry, ledger_of
from dpaudit.privacy.risk import dominating_mu
from dpaudit.training.resume import Saver
from tests.helpers import ROOT, pld_epsilon, slow

GAUSSIAN = ledger_of(((3.7306, 1.0, 1),))  # ε 1 at δ 1e-5.
# Full batches are quick to account for.
QUICK = "--data digits --arch linear --steps 4 --batch-size 1438 --account a.json"
TABLE = "--data people.csv --label paid --arch linear --steps 4 --batch-size 1000 --account a.json"


def runs():
    return read_account("a.json").runs


def cap(epsilon):
    open_account("a.json", epsilon, 1e-5)


def spend_gaussian():
    with charging(Tab.at("a.json", "test")):
        charge(Spend(ledger=GAUSSIAN, delta=1e-5))


# The mathematics.


@pytest.mark.parametrize(("count", "planned"), [(1, 1.0), (2, 1.4652), (3, 1.8350)])
def test_gaussian_runs_total_little_more_than_if_planned(count, planned):
    total = Account(1e-5, runs=[Charge.of(GAUSSIAN, 1e-5, 1e-5, command="test")] * count).total()
    assert planned <= total.epsilon <= 1.05 * planned
    assert total.delta == 1e-5


@pytest.mark.parametrize("steps", [(4.0, 0.05, 400), (0.7, 0.01, 300), (0.8, 0.3, 100)])
def test_a_gaussian_curve_bounds_sampled_steps_everywhere_and_tightly(steps):
    z, rate, count = steps
    step = pld.from_gaussian_mechanism(z, sampling_prob=rate, value_discretization_interval=1e-3)
    tail, run = 1e-7, step.self_compose(count)
    epsilons = np.linspace(0, 1.2 * run.get_epsilon_for_delta(tail), 60)
    real = np.array([run.get_delta_for_epsilon(float(each)) for each in epsilons])

    def bound(mu):
        return (
            tail + stats.norm.cdf(mu / 2 - epsilons / mu) - np.exp(epsilons) * stats.norm.cdf(-mu / 2 - epsilons / mu)
        )

    mu = dominating_mu((steps,), tail)
    assert (real <= bound(mu)).all()
    assert (real > bound(0.97 * mu)).any()


def test_the_delta_of_names_is_added_and_capped():
    named = Charge.of((GAUSSIAN[0].replace(delta=3e-6),), 1e-5, 1e-5, command="test")
    account = Account(1e-5, cap=100, runs=[named])
    assert (account.total().delta, account.total([named]).delta) == pytest.approx((1e-5, 1.1e-5))
    assert not account.has_room_for([named])


# The file.


def test_an_account_of_format_1_still_opens(cli):
    shutil.copy(ROOT / "tests/fixtures/account-1.json", "a.json")
    listed = cli.json("budget account --account a.json")
    history = [
        tuple(map(entry.get, ("noise_multiplier", "sample_rate", "steps")))
        for run in listed["runs"]
        for entry in run["ledger"]
    ]
    assert (listed["cap"], len(listed["runs"])) == (3, 2)
    assert 1 <= listed["privacy"]["epsilon"] / pld_epsilon(history, 1e-5) <= 1.15


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace('"cap": 3.0', '"cap": 30.0'), "was edited"),
        (lambda text: text.replace('"dpaudit_account": 1', '"dpaudit_account": 2'), "newer dpaudit"),
        (lambda text: '{"runs": []}', "not a dpaudit account"),
    ],
)
def test_a_damaged_account_is_an_error_and_is_left_alone(cli, damage, message):
    content = damage((ROOT / "tests/fixtures/account-1.json").read_text())
    Path("a.json").write_text(content)
    for command in (f"train {QUICK}", "budget account --account a.json --max-epsilon 3"):
        assert message in cli.error(command)
    assert Path("a.json").read_text() == content


def test_a_mistyped_path_opens_no_account(cli, monkeypatch):
    cli.json("budget account --account people.json --max-epsilon 3")
    assert "people.json?" in cli.error("train --account peopel.json")
    for command in ("train --account nowhere/people.json", "budget account --account other.json"):
        assert "no account" in cli.error(command)
    assert "should name a file" in cli.error("train --account ''")
    assert "overwrite an input" in cli.error("train --account people.json --out people.json")
    assert "two outputs" in cli.error("budget account --account new.json --max-epsilon 1 --report new.json")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert "../people.json?" in cli.error("train --account people.json")


def test_a_cap_is_set_once_and_before_any_run(cli):
    assert cli.json("budget account --account b.json --max-epsilon 2")["cap"] == 2
    assert cli.json("budget account --account b.json --max-epsilon 2")["privacy"]["epsilon"] == 0
    assert "cannot change" in cli.error("budget account --account b.json --max-epsilon 9")
    spend_gaussian()
    assert "has runs already" in cli.error("budget account --account a.json --max-epsilon 9")
    listed = cli.json("budget account --account a.json")
    assert listed["cap"] is None
    assert "account-uncapped" in [each["code"] for each in listed["privacy"]["notices"]]


def test_runs_at_once_never_pass_the_cap():
    cap(2)  # Room for three.
    refused = []

    def run():
        try:
            spend_gaussian()
        except CapError as error:
            refused.append(error)

    threads = [threading.Thread(target=run) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(runs()), len(refused)) == (3, 5)


def test_a_reservation_is_on_the_disk_and_keeps_others_out(cli):
    cap(1.2)
    with charging(Tab.at("a.json", "train")), reserved([Price(1, 1e-5)]):
        assert [run.status for run in runs()] == ["reserved"]
        assert "past its cap" in cli.error(f"train {QUICK} --epsilon 1")
    assert runs() == []


# What is charged.


def test_train_until_the_cap(cli, people):
    cap(1.8)
    recipes = ("--out m.pt --steps 20 --batch-size 150", "--out n.pt")
    trained = [cli.json(f"train {TABLE} --epsilon 1 {recipe}")["privacy"] for recipe in recipes]
    total = trained[1]["account"]
    assert 1 <= total["epsilon"] / pld_epsilon(trained[0]["history"] + trained[1]["history"], 1e-5) <= 1.15
    assert [(run.file, run.status) for run in runs()] == [("m.pt", "finished"), ("n.pt", "finished")]
    left = cli.json("budget account --account a.json")["left"]
    # The data is not there, so this refusal comes before any row.
    assert f"fits is {left:g}." in cli.error("train --data gone.csv --epsilon 1 --account a.json")
    assert "past its cap" in cli.error(f"train {TABLE} --epsilon {1.02 * left}")
    assert (
        total["epsilon"]
        < cli.json(f"train {TABLE} --classes 0,1 --epsilon {left}")["privacy"]["account"]["epsilon"]
        <= 1.8
    )

    Path("policy.yaml").write_text("max_total_epsilon: 1.5")
    stored = cli.json("card m.pt --policy policy.yaml", code=3)["privacy"]["account"]
    assert (stored["runs"], stored["is_current"]) == (1, False)
    assert cli.json("card m.pt --policy policy.yaml --account a.json", code=1)["privacy"]["account"]["runs"] == 3
    assert "after 3 runs" in cli.run("card m.pt --account a.json").out
    Path("policy.yaml").write_text("max_total_epsilon: 1.8")
    cli.json("card m.pt --policy policy.yaml --account a.json")
    assert "no account" in cli.error(f"train {QUICK} --policy policy.yaml --account lost.json")


def test_a_total_that_leaves_a_model_out_passes_no_rule(cli, model):
    spend_gaussian()
    Path("policy.yaml").write_text("max_total_epsilon: 100")
    (check,) = cli.json(f"card {model} --policy policy.yaml --account a.json", code=3)["checks"]
    assert "not in this account" in check["reason"]
    Path("caveats.yaml").write_text("forbid_caveats: [account-uncapped]")
    cli.json(f"card {model} --policy caveats.yaml --account a.json", code=1)
    cli.json("budget account --account a.json --policy policy.yaml")
    cli.json(f"train {QUICK} --no-privacy --lr 0.1")
    (check,) = cli.json("budget account --account a.json --policy policy.yaml", code=3)["checks"]
    assert "without privacy" in check["reason"]


def test_what_a_cap_cannot_hold_is_refused_and_slips_are_free(cli, people):
    cap(3)
    assert "without privacy" in cli.error(f"train {QUICK} --no-privacy")
    assert "hidden-state" in cli.error("train --hidden-state --epsilon 1 --account a.json")
    assert "past its cap" in cli.error(
        "train --data gone.csv --sigma 0.5 --records 900 --batch-size 90 --steps 50 --account a.json"
    )
    for slip in ("--data gone.csv", "--label typo", "--group typo", "--out people.csv"):
        cli.error(f"train {TABLE} --epsilon 1 {slip}")
    assert runs() == []
    # Its cost is known only from the noisy count, and that alone is charged.
    assert "past its cap" in cli.error(f"train {TABLE} --sigma 0.4")
    assert [(run.status, [entry.name for entry in run.ledger]) for run in runs()] == [("failed", ["number of rows"])]


@pytest.mark.parametrize("noise", ["--sigma 0.7", "--epsilon 2.66"])
def test_known_steps_with_a_heavy_tail_are_refused_before_a_row_is_read(cli, noise):
    """Their ε is 2.66, and the usual margin would let them in."""
    cap(3.1)
    steps = "--records 10000 --batch-size 100 --steps 170"
    assert "past its cap" in cli.error(f"train --data gone.csv {noise} {steps} --account a.json")


def test_a_study_that_is_refused_late_pays_for_its_queries():
    cap(1.2)
    count = Entry(name="count", noise_multiplier=50, sample_rate=1, steps=1, is_preprocessing=True)
    with pytest.raises(CapError), charging(Tab.at("a.json", "sweep")), reserved([Price(1, 1e-5, "study")]):
        charge(Spend(ledger=(count, *GAUSSIAN, *GAUSSIAN), delta=1e-5, kind="study"))
    assert [(run.status, run.mu) for run in runs()] == [("failed", pytest.approx(1 / 50))]


def test_users_and_records_do_not_share_an_account(cli):
    spend_gaussian()
    assert "do not add up" in cli.error("train --data gone.csv --user name --account a.json")


def test_a_resumed_run_is_charged_once(cli, monkeypatch):
    cap(1.2)
    command = f"train {QUICK} --epsilon 1 --save-every 0"
    save = Saver.save

    def save_and_stop(saver, loop):
        save(saver, loop)
        raise InputError("Stopped.")

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "save", save_and_stop)
        cli.error(command)
    assert [run.status for run in runs()] == ["started"]
    shutil.copy("model.pt.private-resume", "copy")
    assert "past its cap" in cli.error(f"{command} --resume --epsilon 8")
    cli.json(f"{command} --resume")
    assert [run.status for run in runs()] == ["finished"]
    shutil.copy("copy", "model.pt.private-resume")
    assert "past its cap" in cli.error(f"{command} --resume")


@pytest.mark.parametrize("was_charged", [True, False])
def test_each_stage_is_charged_once(cli, was_charged):
    cap(2.4)
    cli.json(f"train {QUICK if was_charged else QUICK.removesuffix('--account a.json')} --epsilon 1.5 --out first.pt")
    privacy = cli.json(f"train {QUICK} --init first.pt --epsilon 2")["privacy"]
    assert [run.command for run in runs()] == ["train" if was_charged else "--init", "train"]
    assert 1 <= privacy["account"]["epsilon"] / privacy["epsilon"] <= 1.15


def test_a_sweep_pays_for_each_private_run_once(cli):
    cap(2.5)
    Path("sweep.yaml").write_text("grid: {epsilon: [1, 0.9, none]}\nlr: 0.1")
    assert "These 40 runs" in cli.error(f"sweep sweep.yaml {QUICK} --seeds 20 --data gone.csv")
    Path("policy.yaml").write_text("max_total_epsilon: 2.5")
    for reused in (0, 6):
        assert cli.json(f"sweep sweep.yaml {QUICK} --seeds 2 --policy policy.yaml")["reused"] == reused
        assert [round(run.epsilon, 1) for run in runs()] == [1, 1, 0.9, 0.9]
    assert cli.json(f"sweep sweep.yaml {QUICK} --seeds 2 --account other.json")["privacy"]["account"]["runs"] == 4


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("explain m.pt --seeds 2 --twin-lr 0.1 --account a.json", 1),
        ("membership m.pt --references 2 --account a.json", 2),
        ("disparity m.pt --twin --twin-lr 0.1 --account a.json", 0),
        slow("remedy m.pt --account a.json", 1),
        (f"audit {QUICK} --epsilon 1 --seeds 2 --skip twin --skip attack --skip fnr", 2),
        (f"canary {QUICK} --epsilon 1 --canaries 50", 1),
        (f"compare-pretrain {QUICK} --epsilon 1 --shift 0 --seeds 2 --lr 1 --scratch-lr 1 --attack-steps 1", 4),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_every_private_run_of_a_study_is_charged(cli, command, count):
    if "m.pt" in command:
        cli.json(f"train {QUICK.removesuffix('--account a.json')} --epsilon 1 --out m.pt")
    open_account("small.json", 0.5, 1e-5)
    if count:
        assert "past its cap" in cli.error(f"{command} --account small.json --data gone.csv")
    total = cli.json(command)["privacy"]["account"]
    assert total["runs"] == count
    if command.startswith("explain"):  # Its runs have the same ledger as m.pt, but are other models.
        assert "account-lacks-model" in [each["code"] for each in total["notices"]]
    assert all(run.status == "finished" and 0.2 < run.epsilon < 1.2 for run in runs())


def test_a_command_that_charges_nothing_says_so(cli):
    Path("config.yaml").write_text("account: a.json")
    assert "account-unused" in [
        each["code"] for each in cli.json("exposure --config config.yaml --max-records 20")["notices"]
    ]
    assert cli.run("fnr --account a.json").code == 2
    assert "no use for --account" in cli.error("budget dpsgd --sigma 1 --sample-rate 0.1 --steps 1 --account a.json")


def test_a_loop_is_charged_before_its_first_step():
    cap(1.7)
    model = torch.nn.Linear(2, 1)

    def loop(**options):
        optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(200, 2)
        options |= {"epsilon": 1, "steps": 4, "account": Path("a.json")}
        return dpaudit.PrivateLoop(model, optimizer, rows, lambda model, batch: model(batch)[:, 0], **options)

    first = loop()
    assert runs()[0].is_of(first.privacy.ledger)
    for _ in range(3):
        first.step()
    state = first.state_dict()
    first.close()
    loop(resume=state).close()
    assert [entry.steps for entry in runs()[1].ledger] == [1]
    with pytest.raises(CapError, match="largest `epsilon=`"):
        loop()


def test_scaffold_sets_up_an_account_that_its_config_finds_from_anywhere(cli, people):
    result = cli.json("scaffold --data people.csv --label paid --out project --max-epsilon 2")
    assert (result["cap"], result["audit_runs"]) == (2, 4) and result["audit_total"] < 1.4  # A second audit fits too.
    assert f"epsilon: {result['epsilon']} " in Path("project/config.yaml").read_text()
    open_account("account.json", None, 1e-5)
    assert "past its cap of 2" in cli.error("train --config project/config.yaml --epsilon 3")
    assert json.loads(Path("project/account.json").read_text())["runs"] == []
