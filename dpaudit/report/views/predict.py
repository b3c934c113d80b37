"""The view of `predict`."""

from dpaudit.audits.predict.result import PredictResult
from dpaudit.report.blocks import Block, Heading, Table, Text

TITLE = "Predictions"


def blocks(result: PredictResult) -> list[Block]:
    """How many rows went to each class."""
    rows = [[name, f"{count:,}"] for name, count in zip(result.classes, result.counts, strict=True)]
    saved = f", and saved them in {result.file}" if result.file else ""
    return [Heading("Predictions"), Text(f"Scored {result.n:,} rows{saved}."), Table(["Class", "Rows"], rows)]
