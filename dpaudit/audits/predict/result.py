"""The result of `predict`."""

from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from dpaudit.record import Record
from dpaudit.results import Result

Oddity = Literal["unseen", "blank", "far"]


class UnusualCells(Record):
    """The cells of one column that hold a rare or unseen category, a blank, or a number far out of range."""

    column: str
    kind: Oddity
    n: int
    share_in_training: float | None  # With the noise of private preprocessing. None if the model does not hold it.
    first_rows: list[int]  # Up to 20, numbered as `rows` are.


class Unusual(Record):
    """How many rows have such a cell in any column that the model uses."""

    unseen: int
    blank: int
    far: int
    all_blank: int  # The rows that hold nothing that the model uses.
    by_column: list[UnusualCells]


class PredictResult(Result):
    """The answer of `predict`. The three lists are left out if the rows went to a `file`."""

    command: Literal["predict"] = "predict"
    n: int
    classes: list[str]
    counts: list[int]  # The rows predicted as each class.
    unusual: Unusual | None = None  # For a table.
    file: str | None = None
    rows: list[int] | list[str] | None = None  # Each record's line in a table, index in an array, or image file.
    predictions: list[str] | None = None
    probabilities: list[list[float]] | None = None
    originals: Annotated[SkipJsonSchema[Any], Field(exclude=True, repr=False)] = None  # The input, for the CSV.
