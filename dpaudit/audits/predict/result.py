"""The result of `predict`."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Literal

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


def as_csv(
    classes: list[str], rows: Iterable[object], predictions: Iterable[str], probabilities: Iterable[Sequence[float]]
) -> str:
    """A line for each record, with a column for each class's probability."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["row", "prediction", *(inert(f"p_{name}") for name in classes)])
    names = {name: inert(name) for name in classes}
    for row, prediction, shares in zip(rows, predictions, probabilities, strict=True):
        writer.writerow([inert(row), names[prediction], *(f"{share:.6g}" for share in shares)])
    return text.getvalue()
