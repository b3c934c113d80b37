"""What to open, and what to compare it with."""

from dataclasses import dataclass

from dpaudit.data.spec import DataSpec
from dpaudit.training.spec import TrainingSpec


@dataclass(frozen=True)
class OpeningSpec:
    """`stated` is what the user says of the model and its training, for whatever its file does not hold."""

    data: DataSpec
    stated: TrainingSpec
    heads: str | None = None


@dataclass(frozen=True)
class BaselineSpec:
    """A twin to train, or the `path` of a model to load. With neither, there is no baseline."""

    twin: bool = False
    twin_lr: float | None = None
    path: str | None = None
    accept_guess: bool = False
