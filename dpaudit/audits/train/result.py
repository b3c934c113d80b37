"""The result of `train`."""

from typing import TYPE_CHECKING, Any, Literal

from dpaudit.evaluation.slices import Slice
from dpaudit.record import Record
from dpaudit.results import Result
from dpaudit.training.recipe import Recipe

if TYPE_CHECKING:
    from torch import nn


class Training(Record):
    """How a run went, and the files that it wrote."""

    overall: Slice
    checkpoint: str | None
    release: str | None = None
    heads: str | None = None
    train_seconds: float
    recipe: Recipe
    engine: str


class TrainResult(Training, Result):
    """The answer of `train`."""

    command: Literal["train"] = "train"
    _model: Any

    @property
    def model(self) -> "nn.Module":
        """The trained classifier. It takes records in the data's own units, and returns logits."""
        return self._model

    def holding(self, model: "nn.Module") -> "TrainResult":
        """This result, with the classifier attached."""
        self._model = model
        return self
