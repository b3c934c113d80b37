"""Ranking training records by their leave-one-out distinguishability."""

from dataclasses import dataclass

import numpy as np
import torch

from dpaudit import notices
from dpaudit.audits.exposure.leave_one_out import make_kernel
from dpaudit.audits.exposure.process import Process
from dpaudit.audits.exposure.result import Exposed, ExposureResult, Reconstruction, SliceExposure
from dpaudit.audits.gallery import Shown
from dpaudit.data.dataset import Dataset, Layout, Rows
from dpaudit.data.kinds import kind_of
from dpaudit.errors import InputError
from dpaudit.evaluation.metrics import Metric, estimate
from dpaudit.evaluation.partitions import Partition, Partitions
from dpaudit.privacy.statement import Privacy


@dataclass(frozen=True)
class ExposureSpec:
    """With a `record`, the query that reveals most about it is also found."""

    kernel: str
    activation: str
    depth: int
    ridge: float
    max_records: int
    top: int
    record: int | None
    sample_seed: int
    seed: int

    @property
    def kernel_name(self) -> str:
        """The kernel, with the settings that matter to it."""
        return f"nngp ({self.activation}, depth {self.depth})" if self.kernel == "nngp" else self.kernel


def measure_exposure(dataset: Dataset, spec: ExposureSpec) -> ExposureResult:
    """The most exposed training records, and the mean exposure of each class and group."""
    rows, classes = _rows_to_score(dataset.train, spec), dataset.layout.classes
    assert rows.origin is not None
    process = Process(dataset.layout, rows, make_kernel(spec.kernel, spec.activation, spec.depth), spec.ridge)
    distance, kl = (each.numpy() for each in process.leave_one_out.scores())
    records = [
        Exposed(
            record=int(rows.origin[row]),
            class_name=classes[rows.y[row]],
            group={name: group.names[group.codes[row]] for name, group in rows.groups.items()},
            kl=kl[row],
            mean_distance=distance[row],
        )
        for row in np.argsort(-distance, kind="stable")[: spec.top]
    ]
    figures = {"mean_distance": distance, "mean_kl": kl, "top_share": distance >= np.quantile(distance, 0.9)}
    partitions = Partitions.of(rows.y, classes, rows.groups, cross=False)
    result = ExposureResult(
        kernel=spec.kernel_name,
        scored=len(rows),
        records=records,
        by_class=_sliced(figures, partitions.classes),
        by_group=[each for groups in partitions.groups.values() for each in _sliced(figures, groups)],
        privacy=Privacy.unknown("exposure ranks records with no model, and is not an ε"),
        setup={"data": dataset.name, "training rows": f"{len(dataset.train):,}", "ridge": f"{spec.ridge:g}"},
    )
    if spec.record is None:
        return result
    row = int(np.flatnonzero(rows.origin == spec.record)[0])
    found = _reconstruction(process, row, spec.record, kl[row], spec.seed)
    return result.replace(reconstruction=found, images=_pictures(found, dataset.layout))


def _rows_to_score(rows: Rows, spec: ExposureSpec) -> Rows:
    assert rows.origin is not None
    if spec.record is not None and spec.record not in rows.origin:
        raise InputError(f"--record {spec.record} is not a training row. Take a number from the list of most exposed.")
    if len(rows) <= spec.max_records:
        return rows
    notices.warn("records-sampled", scored=spec.max_records, rows=len(rows))
    priority = np.random.default_rng(spec.sample_seed).random(len(rows))
    priority[rows.origin == spec.record] = -1
    return rows.take(np.sort(priority.argsort()[: spec.max_records]))


def _sliced(figures: dict[str, np.ndarray], partition: Partition) -> list[SliceExposure]:
    means = {name: estimate(Metric(values, "mean"), partition).values for name, values in figures.items()}
    found = []
    for index, (key, n) in enumerate(zip(partition.keys, partition.count().tolist(), strict=True)):
        fields = {name: values[index] for name, values in means.items()}
        if not n:
            fields = dict.fromkeys(means) | {"reason": "no scored rows"}
        found.append(SliceExposure(**key, n=n, **fields))
    return found


def _reconstruction(process: Process, row: int, record: int, record_kl: float, seed: int) -> Reconstruction:
    query, values = process.most_revealing(row, seed), process.x[row]
    return Reconstruction(
        record=record,
        record_kl=record_kl,
        query_kl=process.kl_at(query, row).item(),
        similarity=torch.cosine_similarity(process.standardised(query), process.standardised(values), 0).item(),
        values=values.tolist(),
        query=query.tolist(),
    )


def _pictures(found: Reconstruction, layout: Layout) -> list[Shown]:
    if not kind_of(layout).is_picture:
        return []
    return [
        Shown(np.reshape(found.values, layout.shape), f"record {found.record}"),
        Shown(np.reshape(found.query, layout.shape), "most revealing query"),
    ]
