"""Which records are most exposed? They are ranked with no model; the scores are not an ε."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dpaudit import progress
from dpaudit.audits.disparity import Gallery, Shown
from dpaudit.audits.leave_one_out import LeaveOneOut, make_kernel
from dpaudit.audits.results import Result
from dpaudit.config import Settings
from dpaudit.data.dataset import Dataset, Rows
from dpaudit.errors import InputError
from dpaudit.evaluation.partitions import Partition, Partitions
from dpaudit.evaluation.slices import Keyed
from dpaudit.models.classifier import ModelSpec, build_classifier
from dpaudit.privacy.plan import Privacy
from dpaudit.record import Record

_QUERY_STEPS = 300


class Exposed(Keyed):
    record: int  # A table's line number; otherwise the position in the source's training split, from 0.
    kl: float
    mean_distance: float


class SliceExposure(Keyed):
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
    command: Literal["exposure"] = "exposure"
    kernel: str
    scored: int
    records: list[Exposed]  # By mean distance, which follows membership attacks more closely than KL does.
    by_class: list[SliceExposure]
    by_group: list[SliceExposure]
    reconstruction: Reconstruction | None = None
    images: Gallery = Field(default_factory=list)


def fit_process(
    dataset: Dataset, rows: Rows, settings: Settings
) -> tuple[LeaveOneOut, Tensor, Callable[[Tensor], Tensor]]:
    """The process, the flat inputs, and the map that centres them and scales them to a mean square length of 1."""
    encoder = build_classifier(ModelSpec(arch="linear", layout=dataset.layout))
    x = encoder.prepare(torch.tensor(rows.x)).reshape(len(rows), -1).double()
    mean = x.mean(0)
    scale = (x - mean).square().sum(1).mean().sqrt().clamp_min(1e-30)
    targets = torch.nn.functional.one_hot(torch.from_numpy(rows.y), len(dataset.layout.classes)).double()
    kernel = make_kernel(settings.kernel, settings.activation, settings.kernel_depth)
    return LeaveOneOut((x - mean) / scale, targets, kernel, settings.ridge), x, lambda query: (query - mean) / scale


def measure_exposure(dataset: Dataset, settings: Settings) -> ExposureResult:
    rows, warnings = dataset.train, list(dataset.warnings)
    assert rows.origin is not None
    if settings.record is not None and settings.record not in rows.origin:
        raise InputError(
            f"--record {settings.record} is not a training row. Take a number from the list of most exposed."
        )
    if len(rows) > settings.max_records:
        order = np.random.default_rng(settings.split_seed).random(len(rows)) - (rows.origin == settings.record)
        warnings.append(
            f"A random {settings.max_records:,} of the {len(rows):,} training rows were scored. See --max-records."
        )
        rows = rows.take(np.sort(order.argsort()[: settings.max_records]))
    assert rows.origin is not None
    process, x, standardise = fit_process(dataset, rows, settings)
    distance, kl = (each.numpy() for each in process.scores())
    is_top, classes = distance >= np.quantile(distance, 0.9), dataset.layout.classes
    partitions = Partitions.of(rows.y, classes, rows.groups)

    def sliced(partition: Partition) -> list[SliceExposure]:
        found = []
        for key, each in zip(partition.keys, partition.members(), strict=True):
            figures = {"mean_distance": distance, "mean_kl": kl, "top_share": is_top}
            means = {name: values[each].mean() if len(each) else None for name, values in figures.items()}
            reason = {} if len(each) else {"reason": "no scored rows"}
            found.append(SliceExposure.model_validate(key | {"n": len(each)} | means | reason))
        return found

    records = [
        Exposed(
            record=int(rows.origin[i]),
            class_name=classes[rows.y[i]],
            kl=kl[i],
            mean_distance=distance[i],
            group={name: group.names[group.codes[i]] for name, group in rows.groups.items()},
        )
        for i in np.argsort(-distance, kind="stable")[: settings.top]
    ]
    result = ExposureResult(
        kernel=f"nngp ({settings.activation}, depth {settings.kernel_depth})"
        if settings.kernel == "nngp"
        else settings.kernel,
        scored=len(rows),
        records=records,
        by_class=sliced(partitions.classes),
        by_group=[each for group in partitions.groups.values() for each in sliced(group)],
        privacy=Privacy.unknown("exposure ranks records with no model, and is not an ε"),
        warnings=warnings,
        setup={"data": dataset.name, "training rows": f"{len(dataset.train):,}", "ridge": f"{settings.ridge:g}"},
    )
    if settings.record is None:
        return result
    index = int(np.flatnonzero(rows.origin == settings.record)[0])
    query = _most_revealing(process, x, standardise, index, settings.audit_seed)
    found = Reconstruction(
        record=settings.record,
        record_kl=kl[index],
        query_kl=process.kl_at(standardise(query), index).item(),
        similarity=torch.cosine_similarity(standardise(query), process.x[index], 0).item(),
        values=x[index].tolist(),
        query=query.tolist(),
    )
    pair = ((x[index], f"record {settings.record}"), (query, "most revealing query"))
    images = [
        Shown(each.view(dataset.layout.shape).numpy(), name) for each, name in pair if dataset.layout.kind == "image"
    ]
    return result.model_copy(update={"reconstruction": found, "images": images})


def _most_revealing(
    process: LeaveOneOut, x: Tensor, standardise: Callable[[Tensor], Tensor], record: int, seed: int
) -> Tensor:
    """Gradient ascent within the data's range, from near the data's mean. It never sees the record itself."""
    low, high = x.amin(0), x.amax(0)
    noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(x.shape[1]))
    share = ((x.mean(0) - low) / (high - low).clamp_min(1e-30) + 0.05 * noise).clamp(0, 1).requires_grad_()
    optimizer = torch.optim.Adam([share], maximize=True)
    with progress.task("Optimising the query", _QUERY_STEPS) as update:
        for step in range(_QUERY_STEPS):
            optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / _QUERY_STEPS)
            optimizer.zero_grad()
            (process.kl_at(standardise(low + share * (high - low)), record) + 1e-30).log().backward()
            optimizer.step()
            share.data.clamp_(0, 1)
            update(step + 1, "")
    return (low + share * (high - low)).detach()
