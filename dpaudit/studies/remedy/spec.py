"""What `remedy` is asked for."""

from dataclasses import dataclass
from typing import Literal

from dpaudit.attacks.spec import AttackSpec
from dpaudit.data.spec import DataSpec
from dpaudit.runs.executor import ExecutorSpec
from dpaudit.training.spec import SavingSpec, TrainingSpec

Goal = Literal["worst-slice", "cost-gap", "robustness"]


@dataclass(frozen=True)
class RemedySpec:
    """`training` is the recipe to improve on. With `public_data`, the search looks at no private row."""

    data: DataSpec
    training: TrainingSpec
    goal: Goal
    max_accuracy_loss: float
    attack: AttackSpec
    executor: ExecutorSpec
    saving: SavingSpec
    public_data: str | None = None
