"""What `remedy` is asked for."""

from dataclasses import dataclass

from dpaudit.attacks.spec import AttackSpec
from dpaudit.audits.repair.result import Goal
from dpaudit.data.spec import DataSpec
from dpaudit.runs.executor import ExecutorSpec
from dpaudit.training.spec import SavingSpec, TrainingSpec


@dataclass(frozen=True)
class RemedySpec:
    """`training` is the recipe to improve on. With `public_data`, the search looks at no private row and costs no ε."""

    data: DataSpec
    training: TrainingSpec
    goal: Goal
    max_accuracy_loss: float
    attack: AttackSpec
    executor: ExecutorSpec
    saving: SavingSpec
    public_data: str | None = None
