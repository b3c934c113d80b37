"""What `compare-pretrain` is asked for."""

from dataclasses import dataclass

from dpaudit.attacks.spec import AttackSpec
from dpaudit.data.spec import DataSpec
from dpaudit.runs.executor import ExecutorSpec
from dpaudit.studies.public_data import PublicSpec
from dpaudit.training.spec import TrainingSpec


@dataclass(frozen=True)
class PretrainSpec:
    """The learning rate in `training` is the pre-trained arm's. A rate that is not given is tuned."""

    data: DataSpec
    training: TrainingSpec
    public: PublicSpec
    attack: AttackSpec
    executor: ExecutorSpec
    scratch_lr: float | None
    seeds: int | None
