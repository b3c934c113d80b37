"""Running a script under watch."""

import gc
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401  A first step imports it, which every replay of that step would do again.

from dpaudit.errors import brief
from dpaudit.verification.host import places, protection
from dpaudit.verification.host.session import Session


def _own_error(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if places.is_users(frame.filename)]
    where = f" ({places.name(frames[-1].filename, frames[-1].lineno)})" if frames else ""
    return f"{type(error).__name__}: {brief(error)}{where}"


def host(folder: str, seconds: str, script: str, *arguments: str) -> None:
    """Run the script until enough is known of it. The observation goes to `folder`, and the process ends."""
    signal.alarm(int(float(seconds)) + 10)  # In case whoever started this is gone.
    sys.argv = [script, *arguments]
    session = Session(Path(folder, "observation.json"), script)
    protection.install(Path(folder), has_begun=session.has_begun, give_up=session.give_up)
    sys.path[0] = os.path.dirname(os.path.abspath(script))
    gc.freeze()  # What is here already holds none of the script's generators.
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            session.crash(stop.code if isinstance(stop.code, str) else None)
    except BaseException as error:
        session.crash(_own_error(error))
    session.finish()
