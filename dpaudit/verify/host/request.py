"""What dpaudit asks of the script's process, and the files through which the two talk."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

OBSERVATION = "observation.json"
NO_OVERLAY = "no-overlay"  # This file says that the system allows no overlay, and that nothing has run.
_REQUEST = "request.json"


@dataclass(frozen=True)
class Request:
    """`script` is the path of a script or a notebook, or the name of a module."""

    script: str
    is_module: bool
    args: list[str]
    seconds: float
    directory: str  # The working directory.
    copy: str | None = None  # The root of a copy of the user's files. Without one, they get an overlay.

    def write(self, folder: Path) -> None:
        """Leave it for the process that is given this folder."""
        (folder / _REQUEST).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Request:
        """The one that was left in this folder."""
        return cls(**json.loads((folder / _REQUEST).read_text()))
