"""Starting the host on someone's script, in the right Python, so that nothing of the run is left behind."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from dpaudit.config.settings import Settings
from dpaudit.errors import InputError
from dpaudit.verify.copying import in_copy
from dpaudit.verify.host.notebook import read_cells
from dpaudit.verify.host.request import NO_OVERLAY, OBSERVATION, Request

_HOST = Path(__file__).with_name("host") / "__main__.py"
_ENVIRONMENT = {
    # A step is replayed by forking, which neither a GPU nor a pool of threads survives.
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MPLBACKEND": "Agg",  # A window would wait for someone to close it.
    "WANDB_MODE": "disabled",  # This is no run to be logged.
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",  # The host leaves at once, and a script's last words may be its error.
}
_SHOWN_LINES = 8
_OLDEST_PYTHON = (3, 8)
# Any Python can answer this.
_ASK_VERSION = "import sys; sys.stdout.write('Python %d %d' % sys.version_info[:2])"
_ASK_TORCH = "import importlib.util, sys; sys.stdout.write('torch' * bool(importlib.util.find_spec('torch')))"
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Ended:
    """How the host ended. `code` is None if time ran out."""

    code: int | None
    observation: str | None  # As JSON.
    last_words: str


def name_of(script: str | None, settings: Settings) -> str:
    """What is to be run, as it would follow `python`. Anything that cannot be run is refused."""
    for option in ("python", "module"):
        if getattr(settings, option) and option not in settings.flags and not settings.trust:
            named = f"{option}: {getattr(settings, option)}"
            raise InputError(f"The config names code to run ({named}). Pass that --{option} yourself, or --trust.")
    if settings.module:
        if script is not None:
            raise InputError(f"Give either the script {script} or --module. A module's own arguments follow `--`.")
        if not all(part.replace("-", "_").isidentifier() for part in settings.module.split(".")):
            raise InputError(f"--module takes a name such as package.train, and not {settings.module!r}.")
        return f"-m {settings.module}"
    if script is None:
        raise InputError("Name a script or a notebook, as in `dpaudit verify train.py`, or pass --module.")
    if not Path(script).is_file():
        raise InputError(f"The script {script} is not a file. Check the path.")
    if script.lower().endswith(".ipynb"):
        try:
            read_cells(script)
        except (ValueError, OSError) as error:
            raise InputError(f"{script} cannot be run: {error}.") from None
    return script


def launch(script: str, settings: Settings) -> Ended:
    """Run the script under watch, or the module that the settings name. No file and no process of the run remains."""
    if sys.platform != "linux":
        raise InputError("verify forks a script and contains it in ways that only Linux has. Use Linux.")
    python = _interpreter(settings.python) if settings.python else sys.executable
    request = Request(settings.module or script, bool(settings.module), settings.args, settings.time_limit, os.getcwd())
    with tempfile.TemporaryDirectory(prefix="dpaudit-") as name:
        folder = Path(name).resolve()
        command, log, copy = [python, str(_HOST), str(folder)], folder / "log", folder / "copy"
        request.write(folder)
        code = _run(command, log, settings.time_limit)
        if (folder / NO_OVERLAY).exists():
            in_copy(request, copy).write(folder)
            code = _run(command, log, settings.time_limit)

        def read(file: Path) -> str:
            """With the user's own paths in place of the copy's."""
            return file.read_text(errors="replace").replace(f"{copy}/", "/").replace(str(copy), "/")

        observation = read(folder / OBSERVATION) if (folder / OBSERVATION).exists() else None
        return Ended(code, observation, " ".join(read(log).splitlines()[-_SHOWN_LINES:])[-1000:])


def _interpreter(given: str) -> str:
    """The program that --python names. Its links stay unresolved, since a virtual environment's Python is one."""
    found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
    if found is None:
        raise InputError(f"--python {given} is no program and no environment. Give a path such as .venv/bin/python.")
    python = os.path.abspath(found)
    words = _answer(python, _ASK_VERSION).split()[-3:]
    if len(words) < 3 or not words[0].endswith("Python") or not (words[1] + words[2]).isdigit():
        raise InputError(f"--python {given} does not run as Python. Give a path such as .venv/bin/python.")
    if (int(words[1]), int(words[2])) < _OLDEST_PYTHON:
        raise InputError(f"--python {given} is Python {words[1]}.{words[2]}, and verify needs 3.8 or later.")
    if not _answer(python, _ASK_TORCH).endswith("torch"):
        raise InputError(f"--python {given} has no torch. Name the environment in which the script runs.")
    return python


def _answer(python: str, code: str) -> str:
    try:
        done = subprocess.run(
            [python, "-B", "-c", code], stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def _run(command: list[str], log: Path, seconds: float) -> int | None:
    """The host's exit code, or None if time ran out. When it is told to stop, it first ends all that it started."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()
