"""The result of `card`."""

from typing import ClassVar, Literal

from pydantic import Field

from dpaudit.record import Record
from dpaudit.results import Result


class Odds(Record):
    """The best that anyone can do at telling whether one record or user was trained on."""

    advantage: float  # True positives minus false positives.
    best_guess: float  # The chance of being right, from even odds.
    tpr_at_fpr: dict[str, float]


class CardResult(Result):
    """The answer of `card`. Nothing in it was computed from the data without noise."""

    command: Literal["card"] = "card"
    shows_private_data: ClassVar[bool] = False
    file: str
    sha256: str
    is_release: bool
    format_version: int
    mu: float | None  # Of the Gaussian entries. A hidden-state bound has none.
    odds: Odds | None
    public: list[str]
    not_covered: list[str]
    software: dict[str, str] = Field(default_factory=dict)  # What trained it. Version 1 files do not say.
