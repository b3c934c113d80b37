"""The one slicing routine: counts, accuracy, loss and the cost of privacy, each with its interval."""

from typing import Any

import numpy as np
from pydantic import Field

from dpaudit import stats
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import Partition, Partitions, slice_name
from dpaudit.record import Interval, Record


class Keyed(Record):
    """A figure about one class, one group, or one class within a group."""

    class_name: str | None = Field(default=None, alias="class")
    group: dict[str, str] | None = None

    @property
    def name(self) -> str:
        return slice_name(self.class_name, self.group)

    @property
    def title(self) -> str:
        """A name that stands alone in a sentence."""
        parts = [f"{column} = {value}" for column, value in (self.group or {}).items()]
        return ", ".join(([] if self.class_name is None else [f"class {self.class_name}"]) + parts) or "overall"


class Slice(Keyed):
    n: int
    accuracy: float | None
    ci: Interval | None
    loss: float | None
    baseline_accuracy: float | None = None
    privacy_cost: float | None = None
    privacy_cost_ci: Interval | None = None
    selection_rate: float | None = None
    selection_rate_ci: Interval | None = None
    true_positive_rate: float | None = None
    true_positive_rate_ci: Interval | None = None
    false_positive_rate: float | None = None
    false_positive_rate_ci: Interval | None = None
    reason: str | None = None  # Why any figure here is null.


class Breakdown(Record):
    """`by_group` holds each column's groups, then the intersections of all columns."""

    overall: Slice
    by_class: list[Slice]
    by_group: list[Slice]
    by_cell: list[Slice]


def binary_rates(examples: Examples, positive: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each rate, the rows that count as hits and the rows that count at all."""
    selected, actual = examples.prediction == positive, examples.label == positive
    return {
        "selection_rate": (selected, np.ones_like(selected)),
        "true_positive_rate": (selected & actual, actual),
        "false_positive_rate": (selected & ~actual, ~actual),
    }


def paired_counts(examples: Examples, partition: Partition) -> tuple[np.ndarray, np.ndarray]:
    """In each slice, the rows that only the baseline gets right, and those that only the model does."""
    baseline, correct = examples.baseline_correct, examples.correct
    assert baseline is not None
    return partition.count(baseline & ~correct), partition.count(correct & ~baseline)


def slices(examples: Examples, partition: Partition, positive: int | None = None) -> list[Slice]:
    n = partition.count()
    safe = np.maximum(n, 1)
    hits = partition.count(examples.correct)
    columns: dict[str, list[Any]] = {"n": n.tolist(), "loss": [None] * len(n)}
    reasons = np.where(n == 0, "no test rows", "" if examples.loss is not None else "no loss was computed")

    def put(name: str, values: np.ndarray, defined: np.ndarray) -> None:
        columns[name] = [value if ok else None for value, ok in zip(values.tolist(), defined, strict=True)]

    put("accuracy", hits / safe, n > 0)
    put("ci", np.column_stack(stats.proportion_limits(hits, safe)), n > 0)
    if examples.loss is not None:
        put("loss", partition.count(examples.loss) / safe, n > 0)
    if examples.baseline_correct is not None:
        lost, won = paired_counts(examples, partition)
        put("baseline_accuracy", (hits + lost - won) / safe, n > 0)
        put("privacy_cost", (lost - won) / safe, n > 0)
        put("privacy_cost_ci", np.column_stack(stats.paired_limits(lost, won, safe)), n > 0)
    if positive is not None:
        for name, (hit, counted) in binary_rates(examples, positive).items():
            k, total = partition.count(hit), partition.count(counted)
            put(name, k / np.maximum(total, 1), total > 0)
            put(f"{name}_ci", np.column_stack(stats.proportion_limits(k, np.maximum(total, 1))), total > 0)
            lacking = f"no {'positive' if name == 'true_positive_rate' else 'negative'} test rows"
            reasons = np.where((total == 0) & (n > 0), np.strings.add(lacking + "; ", reasons), reasons)
    return [
        Slice(**key, **{name: values[i] for name, values in columns.items()}, **_reason(reasons[i]))
        for i, key in enumerate(partition.keys)
    ]


def _reason(text: str) -> dict[str, Any]:
    return {"reason": str(text).removesuffix("; ")} if text else {}


def overall(examples: Examples, positive: int | None = None) -> Slice:
    return slices(examples, Partition(np.zeros(len(examples), int), [{}]), positive)[0]


def partitions_of(examples: Examples) -> Partitions:
    return Partitions.of(examples.label, examples.classes, examples.groups)


def breakdown(examples: Examples, partitions: Partitions, positive: int | None = None) -> Breakdown:
    return Breakdown(
        overall=overall(examples, positive),
        by_class=slices(examples, partitions.classes),
        by_group=[row for group in partitions.all_groups() for row in slices(examples, group, positive)],
        by_cell=[row for cells in partitions.cells.values() for row in slices(examples, cells)],
    )
