"""The script's processes: none outlives the run, and one that would train out of sight ends it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import signal
import sys
from multiprocessing import popen_forkserver, popen_spawn_posix
from pathlib import Path
from typing import Any, Callable

from .patching import patch

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # From linux/prctl.h.
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM}
_GRACE_SECONDS = 10  # dpaudit keeps the time limit. This is in case it has been stopped.

_PYTHON_FILE = re.compile(r"\b(?:python[\d.]*|torchrun|accelerate|deepspeed)\s(?:[^;&|]*?\s)?(\S+\.py)\b")
_WORKERS = ("multiprocessing.", "concurrent.", "torch.utils.data.")
_ELSEWHERE = "the script starts other Python processes, which cannot be followed; run it in one"


def fork_supervised(seconds: float, folder: str) -> None:
    """Return in a child. This process waits for that to end, or to be told to stop, and then ends every descendant.

    As a subreaper it inherits each orphan, even one that has left its session. If dpaudit dies, it removes `folder`.
    """
    dpaudit = os.getppid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, no child would be heard of.
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM, 0, 0, 0)
    script = os.fork()
    if not script:
        os.setsid()  # What the script sends to its own group must not reach the supervisor.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    signal.alarm(int(seconds) + _GRACE_SECONDS)
    code = _wait_for(script)
    _end_descendants()
    if os.getppid() != dpaudit:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(code)


def _wait_for(script: int) -> int:
    """Its exit code, as a shell gives it. Any other signal ends the wait."""
    while (number := signal.sigwait(_SIGNALS)) == signal.SIGCHLD:
        child, status = os.waitpid(-1, os.WNOHANG)
        while child and child != script:
            child, status = os.waitpid(-1, os.WNOHANG)
        if child:
            return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
    return 128 + number


def _end_descendants() -> None:
    """A generation at a time: the children of those that end become this process's own."""
    while ended := [child for child in _children() if _kill(child)]:
        for child in ended:
            os.waitpid(child, 0)


def _children() -> list[int]:
    children = []
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            after_name = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2]
            if after_name.split()[1:2] == [b"%d" % os.getpid()]:
                children.append(int(process))
    return children


def _kill(process: int) -> bool:
    try:
        os.kill(process, signal.SIGKILL)
    except PermissionError:  # It runs as another user, through sudo.
        return False
    return True


def notice_training_elsewhere(give_up: Callable[[str], Any]) -> None:
    """Call `give_up` when the script starts a Python that may train. A pool's or a loader's workers go ahead."""

    def launch(original: Any, popen: Any, process: Any) -> Any:
        if not str(getattr(process._target, "__module__", "")).startswith(_WORKERS):
            give_up(_ELSEWHERE)
        return original(popen, process)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.exec", "os.system"):
            command = arguments[0 if event == "os.system" else 1]
            words = command if isinstance(command, (list, tuple)) else [command]
            if any(map(_may_train, _PYTHON_FILE.findall(" ".join(map(os.fsdecode, words))))):
                give_up(_ELSEWHERE)

    for start_method in (popen_spawn_posix, popen_forkserver):
        patch(start_method.Popen, "_launch", launch)
    sys.addaudithook(audit)


def _may_train(file: str) -> bool:
    """One that only fetches or prepares data may run."""
    return not os.path.isfile(file) or b"torch" in Path(file).read_bytes()
