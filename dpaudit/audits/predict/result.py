"""The result of `predict`."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from dpaudit.data.table import Table
from dpaudit.results import Result
from dpaudit.text import inert


class PredictResult(Result):
    """The answer of `predict`. The three lists are left out if the rows went to a `file`."""

    command: Literal["predict"] = "predict"
    n: int
    classes: list[str]
    counts: list[int]  # The rows predicted as each class.
    file: str | None = None
    rows: list[int] | list[str] | None = None  # Each record's line in a table, index in an array, or image file.
    predictions: list[str] | None = None
    probabilities: list[list[float]] | None = None
    table: Annotated[SkipJsonSchema[Any], Field(exclude=True, repr=False)] = None  # The input, for the CSV.


def as_csv(
    classes: list[str],
    origin: Table | Iterable[object],
    predictions: Iterable[str],
    probabilities: Iterable[Sequence[float]],
) -> str:
    """A line for each record: a table's own columns or else its place, its class, and each class's probability."""
    added = ["prediction", *(f"probability_{name}" for name in classes)]
    if isinstance(origin, Table):
        header = [f"input_{name}" if name in added else name for name in origin.columns]
        columns = [
            np.array([inert(name) for name in each.names], object)[each.codes] for each in origin.columns.values()
        ]
    else:
        header, columns = ["row"], [np.array([inert(row) for row in origin], object)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(inert, [*header, *added]))
    names = {name: inert(name) for name in classes}
    for prediction, shares, *cells in zip(predictions, probabilities, *columns, strict=True):
        writer.writerow([*cells, names[prediction], *(f"{share:.6g}" for share in shares)])
    return text.getvalue()
