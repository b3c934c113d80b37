"""What `sweep` is asked for."""

from dataclasses import dataclass

from dpaudit.attacks.spec import AttackSpec
from dpaudit.audits.membership.spec import MembershipSpec
from dpaudit.data.spec import DataSpec
from dpaudit.gate.policy import Policy
from dpaudit.runs.executor import ExecutorSpec
from dpaudit.studies.public_data import PublicSpec
from dpaudit.training.spec import TrainingSpec


@dataclass(frozen=True)
class PointSpec:
    """One combination of settings. `label` holds the ones that vary."""

    label: dict[str, str]
    data: DataSpec
    training: TrainingSpec
    attack: AttackSpec
    public: PublicSpec
    membership: MembershipSpec
    twin_lr: float | None


@dataclass(frozen=True)
class SweepSpec:
    """Each point is run once for each seed, and `audits` are made of each run."""

    points: list[PointSpec]
    seeds: int
    audits: tuple[str, ...]
    positive: str | None
    policy: Policy
    executor: ExecutorSpec
    data_name: str
