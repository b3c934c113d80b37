"""Opening model files. Nothing in a file runs unless the caller says that it is trusted."""

import itertools
import pathlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from safetensors import safe_open
from torch import Tensor, nn

from dpaudit import notices
from dpaudit.errors import InputError, brief, listing
from dpaudit.files import MAX_UNPACKED_BYTES
from dpaudit.models.factory import call_factory, is_factory, users_code
from dpaudit.models.other_formats import TORCH_MAGIC, other_format
from dpaudit.models.stand_ins import PLAIN_VALUES, StandIn, could_be_an_attack, load_with_stand_ins

_WEIGHT_KEYS = ("module_state_dict", "state_dict", "model_state_dict", "model", "net", "weights")
_WRAPPERS = {"_module", "module", "_orig_mod"}
_SECOND_NAME = re.compile(r"(^|\.)l\d+(_reverse)?\.[ih]h\.(weight|bias)$")
_OTHER_STATE = re.compile(
    rf"^[^.]*(loss|crit|metric|acc|class_weight|pos_weight)|{_SECOND_NAME.pattern}", re.IGNORECASE
)


@dataclass(frozen=True)
class ModelFile:
    """Either a whole module, or weights with whatever was saved beside them."""

    module: nn.Module | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)

    def network(self, path: str, arch: str | None) -> nn.Module:
        """The module, or the user's factory with these weights."""
        if self.module is not None:
            return self.module
        if not arch or not is_factory(arch):
            raise InputError(f"{path} holds weights but no architecture. Pass --arch file.py:factory to build it.")
        with torch.random.fork_rng(devices=[]):
            net = call_factory(arch)
        load_weights(net, self.weights, path)
        return net


def open_model_file(path: str, trust: bool) -> ModelFile:
    """Any kind of model file, told by its contents."""
    try:
        with open(path, "rb") as stream:
            head = stream.read(32)
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from None
    if not head:
        raise InputError(f"The model {path} is empty. Save or copy it again.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if kind := other_format(path):
                raise InputError(
                    f"{path} is {kind}, and dpaudit opens only PyTorch and safetensors models. Pass one of those, "
                    "or save the model's predictions and run `dpaudit disparity --predictions`."
                )
            if head.startswith(b"version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer to a model. Fetch the model with `git lfs pull`.")
            if head[8:9] == b"{":
                with safe_open(path, "pt") as file:
                    names = file.keys()
                    return ModelFile(None, {name: file.get_tensor(name) for name in names}, file.metadata() or {})
            if not (head.startswith(b"PK") or TORCH_MAGIC in head):
                raise ValueError("it is neither a PyTorch nor a safetensors file")
            return _interpret(_load_torch(path, head.startswith(b"PK"), trust), path)
    except InputError:
        raise
    except Exception as error:  # Damaged archives and pickles raise many types.
        raise InputError(f"{path} is damaged or is not a model ({brief(error)}). Check the file.") from None


def _load_torch(path: str, is_zip: bool, trust: bool) -> Any:
    names = []
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if sum(entry.file_size for entry in archive.infolist()) > 2 * MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to more than {2 * MAX_UNPACKED_BYTES // 2**30} GB, the limit.")
            if damaged := archive.testzip():  # Torch skips the checksums, and would load damaged weights.
                raise ValueError(f"{damaged} fails its checksum")
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        _require_trust(trust, path, "an exported program")
        with open(path, "rb") as stream:
            return torch.export.load(stream).module()
    if any(name.endswith("/constants.pkl") for name in names):
        if not hasattr(torch.jit, "load"):
            raise InputError(
                f"{path} is TorchScript, which torch {torch.__version__} can no longer load. Save the model's "
                "state_dict() and pass --arch file.py:factory, or install the torch that wrote it."
            )
        _require_trust(trust, path, "TorchScript")
        return torch.jit.load(path, map_location="cpu")
    with open(path, "rb") as stream:
        try:
            with torch.serialization.safe_globals(PLAIN_VALUES):
                return torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            if is_zip and (checkpoint := _with_stand_ins(path)):
                return checkpoint
            _require_trust(
                trust, path, "pickled Python objects" if is_zip else "a pickle in torch's format from before 1.6"
            )
        stream.seek(0)
        try:
            with users_code(str(pathlib.Path(path).resolve().parent)):
                return torch.load(stream, map_location="cpu", weights_only=False)
        except (ImportError, AttributeError) as error:
            stream.seek(0)
            if weights := _without_missing_code(stream, path):
                return weights
            raise InputError(
                f"{path} needs code that cannot be imported ({brief(error)}). "
                "Save its state_dict() instead, and pass --arch file.py:factory."
            ) from None


def _with_stand_ins(path: str) -> Any:
    """A checkpoint whose weights are plain tensors, read with a stand-in for each function or class that it names."""
    try:
        content, names = load_with_stand_ins(path)
        is_known = {"module_state_dict", "pytorch-lightning_version"} & set(content)
        if not is_known and any(map(could_be_an_attack, names)):
            return None
        file = _interpret(content, path)
        # A pickled module that comes before these weights is the model, and that needs its code.
        earlier = itertools.takewhile(lambda each: not isinstance(each, Mapping), map(content.get, _WEIGHT_KEYS))
        return content if file.weights and not any(isinstance(each, StandIn) for each in earlier) else None
    except Exception:  # A stand-in can fail in any way. The caller then asks for --trust.
        return None


class _LenientUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return StandIn


def _without_missing_code(stream: BinaryIO, path: str) -> Any:
    """The file's contents, if its weights are plain tensors and so need none of the missing code."""
    lenient = SimpleNamespace(__name__="pickle", Unpickler=_LenientUnpickler, load=pickle.load)
    try:
        content = torch.load(stream, map_location="cpu", pickle_module=lenient, weights_only=False)
        return content if _interpret(content, path).module is None else None
    except Exception:  # A stand-in can fail in any way. The caller reports what was missing.
        return None


def _require_trust(trust: bool, path: str, what: str) -> None:
    if not trust:
        raise InputError(
            f"{path} holds {what}, which can run code when loaded. Pass --trust if you trust its source, "
            "or save its state_dict() and pass --arch file.py:factory."
        )


def _interpret(content: Any, path: str) -> ModelFile:
    if isinstance(content, nn.Module):
        return ModelFile(content)
    if isinstance(content, Mapping):
        for candidate in (*(content.get(key) for key in _WEIGHT_KEYS), content):
            if isinstance(candidate, nn.Module):
                return ModelFile(candidate, {}, content)
            if isinstance(candidate, Mapping) and candidate and all(isinstance(v, Tensor) for v in candidate.values()):
                return ModelFile(None, {str(key): value for key, value in candidate.items()}, content)
    found = f"the keys {listing(content)}" if isinstance(content, Mapping) else type(content).__name__
    raise InputError(f"{path} holds {found}, but no weights. Save the model's state_dict().")


def load_weights(net: nn.Module, weights: Mapping[str, Tensor], path: str) -> None:
    """Load strictly, seeing through the prefixes of Opacus, DDP, torch.compile and Lightning."""
    expected = net.state_dict()
    if set(weights) != set(expected):
        own = {_unwrapped(key): key for key in expected}
        given = {_unwrapped(key): value for key, value in weights.items()}
        if len(given) == len(weights) and len(own) == len(expected):
            given = _without_other_state(_without_common_prefix(given, set(own)), set(own), path)
            weights = {own.get(key, key): value for key, value in given.items()}
    problems = []
    if missing := [key for key in expected if key not in weights]:
        problems.append(f"it lacks {listing(missing, 4)}")
    if extra := [key for key in weights if key not in expected]:
        problems.append(f"the architecture has no {listing(extra, 4)}")
    for key in expected.keys() & weights.keys():
        if not nn.parameter.is_lazy(expected[key]) and weights[key].shape != expected[key].shape:
            problems.append(f"{key!r} has the shape {tuple(weights[key].shape)}, not {tuple(expected[key].shape)}")
    if problems:
        raise InputError(f"{path} does not fit the architecture: {'; '.join(sorted(problems)[:4])}. Check --arch.")
    if broken := [key for key, value in weights.items() if value.is_floating_point() and value.isnan().any()]:
        raise InputError(f"{path} holds NaN in {listing(broken, 3)}. Its training diverged; train it again.")
    net.load_state_dict(weights)


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _without_other_state(weights: dict[str, Tensor], expected: set[str], path: str) -> dict[str, Tensor]:
    """Leave out the state of a loss or a metric, and the second names that Opacus's recurrent layers give weights."""
    kept = {key: value for key, value in weights.items() if key in expected or not _OTHER_STATE.search(key)}
    if len(kept) == len(weights):
        return weights
    if unused := [key for key in weights if key not in kept and not _SECOND_NAME.search(key)]:
        notices.warn("state-unused", file=path, keys=unused)
    return _without_common_prefix(kept, expected)


def _without_common_prefix(weights: dict[str, Tensor], expected: set[str]) -> dict[str, Tensor]:
    """Lightning puts the name of an attribute before every key. Drop as much as matches best."""
    options = [weights]
    while len({key.partition(".")[0] for key in options[-1]}) == 1 and all("." in key for key in options[-1]):
        options.append({key.partition(".")[2]: value for key, value in options[-1].items()})
    return max(options, key=lambda option: len(expected & set(option)))
