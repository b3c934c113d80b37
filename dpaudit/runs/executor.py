"""The one way that independent runs are executed: in this process, in local workers, or on a Dask cluster."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from dpaudit import notices, progress
from dpaudit.runs import cache
from dpaudit.runs.cluster import on_cluster
from dpaudit.runs.outcome import Outcome, attempt
from dpaudit.runs.workers import in_workers

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Value = TypeVar("Value")


@dataclass(frozen=True)
class ExecutorSpec:
    """Where runs are executed."""

    workers: int = 1
    scheduler: str | None = None


def execute(
    work: Callable[[Shared, Job], Any], shared: Shared, jobs: Sequence[Job], spec: ExecutorSpec, title: str
) -> Iterator[tuple[int, Outcome]]:
    """Yield each job's index with its outcome, as each one ends. One job's error stops no other.

    `shared` is sent to each worker once, however many jobs it runs.
    """
    if not jobs:
        return
    workers = min(spec.workers, len(jobs))
    if spec.scheduler:
        outcomes = on_cluster(work, shared, jobs, spec.scheduler)
    elif workers > 1:
        outcomes = in_workers(work, shared, jobs, workers)
    else:
        outcomes = ((index, attempt(work, shared, job)) for index, job in enumerate(jobs))
    with progress.task(title, len(jobs)) as update:
        for done, outcome in enumerate(outcomes, 1):
            update(done, f"{done} of {len(jobs)}")
            yield outcome


def execute_cached(
    work: Callable[[Shared, Job], cache.Entry], shared: Shared, jobs: Mapping[str, Job], spec: ExecutorSpec, title: str
) -> list[cache.Entry]:
    """Every job's entry in order. `jobs` are keyed for the cache, and each is kept there as soon as it ends."""
    found = {key: entry for key in jobs if (entry := cache.load(key))}
    missing = [key for key in jobs if key not in found]
    for index, outcome in execute(work, shared, [jobs[key] for key in missing], spec, title):
        if outcome.error:
            raise outcome.error
        cache.store(missing[index], outcome.value)
        found[missing[index]] = outcome.value
    return [found[key] for key in jobs]


def execute_all(
    work: Callable[[Shared, Job], Value], shared: Shared, jobs: Sequence[Job], spec: ExecutorSpec, title: str
) -> list[Value]:
    """Every job's value in order, for callers that cannot do without any. The first error is raised."""
    outcomes = {}
    for index, outcome in execute(work, shared, jobs, spec, title):
        if outcome.error:
            raise outcome.error
        outcomes[index] = outcome
    ordered = [outcomes[index] for index in range(len(jobs))]
    notices.repeat(warning for outcome in ordered for warning in outcome.warnings)
    return [outcome.value for outcome in ordered]
