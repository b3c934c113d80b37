"""The long tail within each class: how typical each test record is, and which ones privacy broke."""

import numpy as np

from dpaudit.audits.disparity.result import Disparity
from dpaudit.audits.gallery import Shown
from dpaudit.data.column import Column
from dpaudit.data.kinds import kind_of
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import Partitions
from dpaudit.evaluation.slices import slices
from dpaudit.subject.subject import Subject
from dpaudit.training.inputs import Inputs

BANDS = {"typical": 0.5, "unusual": 0.9, "rare": 1.0}  # The share of a class up to the end of each band.


def with_long_tail(disparity: Disparity, subject: Subject, images: int) -> Disparity:
    """The result with its slices by typicality, and with up to so many images that privacy broke."""
    if kind_of(subject.dataset.layout).has_known_features:
        return disparity
    examples = disparity.table
    ranks = _ranks(subject)
    bands = Column(np.searchsorted(list(BANDS.values()), ranks), tuple(BANDS))
    partitions = Partitions.of(examples.label, examples.classes, {"typicality": bands})
    return disparity.replace(
        by_typicality=slices(examples, partitions.groups["typicality"]),
        by_class_typicality=[row for cells in partitions.cells.values() for row in slices(examples, cells)],
        images=_broken_images(examples, subject.dataset.test.x, ranks, images),
    )


def _ranks(subject: Subject) -> np.ndarray:
    """Each record's place, from 0 to 1, by distance from its class's mean. The model plays no part."""
    rows, layout = subject.dataset.test, subject.dataset.layout
    inputs = Inputs(subject.model, rows, subject.device)

    def vectors(indices: np.ndarray) -> np.ndarray:
        x = rows.x[indices] if kind_of(layout).is_picture else inputs.get(indices)[0].cpu().numpy()
        return x.reshape(len(x), -1).astype(np.float32)

    ranks = np.zeros(len(rows))
    for members in Column(rows.y, tuple(layout.classes)).members():
        if not len(members):
            continue
        chunks = np.array_split(members, -(-len(members) // 512))
        mean = sum(vectors(chunk).sum(0) for chunk in chunks) / len(members)
        distances = np.concatenate([np.linalg.norm(vectors(chunk) - mean, axis=1) for chunk in chunks])
        ranks[members[distances.argsort(kind="stable")]] = (np.arange(len(members)) + 0.5) / len(members)
    return ranks


def _broken_images(examples: Examples, x: np.ndarray, ranks: np.ndarray, count: int) -> list[Shown]:
    """Those that only the baseline gets right, least typical first."""
    if examples.baseline is None:
        return []
    broken = np.flatnonzero(examples.baseline.correct & ~examples.correct)
    shown = []
    for row in broken[np.argsort(-ranks[broken])][:count]:
        truth, answer = examples.classes[examples.label[row]], examples.classes[examples.prediction[row]]
        shown.append(Shown(x[row], f"{truth}, read as {answer}"))
    return shown
