"""The result of `exposure`."""

from typing import Literal

from pydantic import Field

from dpaudit.audits.gallery import Gallery
from dpaudit.evaluation.slices import Keyed
from dpaudit.record import Record
from dpaudit.results import Result


class Exposed(Keyed):
    """How far leaving one record out moves the prediction for it."""

    record: int  # A table's line number; otherwise the position in the source's training split, from 0.
    kl: float
    mean_distance: float


class SliceExposure(Keyed):
    """The mean exposure of a class or group."""

    n: int
    mean_distance: float | None
    mean_kl: float | None
    top_share: float | None  # The share of its records among the most exposed tenth of all.
    reason: str | None = None


class Reconstruction(Record):
    """The query that reveals most about a record, beside it. Both are flat, as a model would see them."""

    record: int
    record_kl: float
    query_kl: float
    similarity: float  # Their cosine, with the data's mean removed.
    values: list[float]
    query: list[float]


class ExposureResult(Result):
    """The answer of `exposure`."""

    command: Literal["exposure"] = "exposure"
    kernel: str
    scored: int
    records: list[Exposed]  # By mean distance, which follows membership attacks more closely than KL does.
    by_class: list[SliceExposure]
    by_group: list[SliceExposure]
    reconstruction: Reconstruction | None = None
    images: Gallery = Field(default_factory=list)
