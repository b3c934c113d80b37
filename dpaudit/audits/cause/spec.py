"""What `explain` is asked for."""

from dataclasses import dataclass

from dpaudit.runs.executor import ExecutorSpec


@dataclass(frozen=True)
class CauseSpec:
    """How many runs each arm gets, and where."""

    runs: int
    executor: ExecutorSpec
    twin_lr: float | None = None
