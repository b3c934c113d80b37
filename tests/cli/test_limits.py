"""Inputs past the limits are refused in a process whose memory and processor time are capped."""

import gzip
import io
import json
import os
import resource
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import FIXTURES


def aliases():
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x, x]"] + [
        f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12)
    ]
    Path("c.yaml").write_text("\n".join(lines))
    return "train --config c.yaml", "aliases"


def nesting():
    Path("c.yaml").write_text("a: " + "[" * 100_000)
    return "train --config c.yaml", "nest"


def long_config():
    Path("c.yaml").write_text("".join(f"key{i}: 1\n" for i in range(40_000)))
    return "train --config c.yaml", "39,995 more problems"


def wide_table():
    rows = [[f"c{i}" for i in range(30_000)] + ["y"]] + [[f"{i}.5"] * 30_000 + [str(i % 2)] for i in range(20)]
    Path("t.csv").write_text("\n".join(map(",".join, rows)))
    return "train --data t.csv --label y", "the limit is 50,000"


def attack_steps():
    return "audit --attack-steps 1000000000", "for --attack-steps"


def declared_array():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)})
    with zipfile.ZipFile("d.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    return "train --data d.npz", "declares over"


def declared_idx():
    Path("idx").mkdir()
    Path("idx/train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2**31, 2**31, 2**31))
    Path("idx/train-labels-idx1-ubyte").write_bytes(b"")
    return "train --data idx", "declares the shape"


def declared_image():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    Path("images/a").mkdir(parents=True)
    head = chunk(b"IHDR", struct.pack(">2I5B", 100_000, 100_000, 8, 2, 0, 0, 0))
    Path("images/a/big.png").write_bytes(b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", b"") + chunk(b"IEND", b""))
    return "train --data images", "big.png"


def unpacked_size():
    Path("t.csv.gz").write_bytes(gzip.compress(b"0" * 2**24) * 300)
    return "train --data t.csv.gz --label y", "limit"


def categories():
    Path("t.csv").write_text("c,y\n" + "".join(f"c{i},{i % 2}\n" for i in range(50_000)))
    return "train --data t.csv --label y --categorical c --preprocessing data", "the limit is 1,000"


def groups():
    categories()
    return "disparity --predictions t.csv --label y --prediction y --group c", "the limit is 5,000"


def architecture():
    content = torch.load(FIXTURES / "format-1.pt")
    header = json.loads(content["dpaudit"])
    header["model"]["width"] = 10**6
    torch.save(content | {"dpaudit": json.dumps(header)}, "m.pt")
    return "disparity m.pt", "the limit is 300,000,000"


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**29, 3 * 2**29))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@pytest.mark.parametrize(
    "make",
    [
        *(aliases, nesting, long_config, wide_table, attack_steps),
        *(declared_array, declared_idx, declared_image, unpacked_size, categories, groups, architecture),
    ],
)
@pytest.mark.slow
def test_refused_within_the_caps(make):
    command, message = make()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    arguments = [sys.executable, "-m", "dpaudit", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=capped, env=environment)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert message in done.stderr


def test_too_many_intersections_are_left_out_with_a_warning(cli):
    Path("t.csv").write_text("a,b,y\n" + "".join(f"a{i % 100},b{i % 99},{i % 2}\n" for i in range(2000)))
    result = cli.json("disparity --predictions t.csv --label y --prediction y --group a --group b")
    assert len(result["by_group"]) == 199
    assert "9,900 combinations" in result["warnings"][0]
