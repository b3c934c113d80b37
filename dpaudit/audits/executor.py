"""The one way that independent runs are executed: in this process, in local workers, or on a Dask cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from dpaudit import progress
from dpaudit.config import Settings
from dpaudit.errors import InputError, brief

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Outcome = TypeVar("Outcome")
_shared: Any = None


def execute(
    work: Callable[[Shared, Job], Outcome],
    shared: Shared,
    jobs: Sequence[Job],
    settings: Settings,
    title: str,
) -> Iterator[tuple[int, Outcome | Exception]]:
    """Yield each job's index with its outcome, or the error that it raised, as each one ends.

    `shared` is sent to each worker once, however many jobs it runs.
    """
    if not jobs:
        return
    if settings.scheduler:
        outcomes = _on_cluster(work, shared, jobs, settings.scheduler)
    elif min(settings.workers, len(jobs)) > 1:
        outcomes = _in_workers(work, shared, jobs, min(settings.workers, len(jobs)))
    else:
        outcomes = ((index, _guarded(work, shared, job)) for index, job in enumerate(jobs))
    with progress.task(title, len(jobs)) as update:
        for done, outcome in enumerate(outcomes, 1):
            update(done, f"{done} of {len(jobs)}")
            yield outcome


def execute_all(
    work: Callable[[Shared, Job], Outcome],
    shared: Shared,
    jobs: Sequence[Job],
    settings: Settings,
    title: str,
) -> list[Outcome]:
    """Every outcome in order, for callers that cannot do without any. The first error is raised."""
    outcomes = {}
    for index, outcome in execute(work, shared, jobs, settings, title):
        if isinstance(outcome, Exception):
            raise outcome
        outcomes[index] = outcome
    return [outcomes[index] for index in range(len(jobs))]


def _guarded(work: Callable[[Any, Any], Any], shared: Any, job: Any) -> Any:
    try:
        with progress.listen(None):
            return work(shared, job)
    except Exception as error:
        return error


def _start_worker(shared: Any, threads: int) -> None:
    global _shared
    import torch

    def leave_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers itself.
    threading.Thread(target=leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    _shared = shared


def _run_in_worker(work: Callable[[Any, Any], Any], job: Any) -> Any:
    return _guarded(work, _shared, job)


def _in_workers(work: Callable, shared: Any, jobs: Sequence[Any], workers: int) -> Iterator[tuple[int, Any]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    waiting = dict(enumerate(jobs))
    # A worker that dies takes its whole pool along. Retrying with one worker finds the job to blame.
    for size in (workers, workers, *[1] * len(jobs)):
        others = set(multiprocessing.active_children())
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(size, context, _start_worker, (shared, max(1, cores // size)))
        try:
            futures = {pool.submit(_run_in_worker, work, job): index for index, job in waiting.items()}
            for future in as_completed(futures):
                if not isinstance(future.exception(), BrokenProcessPool):
                    del waiting[futures[future]]
                    yield futures[future], future.exception() or future.result()
        finally:
            ours = set(multiprocessing.active_children()) - others
            pool.shutdown(wait=False, cancel_futures=True)
            for process in ours:
                process.terminate()
        if waiting and size == 1:
            del waiting[index := min(waiting)]
            yield index, InputError("A worker process died, perhaps for lack of memory. Try fewer --workers.")
        if not waiting:
            return


def _run_on_cluster(work: Callable[[Any, Any], Any], holder: "_Holder", job: Any) -> Any:
    # Torch's generator is global, so two runs in one process would disturb each other's draws.
    with _ONE_AT_A_TIME:
        return _guarded(work, holder.value, job)


_ONE_AT_A_TIME = threading.Lock()


class _Holder:
    """Keeps Dask from looking inside the shared data."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _on_cluster(work: Callable, shared: Any, jobs: Sequence[Any], address: str) -> Iterator[tuple[int, Any]]:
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
        for _ in range(5):  # If every worker holding the data dies, its jobs are cancelled; send it again.
            with progress.task("Waiting for a worker", 1):
                client.wait_for_workers(1)
            holder = client.scatter(_Holder(shared), broadcast=True, hash=False)
            futures = {client.submit(_run_on_cluster, work, holder, job, pure=False): i for i, job in waiting.items()}
            for future in distributed.as_completed(futures, loop=client.loop):
                if future.status in ("finished", "error"):
                    del waiting[futures[future]]
                    yield futures[future], future.exception() or future.result()
            if not waiting:
                return
    for index in waiting:
        yield index, InputError("The cluster kept losing its workers. Check their logs, and run again.")
