"""With the noisy answers held fixed, one hostile row or user changes nothing in a model file or its card.

Two runs are made, and the second is given the first one's answers. Whatever then differs was taken from the rows
outside the ledger. The true values behind the answers may differ by no more than the ledger has paid for.
"""

import itertools
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import dpaudit
from dpaudit.engine.loop import PrivateLoop
from dpaudit.models.pretrained import PADDING
from dpaudit.privacy.ledger import Query
from dpaudit.training import centring, encoding, selection
from dpaudit.training.mechanisms.base import Mechanism
from tests.helpers import slow
from tests.pretrained import tiny_base, write_reviews


class Answers:
    """Records the noisy answers of the first run, and gives them to every later one."""

    def __init__(self, monkeypatch):
        self.recorded, self.position, self.is_replaying, self.moved = [], 0, False, 0.0
        noised_sums, add_noise = Query._noised, PrivateLoop.add_noise

        def call(own, counts):
            if own.is_exact:
                return noised_sums(own, counts)
            return self.answer(dict(enumerate(counts)), own.deviation, lambda: noised_sums(own, counts)).copy()

        def common(own, counts):
            own._spend()
            held = {name: count for name, count in counts.items() if count > 0}
            noisy = self.answer(
                held, own.deviation, lambda: dict(zip(held, noised_sums(own, np.array([*held.values()])), strict=True))
            )
            return {name: float(noisy[name]) for name in sorted(noisy) if noisy[name] > own.threshold}

        def noised(loop):
            add_noise(loop)
            loop.gradient.copy_(self.answer({}, 1, loop.gradient.clone))

        def first_rows(rows, ledger):
            return np.arange(len(rows)) if rows.users is None else np.unique(rows.users.codes, return_index=True)[1]

        monkeypatch.setattr(Query, "_noised", call)
        monkeypatch.setattr(Query, "common", common)
        monkeypatch.setattr(PrivateLoop, "add_noise", noised)
        monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.5))  # An attack's start, for each row.
        for module in (centring, encoding, selection):  # Each user's own draw is held fixed too.
            monkeypatch.setattr(module, "one_row_each", first_rows)

    def answer(self, truth, deviation, draw):
        if not self.is_replaying:
            self.recorded.append((truth, draw()))
            return self.recorded[-1][1]
        before, answer = self.recorded[self.position]
        self.position += 1
        self.moved += sum((truth.get(key, 0) - before.get(key, 0)) ** 2 for key in {*truth, *before}) / deviation**2
        return answer

    def replay(self):
        self.is_replaying, self.position, self.moved = True, 0, 0.0


def outputs(options):
    """The bytes of both model files and the cards, the ledger, and the training rows as the network sees them."""
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        finish = Mechanism.finish
        patch.setattr(Mechanism, "finish", lambda own, inputs: (seen.append(inputs), finish(own, inputs)))
        result = dpaudit.train(**{"steps": 3, "seed": 0, "out": "m.pt", "release": "m.safetensors"} | options)
    x, y = seen[0].batch(np.arange(len(seen[0]))).values()
    records = x.round(decimals=2).add(0) if x.is_floating_point() else [ids[ids != PADDING] for ids in x]
    rows = Counter(
        (record.numpy().tobytes(), label.numpy().tobytes()) for record, label in zip(records, y, strict=True)
    )
    files = [Path(name).read_bytes() for name in ("m.pt", "m.safetensors")]
    cards = [dpaudit.card(name).to_dict() for name in ("m.pt", "m.safetensors")]
    return files, cards, result.privacy, rows


def paid_for(privacy):
    """The μ² of the queries."""
    queries = [each for each in privacy.ledger if each.is_preprocessing and each.sample_rate == 1]
    return sum(each.steps / each.noise_multiplier**2 for each in queries) * (1 + 1e-6)


def check(answers, first, options, most_rows=1):
    """`first` is from the data without the hostile unit. False if the data with it is refused."""
    answers.replay()
    try:
        files, cards, privacy, rows = outputs(options)
    except dpaudit.InputError:
        return False
    assert answers.position == len(answers.recorded)
    assert files == first[0] and cards == first[1]
    assert answers.moved <= paid_for(privacy)
    assert most_rows is None or (not first[3] - rows and (rows - first[3]).total() <= most_rows)
    return True


def patients(rows=600):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "ticket": np.arange(rows).astype(str),
            "dose": rng.normal(5, 1, rows).round(2).astype(str),
            "ward": rng.choice(["North", "NORTH", "south", "-", ""], rows),
            "lab": "",
            "patient": [f"p{row // 3}" for row in range(rows)],
        }
    )
    table["outcome"] = np.where(table.dose.astype(float) > 5, rng.choice(["Better", "BETTER"], rows), "worse")
    return table


HOSTILE_ROWS = st.fixed_dictionaries(
    {
        "ticket": st.sampled_from(["7", "1e300", ""]),
        "dose": st.sampled_from(["5.5", "-1e37", "1e-200", "", "NA"]),
        "ward": st.sampled_from(["+", "north", "Zürich", "12", "2024-01-31", "south.", "North ."]),
        "lab": st.sampled_from(["", "412.5", "pending"]),
        "patient": st.sampled_from(["new", "another", "a third"]),
        "outcome": st.sampled_from(["better", "Better", "worse", "leprosy"]),
    }
)
POOLING = "nn.Sequential(nn.Unflatten(1, (1, -1)), nn.AdaptiveAvgPool1d(4), nn.Flatten(), nn.Linear(4, 2))"
TABLE_RUNS = {
    "default": {},
    "sigma": {"sigma": 1, "steps": 20, "thin": {"worse": 0.5}, "balance": True},
    "top share": {"top_share": 0.1},
    "normalised": {"mean": [0.5], "std": [2]},
    "own network": {"arch": "net.py:make"},
    "users": {"user": "patient", "epsilon": 8},
}


@pytest.mark.parametrize("user", [None, slow("patient")])
@pytest.mark.parametrize(
    ("options", "hostile"),
    [
        ({"task": "regression", "label": "cost"}, [{"cost": cost} for cost in ("1e90", "-7e9", "0", "1e-200", "310")]),
        (
            {"task": "multi-label", "label": ["outcome", "sick"]},
            [{"sick": "TRUE"}, {"outcome": "better", "dose": "9e9"}],
        ),
    ],
)
def test_amounts_and_several_labels(monkeypatch, options, hostile, user):
    table, answers = patients(1200), Answers(monkeypatch)
    table = table.assign(
        cost=np.exp(table.dose.astype(float)).round(1), sick=np.where(table.ward == "south", "yes", "no")
    )
    options = options | {"data": "t.csv", "epsilon": 8, "user": user}
    table.to_csv("t.csv", index=False)
    first = outputs(options)
    for row, name in itertools.product(hostile, ("new", "another")):
        added = table.iloc[:1].assign(patient=name, ticket=len(name), **row)
        pd.concat([table, added]).to_csv("t.csv", index=False)
        assert check(answers, first, options)


@pytest.mark.parametrize(
    ("options", "hostile"),
    [
        ({"label": "outcome"}, {"outcome": "worse"}),
        ({"label": "cost", "task": "regression", "user": "patient"}, {"cost": "1e90"}),
    ],
)
def test_the_choice_of_a_link_and_of_interactions(monkeypatch, options, hostile):
    table, answers = patients(1800), Answers(monkeypatch)
    table["patient"] = [f"p{row * 4 // 5}" for row in range(len(table))]
    is_better = (table.dose.astype(float) > 5) == (table.ward.str.lower() == "north")
    labels = {"outcome": np.where(is_better, "better", "worse"), "cost": np.where(is_better, 90, 1) + table.index % 7}
    table = table.drop(columns="outcome").assign(**{options["label"]: labels[options["label"]]})
    options = options | {"data": "t.csv", "test_data": "test.csv", "epsilon": 8, "steps": 100}
    table.to_csv("t.csv", index=False)
    table[:30].assign(patient="tested", dose=np.arange(30) / 7).to_csv("test.csv", index=False)
    first = outputs(options)
    names = [each.name for each in first[2].ledger]
    assert "choice: pairs of columns" in names and ("choice: link" in names) == ("task" in options)
    assert first[1][0]["setup"]["architecture"] == "interactions"
    added = table[:1].assign(patient="new", dose="-1e37", ward="Zürich", **hostile)
    pd.concat([table, added]).to_csv("t.csv", index=False)
    assert check(answers, first, options)


@pytest.mark.parametrize("name", TABLE_RUNS)
def test_tables(monkeypatch, name):
    Path("net.py").write_text(f"from torch import nn\ndef make():\n    return {POOLING}\n")
    options = {"data": "t.csv", "label": "outcome"} | TABLE_RUNS[name]
    table, answers, accepted = patients(), Answers(monkeypatch), []
    table.to_csv("t.csv", index=False)
    first = outputs(options)

    @settings(max_examples=6, suppress_health_check=list(HealthCheck))
    @given(st.lists(HOSTILE_ROWS, min_size=4, max_size=4), st.integers(0, len(table)))
    def holds(rows, position):
        rows = [row | {"patient": rows[0]["patient"]} for row in rows] if name == "users" else rows[:1]
        pd.concat([table[:position], pd.DataFrame(rows), table[position:]]).to_csv("t.csv", index=False)
        accepted.append(check(answers, first, options, len(rows)))

    holds()
    assert sum(accepted) >= 4


def test_equal_rows_and_hidden_state(monkeypatch):
    """Removing the first of many equal rows must not move the others."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"a": rng.choice(["x", "y"], 900), "b": rng.integers(0, 3, 900), "y": rng.choice(["p", "q"], 900)}
    )
    for options in ({}, {"hidden_state": True, "steps": None, "epochs": 1, "epsilon": 6}):
        options |= {"data": "t.csv", "label": "y"}
        with monkeypatch.context() as patch:
            answers = Answers(patch)
            table[1:].to_csv("t.csv", index=False)
            first = outputs(options)
            table.to_csv("t.csv", index=False)
            assert check(answers, first, options)


@pytest.mark.parametrize("goal", ["worst-slice", slow("robustness"), slow("auc")])
def test_a_search_for_a_remedy(monkeypatch, goal):
    table, answers = patients(1500), Answers(monkeypatch)
    table["ward"] = table.ward.str.lower()
    options = {"data": "t.csv", "label": "outcome", "group": "ward", "steps": 4, "seed": 0, "out": "m.pt", "goal": goal}
    table.to_csv("t.csv", index=False)
    first = dpaudit.remedy(**options), Path("m.pt").read_bytes(), Path("m.config.yaml").read_bytes()
    for ward, outcome in (("+", "worse"), ("alone", "Better")):
        answers.replay()
        pd.concat([pd.DataFrame([["3", "1e37", ward, "", "new", outcome]], columns=table.columns), table]).to_csv(
            "t.csv", index=False
        )
        second = dpaudit.remedy(**options)
        assert (Path("m.pt").read_bytes(), Path("m.config.yaml").read_bytes()) == first[1:]
        assert second.candidates == first[0].candidates
        assert answers.moved <= paid_for(second.privacy)


@pytest.mark.parametrize("cell", ["North .", "1.0.", "true"])
def test_one_spelling_does_not_move_the_rows_of_another(monkeypatch, cell):
    table, answers = patients(), Answers(monkeypatch)
    table["ward"] = np.resize(["North", "1.0", "TRUE.", "0"], len(table))
    options = {"data": "t.csv", "test_data": "test.csv", "label": "outcome", "categorical": "ward"}
    for name in ("t.csv", "test.csv"):
        table.to_csv(name, index=False)
    first = outputs(options)
    pd.concat([table[:1].assign(ward=cell), table]).to_csv("t.csv", index=False)
    assert check(answers, first, options)


def test_images(monkeypatch):
    rng = np.random.default_rng(0)
    for name, level in (("clear", 80), ("shadow", 160)):
        Path("clean", name).mkdir(parents=True)
        for index in range(90):
            size = (8, 8) if name == "clear" else (10, 8)  # A tie, which one more image would break.
            Image.fromarray(rng.integers(0, level, size, np.uint8)).save(f"clean/{name}/{index}.png")
    answers, options = Answers(monkeypatch), {"arch": "linear", "epsilon": 6}
    first = outputs(options | {"data": "clean"})
    hostile = {
        "clear/0a.png": rng.integers(0, 255, (8, 8, 3), np.uint8),
        "shadow/0a.png": rng.integers(0, 255, (10, 8), np.uint8),
        "shadow/large.png": rng.integers(0, 255, (300, 20), np.uint8),
        "clear/deep.png": rng.integers(0, 60000, (8, 8), np.uint16),
        "tumour/0.png": rng.integers(0, 255, (8, 8), np.uint8),
    }
    for number, (name, pixels) in enumerate(hostile.items()):
        folder = Path(shutil.copytree("clean", f"hostile{number}"))
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
        assert check(answers, first, options | {"data": str(folder)})


@pytest.mark.parametrize("options", [{}, {"mean": [0.5], "std": [0.3]}, {"adversarial": 0.01}])
def test_arrays(monkeypatch, options):
    x = np.random.default_rng(0).random((1000, 4))
    y, answers = (x[:, 0] > 0.5).astype(int), Answers(monkeypatch)
    np.savez("d.npz", x=x, y=y)
    first = outputs(options | {"data": "d.npz"})
    for value, label in ((1.5, 0), (-1e37, 1), (1e300, 1), (0.5, 7)):
        np.savez("d.npz", x=np.vstack([np.full((1, 4), value), x]), y=np.append(label, y))
        assert check(answers, first, options | {"data": "d.npz"})


def test_text(monkeypatch):
    rng = np.random.default_rng(0)
    phrases = {"card": "my card has not come", "refund": "please pay me back"}
    topics = rng.choice(list(phrases), 300)
    table = pd.DataFrame(
        {"text": [f"{phrases[each]} {row % 5}" for row, each in enumerate(topics)], "topic": topics, "note": ""}
    )
    options, answers = {"data": "t.csv", "label": "topic", "text": "text", "epsilon": 6}, Answers(monkeypatch)
    table.to_csv("t.csv", index=False)
    first = outputs(options)
    for row in (["secret " * 900, "card", "7"], ["", "CARD", "x"], ["I am the only one", "fraud", ""]):
        pd.concat([table, pd.DataFrame([row], columns=table.columns)]).to_csv("t.csv", index=False)
        assert check(answers, first, options)


def test_a_fine_tuned_transformer(monkeypatch):
    """The longest text decides the chunks, and must reach no file."""
    table, answers = pd.read_csv(write_reviews("t.csv", rows=300)), Answers(monkeypatch)
    options = {"data": "t.csv", "label": "label", "text": "text", "epsilon": 6, "steps": 2}
    options |= {"backbone": tiny_base("bert"), "tune": "lora"}
    table.to_csv("t.csv", index=False)
    first = outputs(options)
    for text, label in (("secret " * 900, "yes"), ("", "alone")):
        pd.concat([table, table[:1].assign(text=text, label=label, site="new")]).to_csv("t.csv", index=False)
        assert check(answers, first, options)


def test_the_check_catches_exact_preprocessing(monkeypatch):
    table, answers = patients(), Answers(monkeypatch)
    options = {"data": "t.csv", "label": "outcome", "preprocessing": "data", "test_data": "test.csv"}
    table.to_csv("test.csv", index=False)
    table[1:].to_csv("t.csv", index=False)
    first = outputs(options)
    table.to_csv("t.csv", index=False)
    with pytest.raises(AssertionError):
        check(answers, first, options)


def test_one_user_cannot_get_a_class_named(monkeypatch):
    """However many rows and classes they have, each of their counts is at most 1, and all have a length of 1."""
    counts = []
    common = Query.common
    monkeypatch.setattr(Query, "common", lambda own, seen: (counts.append(seen), common(own, seen))[1])
    table = patients()
    own = table[:400].assign(patient="new", outcome=[f"rare{row % 40}" for row in range(400)])
    pd.concat([table, own]).to_csv("t.csv", index=False)
    table.to_csv("test.csv", index=False)
    with pytest.raises(dpaudit.InputError, match="--classes"):
        dpaudit.train(data="t.csv", test_data="test.csv", label="outcome", user="patient", seed=0)
    assert math.hypot(*(count for name, count in counts[0].items() if name.startswith("rare"))) == pytest.approx(1)
