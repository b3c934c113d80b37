"""Slices as results report them: counts, accuracy, loss and the cost of privacy, each with its interval."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from dpaudit.evaluation import metrics
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.level import observed_over_expected
from dpaudit.evaluation.metrics import Metric, estimate
from dpaudit.evaluation.partitions import Partition, Partitions, slice_name
from dpaudit.evaluation.scores import Bin, score_fields
from dpaudit.record import Interval, Record


class Keyed(Record):
    """A figure about one class, one group, or one class within a group."""

    class_name: str | None = Field(default=None, alias="class")
    group: dict[str, str] | None = None

    @property
    def name(self) -> str:
        """A name for a table whose header says what it names."""
        return slice_name(self.class_name, self.group)

    @property
    def title(self) -> str:
        """A name that stands alone in a sentence."""
        parts = [] if self.class_name is None else [f"class {self.class_name}"]
        parts += [f"{column} = {value}" for column, value in (self.group or {}).items()]
        return ", ".join(parts) or "overall"

    @property
    def is_intersection(self) -> bool:
        """Whether it crosses several group columns."""
        return len(self.group or ()) > 1

    def key(self) -> dict[str, Any]:
        """The fields that name this slice, for another record about it."""
        key = {"class_name": self.class_name, "group": self.group}
        return {name: value for name, value in key.items() if value is not None}


class Slice(Keyed):
    """How the model does on some test rows."""

    n: int
    effective_n: float | None = None  # With users: the independent rows that would say as much about accuracy.
    accuracy: float | None
    ci: Interval | None
    accuracy_by_run: list[float] | None = None  # If there were several.
    loss: float | None
    clean_accuracy: float | None = None  # Under attack: the same rows' accuracy without it.
    baseline_accuracy: float | None = None
    privacy_cost: float | None = None
    privacy_cost_ci: Interval | None = None
    base_rate: float | None = None  # The share of rows that are positive.
    selection_rate: float | None = None
    selection_rate_ci: Interval | None = None
    true_positive_rate: float | None = None
    true_positive_rate_ci: Interval | None = None
    false_positive_rate: float | None = None
    false_positive_rate_ci: Interval | None = None
    baseline_selection_rate: float | None = None
    baseline_true_positive_rate: float | None = None
    baseline_false_positive_rate: float | None = None
    # Where there are scores. A cost is positive if the baseline is better.
    auc: float | None = None
    auc_ci: Interval | None = None
    auc_cost: float | None = None
    auc_cost_ci: Interval | None = None
    brier: float | None = None
    brier_ci: Interval | None = None
    brier_cost: float | None = None
    brier_cost_ci: Interval | None = None
    calibration_error: float | None = None
    calibration_error_ci: Interval | None = None
    calibration_error_cost: float | None = None
    calibration_error_cost_ci: Interval | None = None
    # Of the positive class; for a class or cell, of that class among all rows or its group's.
    observed_over_expected: float | None = None
    observed_over_expected_ci: Interval | None = None
    reliability: list[Bin] | None = None
    reason: str | None = None  # Why any figure here is null.

    @property
    def evidence(self) -> tuple[float, float]:
        """The hits and the independent rows behind `accuracy`."""
        assert self.accuracy is not None
        if self.effective_n is None and self.accuracy_by_run:
            return self.accuracy * self.n, self.n
        if self.effective_n is None:
            return round(self.accuracy * self.n), self.n
        return self.accuracy * self.effective_n, self.effective_n


class Breakdown(Record):
    """`by_group` holds each column's groups, then the intersections of all columns."""

    overall: Slice
    by_class: list[Slice]
    by_group: list[Slice]
    by_cell: list[Slice]

    @property
    def single_groups(self) -> list[Slice]:
        """The groups of any one column."""
        return [each for each in self.by_group if not each.is_intersection]

    @property
    def measured_slices(self) -> list[Slice]:
        """The classes, single groups and cells that have test rows."""
        return [each for each in (*self.by_class, *self.single_groups, *self.by_cell) if each.n]


class Tabled(Breakdown):
    """A breakdown that keeps what it was made from."""

    outcomes: list[str] | None = None  # Which rows were right, sealed, for a later audit --against.
    # The per-example table, for the gate to slice again. It never reaches a report.
    table: Annotated[SkipJsonSchema[Any], Field(exclude=True, repr=False)] = None


def _metrics_of(examples: Examples, positive: int | None) -> dict[str, Metric]:
    """Every metric that this table allows, by its field in a `Slice`."""
    found = {"accuracy": metrics.accuracy(examples)}
    if examples.clean is not None:
        found["clean_accuracy"] = metrics.across_runs(examples, lambda run: (run.clean or run).correct, "mean")
    if examples.loss is not None:
        found["loss"] = metrics.across_runs(examples, lambda run: np.asarray(run.loss), "mean")
    if examples.baseline is not None:
        found["baseline_accuracy"] = replace(metrics.accuracy(examples.baseline), form="mean")
        found["privacy_cost"] = metrics.privacy_cost(examples)
    if positive is not None:
        found["base_rate"] = Metric(examples.label == positive, "mean")
        for rate in (metrics.selection_rate, metrics.true_positive_rate, metrics.false_positive_rate):
            found[rate.__name__] = rate(examples, positive)
            if examples.baseline is not None:
                found[f"baseline_{rate.__name__}"] = replace(rate(examples.baseline, positive), form="mean")
    return found


def slices(examples: Examples, partition: Partition, positive: int | None = None) -> list[Slice]:
    """Every metric in each slice. With the index of a `positive` class, also the rates at which it is predicted."""
    counts = partition.count().tolist()
    rows = [key | {"n": n, "loss": None} for key, n in zip(partition.keys, counts, strict=True)]
    lacking: list[list[str]] = [[] for _ in rows]
    for name, metric in _metrics_of(examples, positive).items():
        found = estimate(metric, partition)
        columns = {name: found.values.tolist()}
        if metric.form != "mean":
            columns["ci" if name == "accuracy" else f"{name}_ci"] = np.column_stack(found.limits()).tolist()
        if name == "accuracy" and metric.users is not None:
            columns["effective_n"] = found.effective_n.tolist()
        if name == "accuracy" and found.by_run is not None:
            columns["accuracy_by_run"] = found.by_run.T.tolist()
        for index, n in enumerate(found.n.tolist()):
            rows[index] |= {field: values[index] if n else None for field, values in columns.items()}
            if not n:
                lacking[index].append(f"no {metric.rows_needed}")
    return [_slice(row, reasons) for row, reasons in zip(rows, lacking, strict=True)]


def _slice(fields: dict[str, Any], reasons: list[str]) -> Slice:
    if not fields["n"]:
        reasons = ["no test rows"]
    elif fields["loss"] is None:
        reasons = [*reasons, "no loss was computed"]
    return Slice(**fields, reason="; ".join(dict.fromkeys(reasons))) if reasons else Slice(**fields)


def overall(examples: Examples, positive: int | None = None) -> Slice:
    """Every metric over all rows."""
    return slices(examples, Partition.whole(len(examples)), positive)[0]


def with_scores(found: Breakdown, examples: Examples, partitions: Partitions, positive: int | None) -> Breakdown:
    """The same slices, with the metrics of the model's probabilities."""

    everyone = np.arange(len(examples))
    groups = (rows for partition in partitions.all_groups() for rows in partition.members())
    rows_of_group = {each.title: rows for each, rows in zip(found.by_group, groups, strict=True)} | {
        "overall": everyone
    }

    def scored(plain: list[Slice], of: list[Partition]) -> list[Slice]:
        members = (rows for partition in of for rows in partition.members())
        return [
            _with_level(_scored(each, examples, rows, positive), examples, rows_of_group, positive)
            for each, rows in zip(plain, members, strict=True)
        ]

    return Breakdown(
        overall=scored([found.overall], [Partition.whole(len(examples))])[0],
        by_class=scored(found.by_class, [partitions.classes]),
        by_group=scored(found.by_group, list(partitions.all_groups())),
        by_cell=scored(found.by_cell, list(partitions.cells.values())),
    )


def _scored(plain: Slice, examples: Examples, rows: np.ndarray, positive: int | None) -> Slice:
    fields = score_fields(examples, rows, positive, is_one_class=plain.class_name is not None)
    if len(rows) and fields["auc"] is None:
        fields["reason"] = "; ".join(filter(None, [plain.reason, "its rows are all of one class"]))
    return plain.replace(**fields)


def _with_level(each: Slice, examples: Examples, rows_of_group: dict[str, np.ndarray], positive: int | None) -> Slice:
    outcome = positive if each.class_name is None else examples.classes.index(each.class_name)
    if outcome is None:
        return each
    rows = rows_of_group[Keyed(group=each.group).title]
    ratio, ci = observed_over_expected(examples, rows, outcome) if len(rows) else (None, None)
    return each.replace(observed_over_expected=ratio, observed_over_expected_ci=ci)


def breakdown(examples: Examples, partitions: Partitions, positive: int | None = None) -> Breakdown:
    """Every metric in every slice."""
    return Breakdown(
        overall=overall(examples, positive),
        by_class=slices(examples, partitions.classes),
        by_group=[row for group in partitions.all_groups() for row in slices(examples, group, positive)],
        by_cell=[row for cells in partitions.cells.values() for row in slices(examples, cells)],
    )
