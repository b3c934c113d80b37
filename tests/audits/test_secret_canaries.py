"""`canary` on fine-tuned transformers: secrets in a language model, and the usual canaries in a classifier."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dpaudit
from dpaudit.audits import canary
from dpaudit.audits.secret_canaries import Recall, Secrets, calibrated_scores, make_secrets, recall
from dpaudit.engine.loop import PrivateLoop
from dpaudit.engine.mechanism import FlatClipping
from dpaudit.models.pretrained import Tokenise
from tests.pretrained import VOCABULARY, tiny_base, write_reviews

WORDS = ["".join(letters) for letters in itertools.product("bdfgklmn", "aeiou", "prstvz", "aeo")]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tiny GPT-2 with enough words for each canary to have its own."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder, vocabulary = tmp_path_factory.mktemp("base"), [*VOCABULARY, *WORDS]
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    marks = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **marks).save_pretrained(folder)
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.15}
    config = transformers.GPT2Config(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=2, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def options(base):
    data = write_reviews(rows=24)
    run = {"records": 20, "batch_size": 20, "steps": 2, "lr": 0.02, "momentum": 0.9, "average": 0, "seed": 0}
    return {"data": data, "text": "text", "task": "next-token", "backbone": base, "canaries": 240, **run}


def flags(options):
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())


@pytest.fixture
def plans(monkeypatch):
    """The plans that `canary` has trained."""
    seen, fit = [], canary.fit
    monkeypatch.setattr(canary, "fit", lambda plan, *others, **named: (seen.append(plan), fit(plan, *others, **named)))
    return seen


def test_without_privacy_the_leak_is_caught_and_no_model_is_kept(cli, options, plans):
    outcome = cli.run(
        f"canary {flags(options | {'steps': 50, 'lr': 0.01})} --no-privacy --report r.json --report r.html"
    )
    result = json.loads(Path("r.json").read_text())
    secrets, said = result["secrets"], " ".join(outcome.out.split())
    assert (outcome.code, result["verdict"], secrets["detected"]) == (0, "no claim", True)
    assert result["epsilon_lower_bound"] > 2
    assert secrets["detection"]["ci"][0] > 0.9 and secrets["detection"]["tpr_ci"]["0.01"][1] > 0.9
    assert secrets["planted_extracted"] > secrets["planted"] / 5 and secrets["not_planted_extracted"] <= 2
    assert "The model leaks which secrets" in said and "A failed attack is no evidence of privacy" in said
    assert {path.name for path in Path().rglob("*") if path.is_file()} == {"reviews.csv", "r.json", "r.html"}

    # The same secrets again, against transformers' own decoding and loss.
    model = plans[0].model
    made = make_secrets(model, 240, canary.Randomness(0).generator())
    found, x = recall(model, made, CPU), torch.tensor(made.ids)
    assert found.is_extracted.sum() == secrets["planted_extracted"] + secrets["not_planted_extracted"]
    transformer = model.net.transformer
    decoded = transformer.generate(input_ids=x[:, :2], do_sample=False, max_new_tokens=1, pad_token_id=1)
    assert (decoded == x).all(1).tolist() == found.is_extracted.tolist()
    assert transformer(input_ids=x, labels=x).loss.item() == pytest.approx(found.losses.mean() / 2, rel=1e-4)


@pytest.mark.parametrize("unit", [{}, {"user": "author", "records": 8, "batch_size": 8}], ids=["record", "user"])
def test_a_sound_run_passes_and_one_without_noise_is_refuted(options, unit, plans, monkeypatch):
    options |= unit | {"epsilon": 1, "steps": 8, "tune": "all"}
    sound = dpaudit.canary(**options)
    assert (sound.verdict, sound.exit_code, sound.secrets.planted_extracted <= 2) == ("not refuted", 0, True)

    # Each planted secret is one unit, and the noise is that of the claim.
    rows, mechanism = plans[0].rows, plans[0].mechanism
    assert mechanism.unit == sound.privacy.unit == ("user" if unit else "record")
    assert mechanism.entry() in sound.privacy.ledger
    real = rows.take(np.arange(len(rows) - sound.secrets.planted))
    assert mechanism.count_units(rows) == mechanism.count_units(real) + sound.secrets.planted

    monkeypatch.setattr(PrivateLoop, "add_noise", lambda loop: None)
    broken = dpaudit.canary(**options)
    assert (broken.verdict, broken.exit_code) == ("refuted", 1) and broken.epsilon_lower_bound > 1


def test_the_secrets_and_their_scores_know_neither_the_rows_nor_the_coins(options, monkeypatch):
    seen = []
    monkeypatch.setattr(canary, "_fit_with_canaries", lambda plan, rows, included: seen.append(rows.hashes()))
    first = dpaudit.canary(**options, epsilon=1)
    write_reviews(rows=30, seed=1)
    dpaudit.canary(**options, epsilon=1)
    assert np.array_equal(*seen) and len(set(seen[0])) == 240
    assert not first.secrets.detected


def test_a_score_is_free_of_the_loss_before_training():
    rng = np.random.default_rng(0)
    before, gain = rng.normal(30, 5, 400), rng.normal(size=400)
    secrets = Secrets([], [], [[0, 1, 2]] * 400, np.full(400, 2))
    scores = calibrated_scores(secrets, Recall(before, None), Recall(10 + 0.3 * before - gain, None))
    assert np.corrcoef(scores, gain)[0, 1] > 0.99


def reader(merges, most_tokens=64):
    """A model with only the step that tokenises, by a byte-level tokenizer like GPT-2's."""
    import transformers
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    learner = ByteLevelBPETokenizer()
    texts = [f"{word} {word}" for word in WORDS]
    learner.train_from_iterator(texts, 257 + merges, min_frequency=1, show_progress=False, special_tokens=["<|end|>"])
    pieces = Tokenizer.from_str(learner.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<|end|>")
    network = SimpleNamespace(tokenizer=tokenizer, purpose="next-token", spec=SimpleNamespace(most_tokens=most_tokens))
    return SimpleNamespace(steps=[Tokenise(network)])


@pytest.mark.parametrize("merges", [0, 2000], ids=["letters", "words"])
def test_a_text_tokenises_back_to_its_prefix_and_its_secret(merges):
    model = reader(merges)
    secrets, tokenizer = make_secrets(model, 50, np.random.default_rng(0)), model.steps[0].tokenizer
    assert len(set(secrets.texts)) == 50
    for prefix, text, ids, start in zip(*secrets, strict=True):
        assert (tokenizer.decode(ids[1:start]), tokenizer.decode(ids[1:])) == (prefix, text)
    assert not merges or set(map(len, secrets.ids)) == {3}


def test_what_cannot_be_audited_is_refused(options):
    with pytest.raises(dpaudit.InputError, match="cuts them short"):
        make_secrets(reader(0, most_tokens=3), 50, np.random.default_rng(0))
    with pytest.raises(dpaudit.InputError, match="Only a language model's secrets"):
        dpaudit.canary(**options, user="author", canary_kind="gradient")


def tuned(kind):
    if kind == "vit":
        x = np.random.default_rng(0).integers(256, size=(120, 3, 8, 8), dtype=np.uint8)
        return {"x": x[:60], "y": np.arange(60) % 2, "test": (x[60:], np.arange(60) % 2), "backbone": tiny_base("vit")}
    data = {"data": write_reviews(rows=60), "test_data": write_reviews("test.csv", 60, 1), "text": "text"}
    if kind == "gpt2":
        return data | {"task": "next-token", "backbone": tiny_base("gpt2")}
    return data | {"label": "label", "drop": ["stars", "site", "author"], "backbone": tiny_base("bert")}


@pytest.mark.parametrize("kind", ["bert", "vit", "gpt2"])
@pytest.mark.slow
def test_the_usual_canaries_work_in_a_tuned_transformer(kind, monkeypatch):
    options = tuned(kind) | {"tune": "lora", "epsilon": 3, "records": 60, "steps": 2, "batch_size": 48, "seed": 0}
    assert dpaudit.canary(**options, canary_kind="input", canaries=50).verdict == "not refuted"
    options |= {"canary_kind": "gradient", "canaries": 600}
    sound = dpaudit.canary(**options)
    assert sound.verdict == "not refuted" and sound.epsilon_lower_bound > 0.1 and sound.secrets is None
    monkeypatch.setattr(FlatClipping, "__call__", lambda self, norms: torch.ones_like(norms))
    assert dpaudit.canary(**options).verdict == "refuted"
