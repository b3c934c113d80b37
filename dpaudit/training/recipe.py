"""The complete recipe of a run, as results report it and checkpoints store it."""

from typing import Literal

from pydantic import Field

from dpaudit.record import Record


class Recipe(Record):
    """How a model is optimised. Without a learning rate, one is searched for, which privacy rules out."""

    steps: int = Field(ge=1, le=10**8)
    batch_size: int = Field(ge=1)
    lr: float | None
    momentum: float
    optimizer: Literal["sgd", "adam", "adamw", "own"]
    weight_decay: float = 0.0
    average: float = 0.0
    batches: str = "records"  # What the mechanism puts in a batch: records, users, or cyclic for fixed batches.
    clipping: str = "flat"
    adapt_rate: float = 0.0
    freeze: float = 0.0
    freeze_at: list[float] = Field(default_factory=list)
    augment: list[str] = Field(default_factory=list)
    views: int = Field(default=1, ge=1, le=1024)
    balance: bool = False
    class_weight: dict[str, float] = Field(default_factory=dict)
    adversarial: float = Field(default=0.0, ge=0)
    local_steps: int = Field(default=1, ge=1, le=100)
    loss: str | None = None  # The name of the user's own. It is never run from here.

    @property
    def is_adam(self) -> bool:
        """Whether steps are scaled for each weight, so that the learning rate does not follow the gradient's size."""
        return self.optimizer in ("adam", "adamw")
