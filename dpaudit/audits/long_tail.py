"""The long tail within each class: how typical each test record is, and which ones privacy broke."""

from typing import Any

import numpy as np

from dpaudit.audits.disparity import Shown
from dpaudit.audits.subject import Subject
from dpaudit.data.column import Column
from dpaudit.errors import InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import Partitions
from dpaudit.evaluation.slices import slices
from dpaudit.training.inputs import Inputs

BANDS = {"typical": 0.5, "unusual": 0.9, "rare": 1.0}  # The share of a class up to the end of each band.


def _ranks(subject: Subject) -> np.ndarray:
    """Each record's place, from 0 to 1, by distance from its class's mean. The model plays no part."""
    rows = subject.dataset.test
    inputs = Inputs(subject.model, rows, subject.device)

    def vectors(indices: np.ndarray) -> np.ndarray:
        x = rows.x[indices] if subject.dataset.layout.kind == "image" else inputs.get(indices)[0].cpu().numpy()
        return x.reshape(len(x), -1).astype(np.float32)

    ranks = np.zeros(len(rows))
    for members in Column(rows.y, tuple(subject.dataset.layout.classes)).members():
        if len(members):
            chunks = np.array_split(members, -(-len(members) // 512))
            mean = sum(vectors(chunk).sum(0) for chunk in chunks) / len(members)
            distances = np.concatenate([np.linalg.norm(vectors(chunk) - mean, axis=1) for chunk in chunks])
            ranks[members[distances.argsort(kind="stable")]] = (np.arange(len(members)) + 0.5) / len(members)
    return ranks


def long_tail(subject: Subject, examples: Examples) -> dict[str, Any]:
    """The fields of a disparity result that need the records themselves."""
    if subject.settings.show_images and subject.dataset.layout.kind != "image":
        raise InputError("--show-images needs image data. Leave it out.")
    if subject.dataset.layout.kind == "patches":  # Its cells are its long tail.
        return {}
    ranks = _ranks(subject)
    bands = Column(np.searchsorted(list(BANDS.values()), ranks), tuple(BANDS))
    partitions = Partitions.of(examples.label, examples.classes, {"typicality": bands})
    fields: dict[str, Any] = {
        "by_typicality": slices(examples, partitions.groups["typicality"]),
        "by_class_typicality": [row for cells in partitions.cells.values() for row in slices(examples, cells)],
    }
    if subject.settings.show_images and examples.baseline_correct is not None:
        broken = np.flatnonzero(examples.baseline_correct & ~examples.correct)
        names = examples.classes
        fields["images"] = [
            Shown(
                subject.dataset.test.x[row], f"{names[examples.label[row]]}, read as {names[examples.prediction[row]]}"
            )
            for row in broken[np.argsort(-ranks[broken])][: subject.settings.show_images]
        ]
    return fields
