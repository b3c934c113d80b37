"""Running jobs on a Dask cluster."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

from dpaudit import progress
from dpaudit.errors import InputError, brief
from dpaudit.runs.outcome import Outcome, Work, attempt

_ATTEMPTS = 5
# Torch's generator is global, so two runs in one process would disturb each other's draws.
_ONE_AT_A_TIME = threading.Lock()


class _Holder:
    """Keeps Dask from looking inside the shared data."""

    def __init__(self, value: Any) -> None:
        self.value = value


def on_cluster(work: Work, shared: Any, jobs: Sequence[Any], address: str) -> Iterator[tuple[int, Outcome]]:
    """Each job's index and outcome, as it ends."""
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask. Install it with `pip install distributed`.") from None
    try:
        client = distributed.Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {address} ({brief(error)}). Check --scheduler.") from None
    waiting = dict(enumerate(jobs))
    with client:
        for _ in range(_ATTEMPTS):  # If every worker holding the data dies, its jobs are cancelled; send it again.
            with progress.task("Waiting for a worker", 1):
                client.wait_for_workers(1)
            holder = client.scatter(_Holder(shared), broadcast=True, hash=False)
            futures = {client.submit(_run_job, work, holder, job, pure=False): index for index, job in waiting.items()}
            for future in distributed.as_completed(futures, loop=client.loop):
                if future.status in ("finished", "error"):
                    del waiting[futures[future]]
                    failure = future.exception()
                    yield futures[future], Outcome(error=failure) if failure else future.result()
            if not waiting:
                return
    for index in waiting:
        yield index, Outcome(error=InputError("The cluster kept losing its workers. Check their logs, and run again."))


def _run_job(work: Work, holder: _Holder, job: Any) -> Outcome:
    with _ONE_AT_A_TIME:
        return attempt(work, holder.value, job)
