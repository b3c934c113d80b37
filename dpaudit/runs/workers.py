"""Running jobs in local processes. loky's need no `__main__` guard in the caller's script, and can be killed."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from dpaudit.errors import InputError
from dpaudit.runs.outcome import Outcome, Work, attempt

_shared: Any = None  # In a worker: what all of its jobs share.


def in_workers(work: Work, shared: Any, jobs: Sequence[Any], workers: int) -> Iterator[tuple[int, Outcome]]:
    """Each job's index and outcome, as it ends."""
    waiting = dict(enumerate(jobs))
    # A worker that dies takes its whole pool along. Retrying with one worker finds the job to blame.
    for size in (workers, workers, *[1] * len(jobs)):
        for index, outcome in _in_one_pool(work, shared, dict(waiting), size):
            del waiting[index]
            yield index, outcome
        if waiting and size == 1:
            index = min(waiting)
            del waiting[index]
            error = InputError("A worker process died, perhaps for lack of memory. Try fewer --workers.")
            yield index, Outcome(error=error)
        if not waiting:
            return


def _in_one_pool(work: Work, shared: Any, jobs: dict[int, Any], size: int) -> Iterator[tuple[int, Outcome]]:
    """The outcomes of the jobs that end before any worker dies."""
    import loky

    threads = str(max(1, loky.cpu_count() // size))
    environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
    pool = loky.ProcessPoolExecutor(size, initializer=_start_worker, initargs=(shared, os.getpid()), env=environment)
    try:
        futures = {pool.submit(_run_job, work, job): index for index, job in jobs.items()}
        for future in as_completed(futures):
            error = future.exception()
            if not isinstance(error, BrokenProcessPool):
                yield futures[future], Outcome(error=error) if error else future.result()
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(shared: Any, parent: int) -> None:
    global _shared
    _shared = shared
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers itself.
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()


def _leave_with(parent: int) -> None:
    """A parent that is killed outright cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _run_job(work: Work, job: Any) -> Outcome:
    return attempt(work, _shared, job)
