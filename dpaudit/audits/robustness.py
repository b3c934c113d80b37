"""How much accuracy survives an adversary, and for whom?"""

from typing import TYPE_CHECKING, Literal

import numpy as np

from dpaudit.audits.results import Result
from dpaudit.config import Settings
from dpaudit.data.dataset import Layout
from dpaudit.evaluation.slices import Breakdown, Slice, breakdown, overall, partitions_of
from dpaudit.record import Record

if TYPE_CHECKING:
    from dpaudit.audits.subject import Subject

# In the data's units, or as shares of each column's range on a table.
DEFAULT_RADII = {"linf": [0.01, 0.02, 0.05], "l2": [0.1, 0.25, 0.5]}
_COLOUR_RADII = [1 / 255, 2 / 255, 4 / 255]


class AtRadius(Breakdown):
    """Accuracy here is robust accuracy, and loss the highest that was found."""

    norm: Literal["linf", "l2"]
    radius: float
    broken_by: dict[str, int]
    masked_gradients: str | None = None  # Why the true robust accuracy may be far lower.


class Robustness(Record):
    clean: Slice
    strength: str
    results: list[AtRadius]


class AttackResult(Robustness, Result):
    command: Literal["attack"] = "attack"


def measure_robustness(subject: "Subject") -> Robustness:
    from dpaudit.attacks.run import attack_rows
    from dpaudit.evaluation.predict import predict

    settings, rows = subject.settings, subject.dataset.test
    clean, baseline_clean = subject.examples, subject.baseline_examples
    if settings.attack_rows and settings.attack_rows < len(rows):
        rows = rows.take(attacked_sample(len(rows), settings))
        clean = predict(subject.model, rows, subject.device)
        baseline_clean = predict(subject.baseline_model, rows, subject.device) if subject.baseline_model else None
    radii = settings.radius or default_radii(subject.dataset.layout, settings.norm)
    _warn_of_huge_radius(subject, max(radii))
    attacked = attack_rows(subject.model, rows, clean, radii, settings)
    beside = [None] * len(attacked)
    if subject.baseline_model and baseline_clean:
        # Only the baseline's accuracy is reported, which is quicker to find.
        quick = settings.replace(accuracy_only=True)
        baseline = attack_rows(subject.baseline_model, rows, baseline_clean, radii, quick)
        beside = [each.examples for each in baseline]  # type: ignore[misc]
        if masked := next((each.masking for each in baseline if each.masking), None):
            subject.warnings.append(f"The baseline's gradients look masked ({masked}), so it may be less robust.")
    partitions = partitions_of(clean)
    subject.warnings += partitions.warnings
    results = []
    for each, other in zip(attacked, beside, strict=True):
        fields = breakdown(each.examples.beside(other), partitions).fields()
        fields |= {"masked_gradients": each.masking} if each.masking else {}
        results.append(AtRadius(**fields, norm=settings.norm, radius=each.radius, broken_by=each.broken_by))
    if masked := next((each.masking for each in attacked if each.masking), None):
        subject.warnings.append(
            f"The gradients look masked: {masked}. The true robust accuracy may be far lower, so no gate passes on it. "
            "Attack a version without rounding, a saturated softmax or randomness."
        )
    return Robustness(clean=overall(clean.beside(baseline_clean)), strength=settings.strength, results=results)


def attacked_sample(rows: int, settings: Settings) -> np.ndarray:
    """The same rows for every model of one data set, so that their figures can be compared."""
    return np.sort(np.random.default_rng(settings.split_seed).permutation(rows)[: settings.attack_rows])


def default_radii(layout: Layout, norm: str) -> list[float]:
    if layout.kind == "table":
        return DEFAULT_RADII["linf"]
    is_colour = layout.kind == "image" and layout.shape[0] == 3 and norm == "linf"
    width = layout.bounds[1] - layout.bounds[0] if layout.bounds else 1.0
    return [width * radius for radius in (_COLOUR_RADII if is_colour else DEFAULT_RADII[norm])]


def _warn_of_huge_radius(subject: "Subject", radius: float) -> None:
    layout = subject.dataset.layout
    width = 1.0 if layout.kind == "table" else layout.bounds[1] - layout.bounds[0] if layout.bounds else np.inf
    if subject.settings.norm == "linf" and radius >= width:
        hint = "On a table it is a share of each column's range." if layout.kind == "table" else "Did you mean R/255?"
        subject.warnings.append(f"The radius {radius:g} spans the whole input range. {hint}")
