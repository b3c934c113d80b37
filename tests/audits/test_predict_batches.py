"""`predict` in batches: the whole file decides how it is read, what is refused, and which rows are positive."""

import csv
import gzip
import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dpaudit
from dpaudit.audits.effects import effects_of
from dpaudit.config.run import DataConfig
from dpaudit.data import table_batches
from dpaudit.data.dataset import Decision
from dpaudit.data.table_files import read_table
from dpaudit.data.unlabelled import rows_of_table
from dpaudit.privacy.statement import Privacy
from dpaudit.training.checkpoint import Stored, release_of
from tests.audits.test_effects import random_model, scores


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(table_batches, "_CELLS", 4 * 16)


def save(task="two classes", **changes):
    model = random_model("linear", task)
    model.spec = model.spec.replace(layout=model.spec.layout.replace(**changes))
    Path("m.safetensors").write_bytes(release_of(Stored(model, Privacy.unknown("it is made up"))))
    return model


@pytest.fixture
def new():
    rng = np.random.default_rng(0)
    columns = {"age": rng.integers(20, 80, 100), "job": rng.choice(["a", "b"], 100), "dose": rng.random(100).round(2)}
    frame = pd.DataFrame({"id": [f"T{index}" for index in range(100)]} | columns)
    frame.to_csv("new.csv", index=False)
    return frame


def zipped(text):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("new.csv", text)
    return content.getvalue()


ROWS = ["T;30;a;0,250\n"] * 60
FILES = {
    "a decimal comma that only late rows show": ["id;age;job;dose\n", *["T;30;a;1,000\n"] * 60, *ROWS],
    "titles, notes and a total": [
        "Report\n\n",
        "id;age;job;dose\n",
        *ROWS,
        "T\n;;;\nid;age;job;dose\n",
        *ROWS,
        "Total\n",
    ],
    "a lone cell that a later row explains": ["id;age;job;dose\n", "# 7;;;\n", *ROWS, "# 7;40;b;1\n", "Source: us\n"],
    "Excel's hint and DOS's end": ["sep=;\r\n", "id;age;job;dose\r\n", *ROWS, '"two\nlines"; 40; b;1\n\x1a'],
    "one late accent": ["id;age;job;dose\n", *ROWS, "café;40;b;1\n"],
}
FORMS = {
    "plain": str.encode,
    "cp1252": lambda text: text.encode("cp1252"),
    "utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "zip": zipped,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", FILES)
def test_batches_hold_what_the_whole_table_does(name, form):
    layout, content = save().spec.layout, FORMS[form]("".join(FILES[name]))
    Path("new.csv").write_bytes(content)
    spec = DataConfig(data="new.csv")
    with dpaudit.notices.collect() as expected:
        plain = gzip.decompress(content) if form == "utf-16" else content
        whole = read_table("new.csv", spec, layout.column_names, to_score=plain)
    with dpaudit.notices.collect() as warnings:
        tables = [table for table, _ in table_batches.read_batches(spec, layout)]
    assert len(tables) > 3 and [each for each in warnings if each.code != "rows-empty"] == expected
    assert np.concatenate([each.lines for each in tables]).tolist() == whole.lines.tolist()
    x = np.vstack([rows_of_table(each, spec, layout).x for each in tables])
    np.testing.assert_array_equal(x, rows_of_table(whole, spec, layout).x)
    assert np.nanmax(x[:, 2]) <= 1


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (b"T;40;b;0.5\n", "line 62: '0.5' in column 'dose' has another decimal mark"),
        (b"T;forty;b;1\n", "line 62: 'forty'"),
        (b"caf\xc3\xa9;40;b;1\ncaf\xe9;40;b;1\n", "line 63: this is not UTF-8"),
        (b"T;9000;b;1\n" * 200, "Of 260 rows, 200 have a number far outside"),
    ],
)
def test_a_late_fault_leaves_no_output(cli, end, words):
    save()
    Path("new.csv").write_bytes("".join(["id;age;job;dose\n", *ROWS]).encode() + end)
    for out in ("", "--out s.csv.gz", "--out s.parquet", "--top-share 0.5 --out s.csv"):
        assert words in cli.error(f"predict m.safetensors --data new.csv {out}")
    assert {each.name for each in Path().iterdir()} == {"m.safetensors", "new.csv"}


@pytest.mark.parametrize("task", ["two classes", "labels", "skewed"])
def test_batches_give_the_result_of_one_frame(cli, new, task):
    save(task)
    new.loc[:29, "age"], new.loc[::9, "job"] = None, "other"  # The first batch alone would be refused.
    expected = dpaudit.predict("m.safetensors", new.set_axis(range(1, 101)), out="whole.parquet", reasons=2)
    new.to_parquet("new.parquet")
    found = dpaudit.predict("m.safetensors", data="new.parquet", out="s.parquet.gz", reasons=2)
    assert (found.counts, found.mean, found.warnings) == (
        expected.counts,
        pytest.approx(expected.mean),
        expected.warnings,
    )
    assert [each.n for each in found.unusual.by_column] == [30, 12]
    assert found.unusual.by_column[0].first_rows == list(range(1, 21))
    whole = pd.read_parquet("whole.parquet")
    written = pd.read_parquet(io.BytesIO(gzip.decompress(Path("s.parquet.gz").read_bytes())))
    pd.testing.assert_frame_equal(written, whole, check_dtype=False, atol=1e-5)
    printed = cli.run("predict m.safetensors --data - --reasons 2", stdin=new.to_csv(index=False)).out
    read = pd.read_csv(io.StringIO(printed), dtype=whole.dtypes.to_dict())
    pd.testing.assert_frame_equal(read, whole, rtol=1e-4, atol=1e-5)


def test_a_threshold_goes_over_the_stored_one(cli, new):
    save(decision=Decision(positive=0, threshold=0.3))
    for options, name, threshold in (
        ("", "no", 0.3),
        ("--threshold 0.6", "no", 0.6),
        ("--threshold 0.4 --positive yes", "yes", 0.4),
    ):
        result = cli.json(f"predict m.safetensors --data new.csv {options}")
        own = np.array(result["probabilities"])[:, result["classes"].index(name)]
        assert [each == name for each in result["predictions"]] == (own >= threshold).tolist()
        assert (result["positive"], result["threshold"]) == ([name], [threshold])


@pytest.mark.parametrize(("task", "positive"), [("two classes", "yes"), ("two classes", "no"), ("labels", "0")])
@pytest.mark.parametrize("share", [0.001, 0.337, 0.999])
def test_exactly_the_top_share_is_positive(new, task, positive, share):
    save(task)
    new.assign(age=new.age // 30 * 30, dose=1).to_csv("new.csv", index=False)  # Most rows tie.
    result = dpaudit.predict("m.safetensors", data="new.csv", top_share=share, positive=positive)
    is_top = np.reshape(result.predictions, (100, -1)) == positive
    probabilities = np.array(result.probabilities)
    own = 1 - probabilities if task == "labels" else probabilities[:, [result.classes.index(positive)]]
    for label, (tops, values) in enumerate(zip(is_top.T, own.T, strict=True)):
        assert tops.sum() == round(100 * share)
        assert values[tops].min(initial=1) >= values[~tops].max(initial=0) - 1e-7  # Ranks are of float32.
        assert not tops.any() or result.threshold[label] == pytest.approx(values[tops].min())


def test_ties_do_not_go_by_the_order_of_the_file(new):
    save()
    new.assign(age=20, job="a", dose=0).to_csv("new.csv", index=False)
    runs = [dpaudit.predict("m.safetensors", data="new.csv", top_share=0.5).predictions for _ in range(2)]
    assert runs[0] == runs[1] and runs[0].count("yes") == 50 and 15 < runs[0][:50].count("yes") < 35


def test_what_cannot_be_decided_is_refused(cli, new):
    for task, words in (("amounts", "regression gives none"), ("three classes", "needs two classes")):
        save(task)
        for option in ("--threshold 0.3", "--top-share 0.1"):
            assert words in cli.error(f"predict m.safetensors --data new.csv {option}")


@pytest.mark.parametrize("task", ["two classes", "three classes", "amounts"])
def test_the_reasons_add_up_to_the_score_of_an_additive_model(cli, new, task):
    model = save(task)
    rows = list(csv.DictReader(io.StringIO(cli.run("predict m.safetensors --data new.csv --reasons 5").out)))
    found = np.array([[row[f"contribution_{rank}"] for rank in (1, 2, 3)] for row in rows], float)
    assert (np.diff(abs(found)) <= 0).all() and "reason_4" not in rows[0]
    x = np.column_stack([new.age, new.job.map({"a": 0, "b": 2}), new.dose]).astype(float)
    expected = scores(model, x, task)
    output = expected.argmax(1)
    np.testing.assert_allclose(np.array(effects_of(model).baseline)[output] + found.sum(1), expected.max(1), atol=2e-4)
    if task == "two classes":  # A dose of d adds (d - 1/2) times the rise from 0 to 1.
        rise = np.diff(scores(model, np.array([[20.0, 0, 0], [20, 0, 1]]))[:, 0])
        is_dose = np.array([[row[f"reason_{rank}"] == "dose" for rank in (1, 2, 3)] for row in rows])
        np.testing.assert_allclose(found[is_dose], (new.dose - 0.5) * rise, atol=1e-4)
