"""Reading what a training script saved beside its weights, without running any of it."""

import argparse
import pathlib
import sys
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

# These are built as they were saved. None of them can run code.
PLAIN_VALUES: list[Any] = [
    np.float64(0).__reduce__()[0],
    (np.float64(0).__reduce__()[0], "numpy.core.multiarray.scalar"),
    np.zeros(0).__reduce__()[0],
    (np.zeros(0).__reduce__()[0], "numpy.core.multiarray._reconstruct"),
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["All"]},
    pathlib.PurePosixPath,
    pathlib.PureWindowsPath,
    (pathlib.PurePosixPath, "pathlib.PosixPath"),
    (pathlib.PureWindowsPath, "pathlib.WindowsPath"),
    argparse.Namespace,
    torch.torch_version.TorchVersion,
]
_VALUE_MODULES = {"array", "collections", "datetime", "decimal", "fractions", "pathlib", "random", "uuid", "zoneinfo"}
_VALUE_TYPES = {
    *(f"builtins.{name}" for name in ("bytes", "dict", "float", "frozenset", "int", "list", "range", "slice", "str")),
    "functools.partial",
    "re._compile",
    "time.struct_time",
    "types.SimpleNamespace",
}


class StandIn:
    """Stands in for a function or class that is not to be loaded, such as a script's own settings."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def load_with_stand_ins(path: str) -> tuple[Any, list[str]]:
    """The contents of an archive from `torch.save`, and the names in it that were given stand-ins."""
    with torch.serialization.safe_globals(PLAIN_VALUES):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_stand_in_for(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True), names


def _stand_in_for(name: str) -> Any:
    """torch adds items only to real dicts and lists."""
    if name == "collections.defaultdict":
        return lambda *arguments: {}
    if name == "collections.deque":
        return lambda *arguments: []
    return OrderedDict if name.endswith("Dict") else StandIn


def could_be_an_attack(name: str) -> bool:
    """Whether this is a part of Python that does more than hold a value, which no honest checkpoint needs."""
    module = name.partition(".")[0]
    return module in sys.stdlib_module_names and module not in _VALUE_MODULES and name not in _VALUE_TYPES
