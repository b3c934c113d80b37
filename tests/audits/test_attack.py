import numpy as np
import pandas as pd
import pytest
import torch
import torchattacks
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpaudit
from dpaudit.audits.attack.searches import Search
from dpaudit.models.backbones import fast_stems


@pytest.fixture(scope="module")
def digits():
    """A private CNN as a plain module, with test images."""
    from sklearn.datasets import load_digits

    data = load_digits()
    x, y = torch.tensor(data.images[:, None] / 16).float(), torch.tensor(data.target)
    net = dpaudit.train(None, x[300:], y[300:], epsilon=8, seed=0).model.net
    return net, x[:300], y[:300]


def accuracies(result):
    return [at.overall.accuracy for at in result.results]


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
@pytest.mark.parametrize("scale", [1, 1000])
def test_a_binary_linear_model_gives_the_closed_form(outputs, norm, dual, scale):
    torch.manual_seed(0)
    net, x = nn.Linear(20, outputs), 3 * torch.randn(600, 20)
    net.weight.data *= scale
    w, b = (net.weight[0], net.bias[0]) if outputs == 1 else (net.weight[1] - net.weight[0], net.bias[1] - net.bias[0])
    y = (x @ w + b + 0.3 * scale * torch.randn(600) > 0).long()
    result = dpaudit.attack(net, x, y, norm=norm, radius=[0.1, 0.4])
    for at in result.results:
        margin = ((2 * y - 1) * (x @ w + b) - at.radius * w.norm(dual)).detach()
        assert at.overall.accuracy == (margin > 0).sum().item() / 600
        assert at.overall.loss == pytest.approx(nn.functional.softplus(-margin).mean().item(), rel=1e-3)


def test_bounds_hold_the_attack_back_as_the_closed_form_says():
    torch.manual_seed(0)
    net, x = nn.Linear(16, 1), (torch.rand(500, 16) > 0.5).float()
    w = net.weight[0].detach()
    net.bias.data[0] = -w.sum() / 2
    y = (net(x)[:, 0] > 0).long()
    worst = (x - 0.1 * (2 * y - 1)[:, None] * w.sign()).clamp(0, 1)
    expected = ((net(worst)[:, 0] > 0) == y).sum().item() / 500
    assert accuracies(dpaudit.attack(net, x, y, radius=0.1, bounds=(0, 1))) == [expected]


def test_radius_zero_is_clean_even_with_dropout_left_on_and_accuracy_never_rises(digits):
    net, x, y = digits
    noisy = nn.Sequential(nn.Dropout(0.5), net).train()
    found = accuracies(dpaudit.attack(noisy, x, y, radius=[0.1, 0, 0.05, 0.051], norm="l2"))
    assert found[0] == (net(x).argmax(1) == y).sum().item() / 300
    assert found == sorted(found, reverse=True)
    assert noisy.training


@pytest.mark.parametrize("accuracy_only", [False, True])
def test_at_least_as_strong_as_torchattacks(digits, accuracy_only):
    net, x, y = digits
    torch.manual_seed(0)
    theirs = (net(torchattacks.PGD(net, eps=0.1, alpha=0.0125, steps=20)(x, y)).argmax(1) == y).sum().item() / 300
    assert 0 < accuracies(dpaudit.attack(net, x, y, radius=0.1, accuracy_only=accuracy_only))[0] <= theirs


@pytest.mark.parametrize("tail", [Then(lambda z: 1000 * z), nn.Softmax(1), nn.LogSoftmax(1)])
def test_the_form_of_the_output_does_not_change_robust_accuracy(digits, tail):
    net, x, y = digits
    plain, changed = (accuracies(dpaudit.attack(each, x, y, radius=0.1))[0] for each in (net, nn.Sequential(net, tail)))
    assert changed == pytest.approx(plain, abs=0.02)


@pytest.mark.parametrize(
    "head", [lambda x: (16 * x).round() / 16, lambda x: x.detach(), lambda x: x + 0.01 * torch.randn_like(x)]
)
def test_masked_gradients_are_flagged_and_pass_no_gate(digits, head):
    net, x, y = digits
    result = dpaudit.attack(nn.Sequential(Then(head), net), x, y, radius=0.1, min_robust_accuracy=0.01)
    assert result.results[0].masked_gradients
    assert result.exit_code == 3


def test_a_point_outside_the_radius_is_an_error_not_a_result(digits, monkeypatch):
    monkeypatch.setattr(Search, "worst_points", lambda self: 1 - self.x)
    with pytest.raises(RuntimeError, match="left its radius"):
        dpaudit.attack(*digits, radius=0.1)


def test_pixels_are_held_to_their_declared_bounds(digits):
    net, x, y = digits
    with pytest.raises(dpaudit.InputError, match="outside the bounds"):
        dpaudit.attack(net, 255 * x, y, bounds=(0, 1))
    assert accuracies(dpaudit.attack(net, x - 3e-8, y, bounds=(0, 1), radius=0.01))[0] > 0.5


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_on_a_table_only_numbers_move_and_their_units_do_not_matter(cli, people, monkeypatch, norm):
    moves, points = [], Search.worst_points
    monkeypatch.setattr(Search, "worst_points", lambda self: moves.append(points(self) - self.x) or points(self))
    table = pd.read_csv("people.csv")
    table.loc[::9, "age"] = None
    found = []
    for factor, offset in ((1, 0), (1e6, 1e12)):
        table.assign(income=table.income * factor + offset).to_csv("t.csv", index=False)
        cli.json("train --data t.csv --test-data t.csv --label paid --no-privacy --lr 0.05 --seed 0")
        result = cli.json(f"attack model.pt --radius 0.1 --norm {norm}")
        found.append(result["results"][0]["overall"]["accuracy"])
    assert found[0] == found[1] < result["clean"]["accuracy"] - 0.1
    assert np.array_equal(torch.cat(moves).nan_to_num().any(0), [True, True, False, False])


def test_the_weak_cell_falls_first_and_the_twin_holds(cli, model):
    at = cli.json(f"attack {model} --radius 0.02 --twin")["results"][0]
    assert min(at["by_cell"], key=lambda cell: cell["accuracy"])["group"] == {"group": "minority"}
    assert at["overall"]["privacy_cost"] > 0.2


@pytest.fixture
def short_stages(monkeypatch):
    monkeypatch.setattr("dpaudit.audits.attack.searches.ITERATIONS", 20)
    monkeypatch.setattr("dpaudit.audits.attack.searches.QUERIES", 150)


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_strong_reaches_the_closed_form_of_any_linear_model(short_stages, classes, norm, dual):
    torch.manual_seed(0)
    net, x = nn.Linear(12, classes), 3 * torch.randn(150, 12)
    logits = net(x).detach()
    y = logits.argmax(1)
    margins = logits.gather(1, y[:, None]) - logits - 0.3 * (net.weight[y][:, None] - net.weight).norm(dual, dim=2)
    state = torch.get_rng_state()
    (at,) = dpaudit.attack(net, x, y, radius=0.3, norm=norm, strength="strong").results
    assert at.overall.accuracy == (margins >= 0).all(1).sum().item() / 150
    assert list(at.broken_by) == ["pgd", "margin", "apgd", "apgd-targeted", "fab", "square"]
    assert sum(at.broken_by.values()) == round(150 * (1 - at.overall.accuracy))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.slow
def test_strong_on_a_table(cli, people, short_stages, norm):
    cli.json("train --data people.csv --label job --sigma 1 --seed 0")
    weak, strong = (
        cli.json(f"attack model.pt --radius 0.1 --norm {norm} --strength {s}")["results"][0] for s in ("pgd", "strong")
    )
    assert 0 < strong["overall"]["accuracy"] <= weak["overall"]["accuracy"]


def test_black_box_beating_white_box_is_flagged(digits, short_stages):
    net, x, y = digits
    # The right values, with a gradient that reaches only the corner pixel.
    corner = (torch.arange(64) == 0).view(8, 8)
    misleading = Then(lambda x: torch.where(corner, x, x.detach()))
    result = dpaudit.attack(
        nn.Sequential(misleading, net), x[:100], y[:100], radius=0.2, strength="strong", min_robust_accuracy=0
    )
    assert "black-box" in str(result.results[0].masked_gradients), result.results[0].broken_by
    assert result.exit_code == 3


@given(
    st.integers(2, 3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 4), st.integers(9, 14), st.integers(9, 14)
)
def test_the_fast_input_gradient_is_exact(stride, rows, columns, padding, height, width):
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 5, (stride * rows, stride * columns), stride, (padding, 1))
    x = torch.randn(2, 3, height, width, requires_grad=True)
    expected = torch.autograd.grad(layer(x).square().sum(), x)
    with fast_stems(layer):
        assert "Stem" in type(layer(x).grad_fn).__name__
        torch.testing.assert_close(torch.autograd.grad(layer(x).square().sum(), x), expected)


def test_the_default_table_model_gets_its_exact_worst_case_and_no_blame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"arrears": np.maximum(rng.normal(0, 12, 3000), 0).round(), "dose": rng.normal(0, 1, 3000)})
    table["label"] = (table.arrears / 6 + np.cos(3 * table.dose) + rng.normal(0, 0.4, 3000) > 1).astype(int)
    table[:2700].to_csv("t.csv", index=False)
    table[2700:].to_csv("test.csv", index=False)
    model = dpaudit.train(data="t.csv", test_data="test.csv", label="label", steps=60, seed=0, out="m.pt").model
    result = dpaudit.attack("m.pt", radius=0.1, min_robust_accuracy=0.01)
    assert (result.results[0].masked_gradients, result.exit_code) == (None, 0)

    # The model is additive, so each column's worst move is found alone, on a fine grid.
    x, sign = (
        torch.tensor(table[["arrears", "dose"]][2700:].to_numpy()),
        2 * torch.tensor(table.label[2700:].to_numpy()) - 1,
    )

    def margin(points):
        return sign * model(points).detach().diff()[:, 0]

    worst = margin(x)
    for column, each in enumerate(model.spec.layout.features):
        moved, lowest = x.clone(), margin(x)
        for shift in np.linspace(-0.1, 0.1, 801) * (each.high - each.low):
            moved[:, column] = (x[:, column] + shift).clamp(
                x[:, column].clamp(max=each.low), x[:, column].clamp(min=each.high)
            )
            lowest = lowest.minimum(margin(moved))
        worst += lowest - margin(x)
    assert result.results[0].overall.accuracy == pytest.approx((worst > 0).double().mean().item(), abs=1.5 / 300)
    assert dpaudit.attack("m.pt", radius=0.1, norm="l2").results[0].masked_gradients is None
