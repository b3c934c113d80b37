import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dpaudit
from dpaudit.engine.base import attach_gradient
from dpaudit.engine.check import ENGINES
from dpaudit.engine.mechanism import CLIPPING_RULES, FlatClipping
from dpaudit.models.backbones import fold_batch_norm
from dpaudit.training.inputs import random_views
from dpaudit.training.mechanisms.base import rows_by_user
from tests.helpers import Residual, averaged, cross_entropy, make_loop, oracle, pld_epsilon, slow


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "remedy",
    [
        {"clipping": "automatic"},
        {"clipping": "global-adapt"},
        {"augment": 3},
        {"freeze": 0.5, "steps": 4},
        {"backbone": "backbone"},
        {"backbone": "backbone", "tune": "all", "steps": 3, "batch_size": 8},
        {"simulate_users": 50},
        {"simulate_users": 50, "personal_heads": True, "local_steps": 1},
    ],
    ids=lambda remedy: "-".join(remedy),
)
def test_one_record_or_user_moves_the_sum_by_at_most_the_bound(engine, remedy, backbone_folder, monkeypatch):
    if engine == "single" and "personal_heads" in remedy:
        engine, remedy = "fast", remedy | {"local_steps": 3}  # That engine is refused, and local steps need none.
        monkeypatch.setattr(torch, "rand", torch.zeros)  # So that the other users' rows are dealt alike both times.
    loop, sums = make_loop(engine=engine, **remedy), []
    for _ in range(3):
        loop.step()
    units = rows_by_user(loop.problem.dataset.rows) if "simulate_users" in remedy else np.arange(7)
    for batch in (units[:6], units[:7]):
        torch.manual_seed(0)
        loop.bench.chunk = 1  # So that the other records draw the same views both times.
        loop.sum_gradients(batch)
        sums.append(loop.gradient.clone())
    assert 0 < (sums[1] - sums[0]).norm() <= 0.3 * (1 + 1e-4)


@pytest.mark.parametrize("rule", CLIPPING_RULES)
def test_no_rule_lets_a_norm_past_the_bound(rule):
    norms = torch.tensor([0, 1e-9, 0.5, 2, 49, 51, 1e9])
    assert (norms * CLIPPING_RULES[rule](2.0)(norms) <= 2 + 1e-6).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_views_are_averaged_then_clipped_and_frozen_units_do_not_count(engine):
    torch.manual_seed(0)
    model, x, y = Residual(), torch.randn(12, 3, 6, 6), torch.arange(4).repeat_interleave(3) % 3
    masks = {p: (torch.arange(len(p)) % 2).float() for layer in (model.conv, model.rows) for p in layer.parameters()}
    trained = [p for p in model.parameters() if p.requires_grad]
    live = torch.cat(
        [
            (masks[p].view(-1, *[1] * (p.ndim - 1)) if p in masks else torch.ones(1)).expand_as(p).flatten()
            for p in trained
        ]
    )
    gradients = oracle(model, x, y).view(4, 3, -1).mean(1) * live
    attach_gradient(model)
    norms = ENGINES[engine](model, cross_entropy).add({"x": x, "y": y}, FlatClipping(0.1), averaged(4, 3), masks)
    torch.testing.assert_close(norms, gradients.norm(dim=1).float())
    expected = (0.1 * gradients / gradients.norm(dim=1, keepdim=True)).sum(0).float()
    torch.testing.assert_close(torch.cat([p.grad.flatten() for p in trained]), expected)


def test_views_are_shifts_and_mirrors_of_their_own_record():
    x = torch.zeros(2, 1, 12, 12)
    x[0, 0, 5, 3], x[1, 0, 5, 3] = 1, 2
    views = random_views(x, 200, ["shift", "flip"])
    assert views.sum((1, 2, 3)).tolist() == [1] * 200 + [2] * 200
    assert {tuple(place[2:].tolist()) for place in views.nonzero()} == {
        (r, c) for r in (4, 5, 6) for c in (2, 3, 4, 7, 8, 9)
    }


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_weakest_units_freeze_in_stages_and_then_never_move(optimizer):
    loop = make_loop(arch="mlp", width=20, freeze=0.6, steps=20, weight_decay=0.1, optimizer=optimizer)
    first, second = loop.problem.dataset.model.net[1], loop.problem.dataset.model.net[3]
    history = []
    for step in range(1, 21):
        loop.step()
        history.append(first.weight.detach().clone())
        if step == 5:
            weakest = (first.weight.norm(dim=1) * second.weight.norm(dim=0)).argsort()[:6]
    assert set((history[4] == history[-1]).all(1).nonzero()[:, 0].tolist()) == set(weakest.tolist())
    assert (history[9] == history[-1]).all(1).sum() == 12


def test_global_adapt_accounts_for_its_count_and_keeps_a_floor(cli):
    privacy = cli.json("train --sigma 1.5 --clipping global-adapt")["privacy"]
    joint = pld_epsilon([((1.5**-2 + 10**-2) ** -0.5, privacy["sample_rate"], privacy["steps"])], 1e-5)
    assert joint <= privacy["epsilon"] <= 1.01 * joint
    assert 1.98 <= cli.json("train --epsilon 2 --clipping global-adapt")["privacy"]["epsilon"] <= 2
    loop = make_loop(clipping="global-adapt", steps=201)
    loop.bench.clipping(torch.full((1000,), 100.0))
    loop.add_noise()
    assert loop.bench.clipping.state["z"] == pytest.approx(50 * math.e)
    for _ in range(200):
        loop.add_noise()
    assert 0.3 <= loop.bench.clipping.state["z"] < 0.4


def test_freezing_and_augmentation_leave_epsilon_alone(cli):
    base = "train --data digits --sigma 1 --steps 4"
    assert cli.json(base)["privacy"] == cli.json(f"{base} --freeze 0.5 --augment 2")["privacy"]


class TestContinuing:
    BASE = "train --data digits --sigma 1 --steps"

    def test_five_steps_and_five_more_cost_ten(self, cli):
        cli.json(f"{self.BASE} 5 --out a.pt --release a.safetensors")
        whole = cli.json(f"{self.BASE} 10")["privacy"]
        for start in ("a.pt", "a.safetensors"):
            more = cli.json(f"{self.BASE} 5 --init {start} --out b.pt")["privacy"]
            assert (more["steps"], more["epsilon"]) == (10, pytest.approx(whole["epsilon"], rel=1e-3))
        assert 4.95 < cli.json("train --data digits --init a.pt --epsilon 5 --steps 5")["privacy"]["epsilon"] <= 5
        assert "already" in cli.error("train --data digits --init a.pt --epsilon 0.5")
        spent = cli.json("card a.pt")["privacy"]["epsilon"]
        assert "too little" in cli.error(f"train --data digits --init a.pt --epsilon {spent + 0.005}")

    def test_the_same_seed_does_not_repeat_the_noise(self, cli):
        loud = "train --data digits --arch linear --sigma 1000 --steps 1 --lr 1 --momentum 0 --seed 0"
        cli.json(f"{loud} --out a.pt")
        cli.json(f"{loud} --init a.pt --out b.pt")
        a, b = (torch.load(name)["state_dict"]["1.weight"].flatten() for name in ("a.pt", "b.pt"))
        assert abs(np.corrcoef(a, b - a)[0, 1]) < 0.2

    def test_one_seed_gives_other_noise_on_other_rows(self):
        x = np.random.default_rng(0).random((100, 200))
        loud = {"arch": "linear", "sigma": 1000, "steps": 1, "lr": 1, "bounds": (0, 1), "seed": 0, "records": 80}
        models = [
            dpaudit.train(None, rows, np.arange(100) % 2, **loud).model for rows in (x, x, np.vstack([x[1], x[1:]]))
        ]
        first, again, other = (each.net[1].weight.detach().flatten() for each in models)
        assert torch.equal(first, again) and abs(np.corrcoef(first, other)[0, 1]) < 0.2

    def test_other_rows_add_unless_they_are_said_to_be_other_peoples(self, cli):
        rng = np.random.default_rng(0)
        for name in "ab":
            np.savez(name, x=rng.random((100, 5)), y=np.arange(100) % 2)
        base = "train --sigma 1 --steps 5 --data"
        cli.json(f"{base} a.npz --out 1.pt")
        assert cli.json(f"{base} b.npz --init 1.pt --out 2.pt")["privacy"]["steps"] == 10
        apart = cli.json(f"{base} b.npz --init 1.pt --other-people --out 2.pt --release 2.safetensors")["privacy"]
        assert apart["steps"] == 5 and "disjoint-stages" in [each["code"] for each in apart["notices"]]
        assert "these very rows" in cli.error(f"{base} a.npz --init 1.pt --other-people")
        assert cli.json(f"{base} a.npz --init 2.safetensors")["privacy"]["steps"] == 15
        assert cli.json(f"{base} a.npz --init 2.pt --out 3.pt")["privacy"]["steps"] == 15

    def test_weights_that_saw_the_rows_in_the_clear_or_the_test_rows_are_refused(self, cli):
        cli.json("train --data digits --no-privacy --lr 0.1 --steps 2 --out a.pt")
        assert "no ε would hold" in cli.error(f"{self.BASE} 5 --init a.pt")
        assert "test rows" in cli.error(f"{self.BASE} 5 --init a.pt --split-seed 1")

    def test_caveats_outlive_a_stage_without_privacy(self, cli):
        for seed, name in enumerate("ab"):
            np.savez(name, x=np.random.default_rng(seed).random((100, 5)), y=np.arange(100) % 2)
        cli.json("train --data a.npz --sigma 1 --steps 2 --seed 1 --out 1.pt")
        cli.json("train --data b.npz --no-privacy --lr 0.1 --steps 2 --init 1.pt --out 2.pt")
        assert "--seed" in " ".join(
            cli.json("train --data a.npz --sigma 1 --steps 2 --init 2.pt")["privacy"]["caveats"]
        )

    def test_rows_that_are_all_duplicates_do_not_hide_a_non_private_start(self, cli):
        np.savez("d", x=np.random.default_rng(0).integers(2, size=(500, 3)), y=np.arange(500) % 2)
        cli.json("train --data d.npz --no-privacy --lr 0.1 --steps 2 --out 1.pt")
        assert "no ε would hold" in cli.error("train --data d.npz --init 1.pt")

    def test_the_head_alone_leaves_the_body_as_it_was(self, cli):
        cli.json(f"{self.BASE} 5 --out a.pt")
        trained = cli.json(f"{self.BASE} 5 --init a.pt --tune head --out b.pt")
        a, b = (torch.load(name)["state_dict"] for name in ("a.pt", "b.pt"))
        assert [key for key in a if not torch.equal(a[key], b[key])] == ["6.weight", "6.bias"]
        assert cli.json("disparity b.pt --twin")["overall"]["loss"] == pytest.approx(trained["overall"]["loss"])


def test_folding_keeps_what_batch_norm_learnt():
    torch.manual_seed(0)
    net, x = (
        nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.BatchNorm1d(12)),
        torch.randn(9, 2, 4, 4),
    )
    for parameter in net.parameters():
        parameter.data.normal_()
    net(3 * x + 1)
    expected = net.eval()(x)
    torch.testing.assert_close(fold_batch_norm(net).train()(x), expected)


@pytest.mark.parametrize("tune", ["head", slow("all")])
def test_a_backbone_from_a_folder_needs_only_its_checkpoint_afterwards(cli, backbone_folder, tune):
    trained = cli.json(f"train --data digits --backbone backbone --tune {tune} --sigma 1 --steps 3 --batch-size 16")
    assert any("taken as public" in caveat for caveat in trained["privacy"]["caveats"])
    Path("backbone/model.safetensors").unlink()
    result = cli.json("audit model.pt --attack-rows 8 --attack-steps 2 --radius 0.1 --twin-lr 1e-4")
    assert result["disparity"]["overall"]["loss"] == pytest.approx(trained["overall"]["loss"], rel=1e-4)
    assert result["skipped"] == {}
    assert "Could not load the backbone" in cli.error("train --data digits --backbone backbone")


def test_initialisations_have_their_variances():
    for scheme, variance in {"lecun": 1 / 64, "he": 2 / 64, "ntk": 2 / 256, "xavier": 2 / 320}.items():
        result = dpaudit.train(data="digits", arch="mlp", initialisation=scheme, sigma=1, steps=1, lr=1e-9, seed=0)
        assert result.model.net[1].weight.var().item() == pytest.approx(variance, rel=0.05)


def test_a_backbones_saved_arguments_and_least_size_are_honoured(cli, backbone_folder):
    import timm

    path, arguments = Path("backbone/config.json"), {"act_layer": "gelu", "global_pool": "max"}
    config = json.loads(path.read_text()) | {"model_args": arguments}
    config["pretrained_cfg"]["min_input_size"] = [3, 48, 48]
    path.write_text(json.dumps(config))
    command = "train --data digits --backbone backbone --sigma 1 --steps 1"
    cli.json(command)
    theirs = timm.create_model("test_resnet", num_classes=0, **arguments).eval()
    theirs.load_state_dict(load_file("backbone/model.safetensors"), strict=False)
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(dpaudit.load_model("model.pt").net[1](x), theirs(x), atol=1e-4, rtol=1e-4)
    assert "at least 48 pixels" in cli.error(f"{command} --backbone-size 40")
