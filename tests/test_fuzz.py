"""Whatever the parsers are fed, they give a value or an InputError."""

import contextlib
import copy
import json
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from dpaudit.config.settings import Settings, build_settings
from dpaudit.data.builtin import parse_idx
from dpaudit.errors import InputError
from dpaudit.gate.policy_file import read_policy
from dpaudit.gate.rules import RULES
from tests.helpers import FIXTURES, dataset_of, slow

fuzz = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
CELLS = [
    "y",
    "g",
    "a",
    "0",
    "1",
    "1.5",
    "1,5",
    "1.234",
    "-",
    "",
    " ",
    "NA",
    "1e999",
    "é",
    '"',
    '"a"',
    "#",
    "²",
    "\0",
    "sep=;",
]
WORDS = st.sampled_from(
    [*CELLS, "1/0", "8/255", "5%", "nan", "[]", "{}", "[1, [2]]", "{a: 1}", "a=b", "*x", "&x", "9" * 5000, "~u"]
)


@fuzz
@given(st.lists(st.integers(0, 2**32 - 1) | st.integers(0, 3), max_size=4), st.binary(max_size=12))
@example([1, 2, 2], b"abcd")
def test_idx(shape, body):
    with contextlib.suppress(InputError):
        array = parse_idx(struct.pack(f">I{len(shape)}I", 0x803, *shape) + body, "f", 3)
        assert array.ndim == 3
        assert body.endswith(array.tobytes()) or len(shape) == 4


@fuzz
@given(
    st.lists(st.lists(st.sampled_from(CELLS), min_size=2, max_size=4), max_size=12),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-16", "utf-8-sig"]),
    st.booleans(),
)
def test_tables(rows, separator, encoding, has_header):
    rows = [["y", "g", "x"], *(["01"[i % 2], "a", str(i / 2)] for i in range(6))] * has_header + rows
    Path("t.csv").write_bytes("\n".join(map(separator.join, rows)).encode(encoding))
    with contextlib.suppress(InputError):
        dataset = dataset_of({"data": "t.csv", "label": "y", "group": "g"})
        assert 0 < len(dataset.train) + len(dataset.test) < len(rows)


@fuzz
@given(st.sampled_from(sorted(Settings.model_fields)), WORDS | st.text(max_size=8), st.booleans())
def test_options(name, value, in_config):
    Path("c.yaml").write_text(f"{name}: {value}", errors="replace")
    with contextlib.suppress(InputError):
        found = build_settings({}, "c.yaml") if in_config else build_settings({name: value})
        assert json.dumps(found.model_dump(), allow_nan=False)


@fuzz
@given(st.sampled_from(sorted(RULES)), WORDS | st.text(max_size=8))
def test_policies(rule, value):
    Path("p.yaml").write_text(f"{rule}: {value}", errors="replace")
    with contextlib.suppress(InputError):
        assert 0 <= read_policy("p.yaml").limits[rule] < float("inf")


def leaves(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path] * bool(path) + [leaf for key, child in children for leaf in leaves(child, (*path, key))]


@pytest.mark.parametrize("value", [None, -1, slow(10**12), slow("x"), slow([])], ids=repr)
def test_every_field_of_a_checkpoints_header(cli, value):
    Path("table.csv").write_bytes((FIXTURES / "table.csv").read_bytes())
    content = torch.load(FIXTURES / "format-1.pt")
    original, crashes = json.loads(content["dpaudit"]), []
    for path in leaves(original):
        header = target = copy.deepcopy(original)
        for key in path[:-1]:
            target = target[key]
        target[path[-1]] = value
        torch.save(content | {"dpaudit": json.dumps(header)}, "m.pt")
        outcome = cli.run("disparity m.pt")
        if outcome.code not in (0, 2):
            crashes.append((path, outcome.err.splitlines()[-1]))
    assert crashes == []
