"""The public functions that are no command."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from dpaudit.results import Result


def load_model(path: str | Path, arch: str | None = None) -> "nn.Module":
    """The classifier in a checkpoint or release. `arch` names your factory, if it was trained with one."""
    from dpaudit.training.checkpoint import open_stored

    return open_stored(str(path), arch, trust=False).model


def write_report(result: "Result", path: str | Path) -> None:
    """Write a result in the format that the path's extension names."""
    from dpaudit.report import formats

    formats.write_report(result, path)
