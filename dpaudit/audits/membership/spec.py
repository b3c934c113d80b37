"""What `membership` is asked for."""

from dataclasses import dataclass, field

from dpaudit.runs.executor import ExecutorSpec


@dataclass(frozen=True)
class MembershipSpec:
    """`attacks` are in lower case, and may include `all`. With none, the best that the references allow is run."""

    attacks: tuple[str, ...] = ()
    references: int = 4
    split_seed: int = 0
    executor: ExecutorSpec = field(default_factory=ExecutorSpec)
