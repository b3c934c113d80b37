"""The sample configs and policies that ship inside the package."""

import os
from pathlib import Path

from dpaudit.errors import InputError, suggest

FOLDER = "sample_configs"
_PACKAGE = Path(__file__).parent.parent


def sample_names() -> list[str]:
    """Each sample, by the path that any command takes."""
    return sorted(path.relative_to(_PACKAGE).as_posix() for path in (_PACKAGE / FOLDER).rglob("*.yaml"))


def locate(path: str | Path) -> str | Path:
    """The packaged sample that `path` names, unless the user has a file of their own there."""
    if not os.path.exists(path) and Path(path).as_posix() in sample_names():
        return _PACKAGE / path
    return path


def sample_text(name: str) -> str:
    """The sample called `name`, with or without its folder."""
    path = f"{FOLDER}/{name.removeprefix(f'{FOLDER}/')}"
    if path not in sample_names():
        raise InputError(f"There is no sample {name!r}. {suggest(path, sample_names())}")
    return (_PACKAGE / path).read_text(encoding="utf-8")
