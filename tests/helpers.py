"""What several test modules share, apart from fixtures. The oracles here share no code with the product."""

import copy
from pathlib import Path

import dp_accounting
import pytest
import torch
from torch import nn
from torch.nn import functional

from dpaudit.config.run import DataConfig
from dpaudit.config.settings import build_settings
from dpaudit.data.loading import load_dataset, load_source
from dpaudit.engine.check import choose_engine
from dpaudit.training.fit import loop_for
from dpaudit.training.plan import plan_fit
from dpaudit.training.start import starting_point

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"


def slow(*values):
    """A costly further case of a test, which only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def data_spec(options):
    return build_settings(options).section(DataConfig)


def dataset_of(options):
    return load_dataset(data_spec(options))


def make_plan(**options):
    settings = build_settings({"data": "digits", "sigma": 1, "clip": 0.3, "seed": 0} | options)
    config = settings.run_config()
    return plan_fit(starting_point(load_source(config.data), config), config)


def make_loop(**options):
    spec = make_plan(**options)
    return loop_for(spec, spec.inputs())


def pld_epsilon(history, delta):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-4)
    for z, q, steps in history:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(q, dp_accounting.GaussianDpEvent(z)), steps)
    return accountant.get_epsilon(delta)


def cross_entropy(model, batch):
    """A loss as the engines take it."""
    return functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def engine_for(wanted, model, x, y):
    return choose_engine(wanted, model, cross_entropy, {"x": x, "y": y})


def averaged(records, views):
    """The weights that make each record the mean of its views."""
    return torch.full((records, views), 1 / views)


def oracle(model, x, y):
    model = copy.deepcopy(model).double()
    parameters = [p for p in model.parameters() if p.requires_grad]
    rows = []
    for record, label in zip(x.double(), y, strict=True):
        loss = functional.cross_entropy(model(record[None].clone()), label[None])
        rows.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)]))
    return torch.stack(rows)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.relu = nn.GroupNorm(2, 4), nn.ReLU(inplace=True)
        self.rows, self.head, self.unused = nn.Linear(36, 5), nn.Linear(20, 3), nn.Linear(2, 2)
        self.stem.bias.requires_grad = False

    def forward(self, x):
        x = self.relu(self.stem(x))
        out = self.norm(self.conv(x))
        out += x
        return self.head(self.relu(self.rows(self.relu(out).flatten(2))).flatten(1))
