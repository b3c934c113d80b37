"""Running the script in a process of its own, which is always cleaned up."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from dpaudit import progress
from dpaudit.errors import InputError
from dpaudit.verification.observation import Observation
from dpaudit.verification.spec import VerifySpec

# A step is replayed by forking, which neither a GPU nor a pool of threads survives.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SHOWN_LINES = 8


def observe(script: str, spec: VerifySpec) -> Observation:
    """What the script does in its first steps. If it crashes, its own error is raised."""
    if not Path(script).is_file():
        raise InputError(f"The script {script} is not a file. Check the path.")
    if not hasattr(os, "fork"):
        raise InputError("verify replays a step by forking, which this system cannot do. Use Linux.")
    with tempfile.TemporaryDirectory() as folder, progress.task("Measuring the script", 1):
        report, log = Path(folder, "observation.json"), Path(folder, "log")
        command = [sys.executable, "-m", "dpaudit.verification.host", folder, str(spec.time_limit), script, *spec.args]
        code = _run(command, log, spec.time_limit)
        if code is None:
            reason = f"the time limit of {spec.time_limit:g} s ran out; raise --time-limit"
            return Observation(ending="unfollowed", reason=reason)
        observation = Observation.model_validate_json(report.read_text()) if report.exists() else None
        if observation and observation.ending != "crashed":
            return observation
        said = observation and observation.reason
        said = said or " ".join(log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:])[-1000:]
    raise InputError(f"{script} failed: {said or f'it ended with code {code}'}")


def _run(command: list[str], log: Path, seconds: float) -> int | None:
    """The exit code, or None if time ran out."""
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
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
