"""The public functions that are no command."""

from pathlib import Path
from typing import TYPE_CHECKING

from dpaudit.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from dpaudit.results import Result


def load_model(path: str | Path, arch: str | None = None) -> "nn.Module":
    """The classifier in a checkpoint or release. `arch` names your factory, if it was trained with one."""
    from dpaudit.models.model_files import open_model_file
    from dpaudit.training.checkpoint import is_ours, restore

    file = open_model_file(str(path), trust=False)
    if not is_ours(file):
        raise InputError(f"{path} was not written by dpaudit. Load it as you saved it.")
    return restore(file, str(path), arch, trust=False).model


def write_report(result: "Result", path: str | Path) -> None:
    """Write a result in the format that the path's extension names."""
    from dpaudit.report import formats

    formats.write_report(result, path)
