"""What comes back from one job, wherever it ran."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dpaudit import notices, progress
from dpaudit.notices import Notice

Work = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Outcome:
    """A job's value and warnings, or the error that it raised."""

    value: Any = None
    warnings: tuple[Notice, ...] = ()
    error: BaseException | None = None


def attempt(work: Work, shared: Any, job: Any) -> Outcome:
    """Run one job here, with no progress of its own."""
    try:
        with progress.listen(None), notices.collect() as warnings:
            value = work(shared, job)
    except Exception as error:
        return Outcome(error=error)
    return Outcome(value, tuple(warnings))
