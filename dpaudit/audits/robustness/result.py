"""The result of `attack`."""

from typing import Literal

from dpaudit.evaluation.slices import Slice, Tabled
from dpaudit.record import Record
from dpaudit.results import Result


class AtRadius(Tabled):
    """Accuracy here is robust accuracy, and loss the highest that was found."""

    norm: Literal["linf", "l2"]
    radius: float
    broken_by: dict[str, int]
    masked_gradients: str | None = None  # Why the true robust accuracy may be far lower.


class Robustness(Record):
    """`results` run from the smallest radius up."""

    clean: Slice
    strength: str
    results: list[AtRadius]


class AttackResult(Robustness, Result):
    """The answer of `attack`."""

    command: Literal["attack"] = "attack"
