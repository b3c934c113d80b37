"""Fine-tuning Hugging Face models, on tiny ones with random weights."""

import itertools
import json
import pickle
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

import dpaudit
from dpaudit.config.commands import SaveOptions
from dpaudit.config.run import RunConfig
from dpaudit.config.settings import Settings
from dpaudit.data.loading import load_source
from dpaudit.data.texts import TEXT_WIDTH, unpack
from dpaudit.engine.base import trainable_parameters
from dpaudit.errors import InputError
from dpaudit.studies.remedy.options import _options_of_checkpoint
from dpaudit.training.fit import fit, loop_for
from dpaudit.training.plan import plan_fit
from dpaudit.training.runs import Template
from dpaudit.training.start import starting_point
from tests.helpers import FIXTURES
from tests.pretrained import FAMILIES, tiny_base, write_reviews

pytest.importorskip("peft")


def options_for(family, **options):
    if family == "vit":
        rng = np.random.default_rng(0)
        np.savez("images.npz", x=rng.integers(256, size=(60, 8, 8, 3), dtype=np.uint8), y=np.arange(60) % 2)
        data = {"data": "images.npz"}
    else:
        data = {"data": write_reviews(rows=60), "text": "text", "label": ["label"]}
    return data | {"backbone": tiny_base(family), "sigma": 1.0, "preprocessing": "data", "seed": 0} | options


def plan_of(**options):
    config = RunConfig().with_options(**options)
    return plan_fit(starting_point(load_source(config.data), config), config)


def own_loss(net, x, y):
    """Of one record, through transformers alone and with no padding."""
    if net.tokenizer is None:
        logits = net.transformer(pixel_values=(torch.tensor(x) / 255 - 0.5) / 0.5).logits
    else:
        ids = net.tokenizer(unpack(x[:, -TEXT_WIDTH:]))["input_ids"]
        logits = net.transformer(input_ids=torch.tensor(ids)).logits
    return functional.cross_entropy(logits, torch.tensor(y))


@pytest.mark.parametrize("tune", ["lora", "all"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_clipped_sum_equals_autograd_on_one_record(family, tune):
    plan = plan_of(**options_for(family, tune=tune, clip=0.01, chunk_size=3))
    parameters = trainable_parameters(plan.model)
    torch.manual_seed(0)
    for each in parameters:
        each.data += 0.1 * torch.randn_like(each)
    expected = 0
    for row in range(8):
        loss = own_loss(plan.model.net, plan.rows.x[row : row + 1], plan.rows.y[row : row + 1])
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        flat = torch.cat([each.flatten() for each in gradients])
        expected += flat * min(1, 0.01 / flat.norm())
    loop = loop_for(plan, plan.inputs())
    loop.sum_gradients(np.arange(8))
    assert loop.engine_name == "fast"
    torch.testing.assert_close(torch.cat([each.grad.flatten() for each in parameters]), expected, rtol=0, atol=1e-6)


def flags_for(family, extra=""):
    data = f"--data {write_reviews()} --text text --label label"
    return f"{data} --backbone {tiny_base(family)} --sigma 0.1 --preprocessing data --seed 0 {extra}"


def test_a_lora_model_learns_and_its_files_hold_only_the_trained_weights(cli):
    trained = cli.json(f"train {flags_for('bert')} --tune lora --rank 4 --group site --steps 40 --lr 0.02 --out m.pt")
    assert trained["overall"]["accuracy"] > 0.8
    (warning,) = [each for each in trained["warnings"] if "only the text" in str(each)]
    assert "stars" in str(warning) and "site" not in str(warning)
    weights = torch.load("m.pt", weights_only=True)["state_dict"]
    assert all("lora_" in name or "classifier" in name for name in weights)
    assert not [name for name in load_file("m.pt.private") if name.startswith("start.")]
    audit = cli.json("audit m.pt --group site")
    assert audit["disparity"]["overall"]["accuracy"] == trained["overall"]["accuracy"]
    assert audit["disparity"]["overall"]["baseline_accuracy"] > 0.5
    assert set(audit["skipped"]) == {"attack", "fnr", "typicality"}
    assert cli.json("card m.pt")["privacy"]["epsilon"] == trained["privacy"]["epsilon"]
    stored = _options_of_checkpoint("m.pt", Settings())
    assert (stored["backbone"], stored["tune"], stored["rank"]) == (tiny_base("bert"), "lora", 4)


def test_a_users_texts_are_clipped_as_one():
    plan = plan_of(**options_for("gpt2", tune="lora", clip=0.01, chunk_size=4, user="author"))
    parameters, users = trainable_parameters(plan.model), [np.arange(3), np.arange(3, 5), np.arange(5, 6)]
    expected = 0
    for rows in users:
        loss = sum(own_loss(plan.model.net, plan.rows.x[[row]], plan.rows.y[[row]]) for row in rows)
        flat = torch.cat([each.flatten() for each in torch.autograd.grad(loss, parameters)])
        expected += 0.01 * flat / flat.norm()
    loop_for(plan, plan.inputs()).sum_gradients(users)
    torch.testing.assert_close(torch.cat([each.grad.flatten() for each in parameters]), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("roberta", {"task": "regression", "label": "stars"}),
        ("llama", {"task": "multi-label", "label": ["label", "site"]}),
    ],
)
def test_other_tasks_score_each_text_as_if_alone(family, task):
    model = dpaudit.train(**options_for(family, tune="lora", steps=2, out="m.pt", **task)).model
    texts = pd.read_csv("reviews.csv")[["text"]][:6]
    texts.loc[0, "text"] = ""
    with torch.no_grad():
        alone = torch.cat([model(texts[row : row + 1]) for row in range(len(texts))])
        torch.testing.assert_close(dpaudit.load_model("m.pt")(texts), alone, rtol=1e-4, atol=1e-5)
    assert len(alone.unique(dim=0)) == len(texts)


def test_a_base_can_move_but_not_change(cli):
    base = shutil.copytree(tiny_base("roberta"), "base")
    options = options_for("roberta", tune="lora", steps=2, backbone=base)
    first = dpaudit.train(**options, out="m.pt")
    shutil.move("base", "moved")
    assert "--backbone" in cli.error("predict m.pt --data reviews.csv --out p.csv")
    assert cli.run("predict m.pt --data reviews.csv --out p.csv --backbone moved").code == 0
    further = dpaudit.train(**options | {"init": "m.pt", "backbone": "moved", "tune": None})
    assert further.privacy.epsilon > first.privacy.epsilon
    with pytest.raises(InputError, match="--tune"):
        dpaudit.train(**options | {"init": "m.pt", "backbone": "moved", "tune": "all"})
    weights = load_file("moved/model.safetensors")
    weights["embeddings.LayerNorm.bias"] = weights["embeddings.LayerNorm.bias"] + 1e-3
    save_file(weights, "moved/model.safetensors")
    with pytest.raises(InputError, match="is not the base"):
        dpaudit.load_model("m.pt", backbone="moved")


def test_a_bases_own_code_runs_only_with_trust(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = Path(shutil.copytree(tiny_base("bert"), "base"))
    (base / "own.py").write_text(
        "from transformers import BertConfig, BertForSequenceClassification\n"
        "open('ran', 'w').close()\n"
        "class Config(BertConfig):\n    model_type = 'own'\n"
        "class Model(BertForSequenceClassification):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    config = json.loads((base / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (base / "config.json").write_text(json.dumps(config))
    options = options_for("bert", tune="lora", steps=1, backbone="base", out="m.pt")
    with pytest.raises(InputError, match="--trust"):
        dpaudit.train(**options)
    assert not Path("ran").exists()
    dpaudit.train(**options, trust=True)
    with pytest.raises(InputError, match="--trust"):
        dpaudit.load_model("m.pt")


def test_a_run_resumes_and_workers_are_not_sent_the_base():
    options = options_for("bert", tune="lora", steps=3)
    plan = plan_of(**options)

    def interrupt(loop):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(plan, saving=SaveOptions(out="m.pt", save_every=0), watch=interrupt)
    resumed, steps = plan_of(**options), []
    fit(resumed, saving=SaveOptions(out="m.pt", resume=True), watch=lambda loop: steps.append(loop.steps_taken))
    assert steps == [2, 3]
    message = pickle.dumps(resumed.model)
    assert resumed.model.net.transformer.get_input_embeddings().weight[5].numpy().tobytes() not in message
    assert pickle.loads(message).digest() == resumed.model.digest()


def test_a_twin_of_a_whole_model_begins_from_the_base():
    plan = plan_of(**options_for("bert", tune="all", steps=1))
    first = plan.model.digest()
    fit(plan)
    template = Template.of(plan, None, None, "")
    assert (plan.public_weights, template.plan.model) == (None, None)
    assert template.derive(lambda plan: plan.twin(seed=1)).plan.model.digest() == first != plan.model.digest()


@pytest.mark.parametrize(
    ("name", "sizes"), [("test_vit", {"img_size": 32, "depth": 1}), ("test_resnet", {"channels": (8, 8, 8, 8)})]
)
def test_lora_on_a_timm_backbone(name, sizes):
    import timm

    network = timm.create_model(name, **sizes).eval()
    timm.models._hub.save_for_hf(network, "timm", model_args=sizes, safe_serialization=True)
    config = json.loads(Path("timm/config.json").read_text())
    config["pretrained_cfg"]["input_size"] = [3, 32, 32]
    Path("timm/config.json").write_text(json.dumps(config))
    result = dpaudit.train(**options_for("vit", backbone="timm", tune="lora", steps=2, out="m.pt"))
    assert result.engine == "fast"
    x = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(dpaudit.load_model("m.pt")(x), result.model(x))
    adapted = result.model.net.transformer
    with adapted.disable_adapter():
        pixels = torch.rand(2, 3, 32, 32)
        torch.testing.assert_close(adapted.timm_model.forward_features(pixels), network.forward_features(pixels))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bert", {"rank": 4}, "needs --tune lora"),
        ("bert", {"tune": "all", "rank": 4}, "cannot go with --tune all"),
        ("bert", {"tune": "lora", "arch": "mlp"}, "--arch cannot go"),
        ("bert", {"tune": "lora", "backbone": "."}, "no config.json"),
        ("vit", {"tune": "head"}, "Use --tune lora"),
        ("vit", {"backbone_size": 32}, "--backbone-size"),
    ],
)
def test_bad_options(family, options, message):
    with pytest.raises(InputError, match=message):
        plan_of(**options_for(family, **options))


def test_a_stored_adapter_keeps_its_scores():
    """Its base is the default text encoder, at the revision that the file names."""
    stored = json.loads((FIXTURES / "text/lora.json").read_text())
    logits = dpaudit.load_model(FIXTURES / "text/lora.safetensors")(pd.DataFrame({"text": stored["texts"]}))
    assert logits.detach().numpy() == pytest.approx(np.array(stored["logits"]), abs=1e-4)


def test_a_log_shows_the_step_the_epsilon_and_the_time_left(cli, monkeypatch):
    clock = itertools.count(0, 20)
    monkeypatch.setattr("dpaudit.cli.display.time", SimpleNamespace(monotonic=lambda: next(clock)))
    log = cli.run(f"train {flags_for('bert')} --tune lora --steps 4 --out m.pt").err
    assert re.search(r"step 2 of 4, ε ≤ [\d.]+, 0:00:40 left", log)


@pytest.mark.parametrize("tune", ["lora", "all"])
def test_berts_pooler_passes_the_first_token_on(tune):
    pooler = plan_of(**options_for("bert", tune=tune)).model.net.transformer.bert.pooler
    states = torch.randn(2, 3, len(pooler.dense.weight))
    torch.testing.assert_close(pooler(states), states[:, 0].tanh())
