"""What else a model file may hold, and files that hold no PyTorch model."""

import argparse
import collections
import dataclasses
import datetime
import enum
import json
import pickle
import random
import types
import zipfile
from pathlib import Path, PureWindowsPath

import joblib
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from dpaudit.errors import InputError
from dpaudit.models.model_files import open_model_file

WEIGHTS = {"weight": torch.arange(6.0).view(2, 3)}


@dataclasses.dataclass
class Settings:
    lr: float = 0.1

    def __setstate__(self, state):
        raise AssertionError("A checkpoint's code must not run.")


class Mode(enum.Enum):
    FAST = 1


EXTRAS = {
    "scalars": [np.int16(3), np.uint32(3), np.complex64(1), np.str_("a"), np.datetime64("2024-01-01")],
    "names": [np.array(["no", "yes"]), np.array(["no", None], object)],
    "random states": [np.random.RandomState(0).get_state(), random.Random(0), np.random.default_rng(0)],
    "arguments": [argparse.Namespace(a=PureWindowsPath("a/b"), b=Path("c")), types.SimpleNamespace(a=range(3))],
    "history": [collections.defaultdict(list, loss=[0.5]), collections.deque([1], 5), frozenset("a")],
    "times": [datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC), datetime.timedelta(1)],
    "the script's own classes": [Settings(), Mode.FAST, torch.nn.CrossEntropyLoss()],
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_values_beside_the_weights_need_no_trust(extra):
    torch.save({"model_state_dict": WEIGHTS, "extra": EXTRAS[extra]}, "m.pt")
    torch.testing.assert_close(dict(open_model_file("m.pt", trust=False).weights), WEIGHTS)


def test_other_tensors_are_not_taken_for_a_pickled_modules_weights():
    net = torch.nn.Linear(3, 2)
    torch.save({"model": net, "weights": WEIGHTS}, "m.pt")
    with pytest.raises(InputError, match="--trust"):
        open_model_file("m.pt", trust=False)
    assert torch.equal(open_model_file("m.pt", trust=True).module.weight, net.weight)


def test_a_newer_pickle_protocol_is_no_damage():
    torch.save(WEIGHTS, "m.pt", pickle_protocol=4)
    with pytest.raises(InputError, match="--trust"):
        open_model_file("m.pt", trust=False)
    torch.testing.assert_close(dict(open_model_file("m.pt", trust=True).weights), WEIGHTS)


def test_the_format_from_before_archives_is_no_damage():
    torch.save({"model": WEIGHTS, "mode": Mode.FAST}, "m.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="--trust"):
        open_model_file("m.pt", trust=False)
    torch.testing.assert_close(dict(open_model_file("m.pt", trust=True).weights), WEIGHTS)


def archive(path, *names):
    with zipfile.ZipFile(path, "w") as file:
        for name in names:
            file.writestr(name, "")


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (lambda path: joblib.dump(LogisticRegression().fit([[0], [1]], [0, 1]), path), "scikit-learn"),
        (lambda path: joblib.dump(LogisticRegression(), path, compress=3), "joblib"),
        (lambda path: path.write_bytes(pickle.dumps(torch.nn.Linear(2, 2))), "pickle that torch.save did not"),
        (lambda path: path.write_bytes(b"\x08\x09\x12\x07pytorch\x1a\x062.14.1"), "ONNX"),
        (lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n"), "Keras"),
        (lambda path: archive(path, "config.json", "model.weights.h5"), "Keras"),
        (lambda path: path.write_text(json.dumps({"learner": {}})), "XGBoost"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ],
)
@pytest.mark.parametrize("trust", [False, True])
def test_other_formats_are_named_by_their_contents(write, named, trust):
    write(Path("m.pt"))
    with pytest.raises(InputError, match=named) as raised:
        open_model_file("m.pt", trust)
    assert "damaged" not in str(raised.value)


def test_torchscript_is_named_where_torch_cannot_load_it(monkeypatch):
    monkeypatch.delattr(torch.jit, "load", raising=False)
    archive("m.pt", "m/data.pkl", "m/constants.pkl")
    with pytest.raises(InputError, match=r"TorchScript, which torch .* can no longer load"):
        open_model_file("m.pt", trust=True)
