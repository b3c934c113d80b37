"""The host from its start to its end: contain the script, put the stand-ins and the watch in place, and run it."""

from __future__ import annotations

import gc
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Collection

from . import overlay, patching, processes
from .notebook import Notebook
from .request import NO_OVERLAY, OBSERVATION, Request
from .script import Module, Script

_OLDEST_TORCH = (1, 13)


def main(folder: str, at_startup: Collection[str]) -> None:
    """Do what the request in `folder` asks. `at_startup` names the modules that Python loads before any script."""
    request = Request.read(Path(folder))
    processes.fork_supervised(request.seconds, folder)
    os.chdir(request.directory)
    if request.copy:
        # A project that is installed editable finds its files from its place on this path.
        sys.path[:] = [request.copy + each if _is_copied(each, request.copy) else each for each in sys.path]
        os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    else:
        try:
            overlay.enter(Path(folder), [request.script, *(each.rpartition("=")[2] for each in request.args)])
        except OSError as error:
            Path(folder, NO_OVERLAY).write_text(str(error))
            os._exit(0)
    kind = Module if request.is_module else Notebook if request.script.lower().endswith(".ipynb") else Script
    _watch(kind(request.script, request.args), Path(folder), at_startup)


def _is_copied(path: str, copy: str) -> bool:
    return os.path.isdir(copy + path) and os.path.realpath(copy + path).startswith(copy)


def _watch(script: Script, folder: Path, at_startup: Collection[str]) -> None:
    version = script.import_torch().__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
        sys.exit(f"its Python has torch {version}, and verify needs 1.13 or later")
    from . import gpu, workers
    from .session import Session

    gpu.stand_in()
    script.prepare(at_startup)
    session = Session(folder / OBSERVATION, script.source, Request.read(folder).seconds)
    processes.notice_training_elsewhere(session.give_up)
    workers.stand_in(session.note_unrun_workers)
    gc.freeze()  # What is here already holds none of the script's data.
    try:
        script.run()
    except SystemExit as stop:
        if stop.code:
            session.crash(stop.code if isinstance(stop.code, str) else None)
    except BaseException as error:
        session.crash(_described(error))
    session.finish()


def _described(error: BaseException) -> str:
    """Its type, its first line, and the last of the user's lines that led to it."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        message = error.msg
    users = [place for place in places if patching.is_users(place[0])]
    where = f" ({patching.name(*users[-1])})" if users else ""
    first_line = message.strip().partition("\n")[0][:500].rstrip(".")
    return type(error).__name__ + (f": {first_line}" if first_line else "") + where
