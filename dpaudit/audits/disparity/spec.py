"""What `disparity` is asked for."""

from dataclasses import dataclass

from dpaudit.data.spec import DataSpec


@dataclass(frozen=True)
class DisparitySpec:
    """`positive` names the class whose rates are compared. Of two classes it is by default the last."""

    positive: str | None = None
    show_images: int = 0


@dataclass(frozen=True)
class PredictionsSpec:
    """A table of predictions, and its columns. With a `threshold`, they hold scores."""

    path: str
    data: DataSpec
    column: str | None
    baseline_column: str | None = None
    score: str | None = None
    baseline_score: str | None = None
    threshold: float | None = None
    positive: str | None = None
