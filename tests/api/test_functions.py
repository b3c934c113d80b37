import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer.testing

import dpaudit
from dpaudit.cli.commands import COMMANDS
from dpaudit.cli.main import app
from dpaudit.config.settings import Settings, describe_option
from tests.helpers import ROOT

X = np.random.default_rng(0).normal(size=(400, 4))
Y = (X[:, 0] > 0).astype(int)
TRAIN, TEST = (X[:300], Y[:300]), (X[300:], Y[300:])
SHORT = {"sigma": 1, "steps": 20, "seed": 0}


@pytest.fixture
def net():
    """Right on every row."""
    net = torch.nn.Linear(4, 1, bias=False)
    net.weight.data[:] = torch.tensor([5.0, 0, 0, 0])
    return net


def test_train_and_load_model():
    result = dpaudit.train(None, *TRAIN, test=TEST, arch="linear", out="m.pt", **SHORT)
    predicted = dpaudit.load_model("m.pt")(torch.tensor(TEST[0]).float()).argmax(1).numpy()
    assert result.overall.accuracy == (predicted == TEST[1]).mean() > 0.8


def test_disparity_and_write_report(net):
    result = dpaudit.disparity(net, *TEST, groups={"side": TEST[0][:, 1] > 0})
    assert [each.accuracy for each in result.by_group] == [1, 1]
    dpaudit.write_report(result, "r.json")
    assert json.loads(Path("r.json").read_text()) == result.to_dict()


def test_fnr():
    assert dpaudit.fnr(None, *TRAIN, sigma=2, batch_size=50, steps=2).sigma_n == pytest.approx(2 / 50)


def test_attack(net):
    assert dpaudit.attack(net, *TEST, radius=0.5).results[0].overall.accuracy == (abs(TEST[0][:, 0]) > 0.5).mean()


def test_compare_pretrain():
    result = dpaudit.compare_pretrain(*TRAIN, test=TEST, seeds=2, lr=0.01, scratch_lr=0.02, attack_rows=5, **SHORT)
    assert (result.pretrained_lr, result.scratch_lr, result.results[0].scratch.n) == (0.01, 0.02, 100)


def test_audit_takes_x_as_training_rows_only_if_nothing_else_gives_those():
    options = {"skip": ["twin", "fnr", "attack"], **SHORT}
    assert dpaudit.audit(None, *TRAIN, **options).disparity.overall.n == 60
    assert dpaudit.audit(None, *TEST, train=TRAIN, **options).disparity.overall.n == 100


def test_sweep():
    result = dpaudit.sweep(grid={"sigma": [1, 4]}, seeds=1, steps=3)
    assert result.results[0].epsilon > result.results[1].epsilon


def test_membership(net):
    (attack,) = dpaudit.membership(net, *TEST, train=TRAIN, attack="P").attacks
    assert attack.ci[0] < 0.5 < attack.ci[1]


def test_canary():
    result = dpaudit.canary(*TRAIN, canaries=100, **SHORT)
    assert (result.canaries, result.verdict) == (100, "not refuted")


def test_exposure():
    x = X.copy()
    x[7] = [-9, 9, 9, 9]
    assert dpaudit.exposure(x, np.where(np.arange(400) == 7, 1, Y)).records[0].record == 7


def test_budget():
    result = dpaudit.budget("dpsgd", sigma=1, sample_rate=1, steps=1, max_epsilon=4)
    assert (result.privacy.epsilon, result.exit_code) == (pytest.approx(4.37718, abs=1e-5), 1)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_keyword_is_taken_exactly_where_its_flag_is(name):
    flags = {each.opts[0] for each in typer.testing._get_command(app).commands[name].params}
    function = getattr(dpaudit, name.replace("-", "_"))
    parameters = inspect.signature(function).parameters
    required = ["dpsgd" for each in parameters.values() if each.default is each.empty]
    for option in map(describe_option, Settings.model_fields):
        if option.metavar is not None:
            assert (option.key in parameters) == (option.flag in flags), option.key
        if option.key not in parameters:
            with pytest.raises(dpaudit.InputError, match=f"no option '{option.key}'"):
                function(*required, **{option.key: 1})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dpaudit.exposure(max_epsilon=0.001, policy="absent.yaml"), "no option 'max_epsilon'"),
        (lambda: dpaudit.disparity("m.pt", against="nope.json"), "It belongs to audit"),
        (lambda: dpaudit.train(epsilom=1), "Did you mean 'epsilon'"),
        (lambda: dpaudit.canary(accountant=[(1, 0.1, 5)]), "Unknown option 'accountant'"),
        (lambda: dpaudit.audit(accountant=[(1, 0.1, 5)]), "needs that model"),
        (lambda: dpaudit.audit("m.pt", *TEST, test=TEST), "`test=` has no use"),
        (lambda: dpaudit.train("m.pt"), "init="),
        (lambda: dpaudit.train(torch.nn.Linear(4, 2), *TRAIN, init="m.pt"), "leave out `init=`"),
    ],
)
def test_keywords_that_would_do_nothing_are_refused(call, message):
    with pytest.raises(dpaudit.InputError, match=message):
        call()


def test_json_prints_as_its_flag_does(capsys):
    result = dpaudit.budget("init", json=True)
    assert json.loads(capsys.readouterr().out) == result.to_dict()


def test_dir_and_help_show_the_functions():
    assert set(dpaudit.__all__) <= set(dir(dpaudit))
    assert "trained classifier" in dpaudit.train.__doc__


def test_mypy_checks_keywords_and_results():
    Path("use.py").write_text(
        "import dpaudit\n"
        "dpaudit.train(epsilon=1, group=['sex'], label=7, radius=None)\n"
        "dpaudit.train(epsilom=1)\n"
        "dpaudit.attack('m.pt', radius=['8/255', 0.1], norm='l2').results[0].radius\n"
        "dpaudit.attack('m.pt', norm='l1')\n"
        "dpaudit.budget('dpsgd', sigma=1).gate + 1\n"
    )
    # Other packages are skipped, since checking torch would take a minute.
    command = [sys.executable, "-m", "mypy", "use.py", "--no-site-packages", "--follow-imports=silent"]
    done = subprocess.run(command, capture_output=True, text=True, env={"MYPYPATH": str(ROOT)})
    assert set(re.findall(r"^use.py:(\d+): error", done.stdout, re.M)) == {"2", "3", "5", "6"}
    assert 'Unexpected keyword argument "epsilom"' in done.stdout
