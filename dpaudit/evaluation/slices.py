"""Slices as results report them, and the long table of estimates that gates, comparisons and reports read.

A slice has the fields NAME, NAME_ci and baseline_NAME for each metric of its task, and NAME_cost with NAME_cost_ci for
each that has a better direction. `privacy_cost` is the cost in the headline metric.
A cost is positive if the baseline is better.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, create_model
from pydantic.json_schema import SkipJsonSchema

from dpaudit.evaluation.estimates import Estimator
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.level import observed_over_expected
from dpaudit.evaluation.partitions import Partition, Partitions, slice_name
from dpaudit.record import Interval, Record
from dpaudit.tasks import HEADLINES, METRICS
from dpaudit.tasks.metric import Bin, Metric

HEADLINE_ROWS = 30  # A smaller slice would be the worst by chance.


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


class Estimate(NamedTuple):
    """One line of the long table: one metric in one slice."""

    slice: "Slice"
    metric: Metric
    value: float | None
    ci: Interval | None
    baseline: float | None
    cost: float | None
    cost_ci: Interval | None


def fields_of(metric: Metric) -> tuple[str, str, str, str, str]:
    """Where a slice keeps the figures of an `Estimate`. Accuracy came first, and has shorter names."""
    name = metric.name
    ci, cost = ("ci", "privacy_cost") if name == "accuracy" else (f"{name}_ci", f"{name}_cost")
    return name, ci, f"baseline_{name}", cost, f"{cost}_ci"


def _has_cost(metric: Metric) -> bool:
    return metric.better is not None


def _declared(metrics: Iterable[Metric]) -> dict[str, Any]:
    names = [name for metric in metrics for name in fields_of(metric)[: 5 if _has_cost(metric) else 3]]
    return {name: ((Interval if name.endswith("ci") else float) | None, None) for name in names}


class Rated(Record):
    """A record that gives a task's headline metric, under that metric's own name."""

    accuracy: float | None = None
    rmse: float | None = None
    loss: float | None = None  # It is the headline only where neither of those is given.

    @property
    def headline(self) -> Metric:
        """Which metric that is."""
        return next((metric for metric in HEADLINES if metric.name in self.model_fields_set), HEADLINES[0])

    @property
    def quality(self) -> Any:
        """Its value."""
        return getattr(self, self.headline.name)


class _Counted(Rated, Keyed):
    n: int
    n_ci: Interval | None = None  # Only under --report-epsilon, where `n` is noisy.
    effective_n: float | None = None  # With users or noise: the plain rows that would say as much about accuracy.

    if TYPE_CHECKING:  # The other fields follow from the tasks' metrics.

        def __getattr__(self, name: str) -> Any: ...


if TYPE_CHECKING:
    _WithMetrics = _Counted
else:
    _WithMetrics = create_model("WithMetrics", __base__=_Counted, **_declared(METRICS.values()))


class Slice(_WithMetrics):
    """How the model does on some test rows."""

    privacy_cost: float | None = None
    privacy_cost_ci: Interval | None = None
    accuracy_by_run: list[float] | None = None  # If there were several.
    rmse_by_run: list[float] | None = None
    loss_by_run: list[float] | None = None
    base_loss: float | None = None  # Of the language model that was fine-tuned.
    gain: float | None = None  # How much lower the loss is than that.
    gain_ci: Interval | None = None
    clean_accuracy: float | None = None  # Under attack: the same rows' figure without it.
    clean_rmse: float | None = None
    base_rate: float | None = None  # The share of rows that are positive.
    # Of the positive class; for a class or cell, of that class among all rows or its group's.
    observed_over_expected: float | None = None
    observed_over_expected_ci: Interval | None = None
    cap: float | None = None  # Under --report-epsilon: where the errors or losses were cut off.
    reliability: list[Bin] | None = None  # What came about against what was predicted.
    reason: str | None = None  # Why any figure here is null.

    def estimate(self, metric: Metric | None = None) -> Estimate:
        """One metric's figures: by default, the headline's."""
        metric = metric or self.headline
        return Estimate(self, metric, *(getattr(self, name, None) for name in fields_of(metric)))

    def shifted(self, metric: Metric, change: float) -> Self:
        """A copy with this added to one metric's value, and to both ends of its interval."""
        found, (value, ci, *_) = self.estimate(metric), fields_of(metric)
        assert found.value is not None
        ends = found.ci and tuple(min(max(end + change, metric.least), metric.most) for end in found.ci)
        return self.replace(**{value: found.value + change, ci: ends})

    @property
    def metrics(self) -> list[Metric]:
        """Those that were measured."""
        found = [metric for metric in METRICS.values() if metric.name in self.model_fields_set]
        # A classifier's loss is a plain mean, without the interval that makes it a language model's metric.
        return [metric for metric in found if metric is self.headline or metric not in HEADLINES]

    @property
    def by_run(self) -> list[float] | None:
        """The headline metric in each run."""
        return getattr(self, f"{self.headline.name}_by_run")

    @property
    def clean(self) -> float | None:
        """Under attack, the headline metric without it."""
        return getattr(self, f"clean_{self.headline.name}", None)

    def emptied(self) -> Self:
        """A slice of the same task with no rows."""
        return type(self).model_validate({"n": 0, self.headline.name: None, "reason": "no test rows"})

    @property
    def evidence(self) -> tuple[float, float]:
        """The hits and the independent rows behind `accuracy`."""
        assert self.accuracy is not None
        rows = self.effective_n or self.n
        return self.accuracy * rows, rows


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
        """The classes, single groups and cells that have test rows. Without any, all rows stand in."""
        return [each for each in (*self.by_class, *self.single_groups, *self.by_cell) if each.n] or [self.overall]

    def estimates(self) -> list[Estimate]:
        """The long table: every metric in every slice."""
        slices = (self.overall, *self.by_class, *self.by_group, *self.by_cell)
        return [each.estimate(metric) for each in slices for metric in each.metrics]


class Tabled(Breakdown):
    """A breakdown that keeps what it was made from."""

    outcomes: list[str] | None = None  # Which rows were right, sealed, for a later audit --against.
    # The table of records, for the gate to slice again. It never reaches a report.
    table: Annotated[SkipJsonSchema[Any], Field(exclude=True, repr=False)] = None


def worst_first(slices: Sequence[Slice]) -> list[int]:
    """The positions of the slices from the worst headline metric up, with those that have no rows last."""

    def goodness(index: int) -> float:
        each = slices[index]
        return math.inf if each.quality is None else -each.headline.badness(each.quality)

    return sorted(range(len(slices)), key=goodness)


def worst_slice(slices: Sequence[Slice]) -> Slice:
    """The one meaning of "worst slice", which tables, plots, findings, sweeps and gates all use."""
    return slices[worst_first(slices)[0]]


def large_enough(slices: Sequence[Slice]) -> list[Slice]:
    """The slices to pick a headline from. All, if none is large."""
    return [each for each in slices if each.n >= HEADLINE_ROWS] or list(slices)


def breakdown(
    examples: Examples, partitions: Partitions, positive: int | None = None, scored: bool = False
) -> Breakdown:
    """Every metric in every slice. The arguments are those of `slices`."""

    def sliced(*each: Partition) -> list[Slice]:
        return [row for partition in each for row in slices(examples, partition, positive, scored)]

    return Breakdown(
        overall=sliced(Partition.whole(len(examples)))[0],
        by_class=sliced(partitions.classes) if partitions.classes else [],
        by_group=sliced(*partitions.all_groups()),
        by_cell=sliced(*partitions.cells.values()),
    )


def overall(examples: Examples) -> Slice:
    """The metrics that need no more than the predictions, over all rows."""
    return slices(examples, Partition.whole(len(examples)))[0]


def slices(examples: Examples, partition: Partition, positive: int | None = None, scored: bool = False) -> list[Slice]:
    """The task's metrics in each slice.

    With the index of a `positive` class, they include the rates at which it is predicted. If `scored`, they include
    those of the probabilities, and the curve of what came about against what was predicted.
    """
    is_by_class = any("class_name" in key for key in partition.keys)
    has = {None: True, "positive": positive is not None and not is_by_class}
    has["scores"] = scored and examples.scores is not None
    estimator = Estimator(examples, partition, positive)
    columns: dict[str, list[Any]] = {"n": partition.count().tolist()}
    lacking: list[list[str]] = [[] for _ in partition.keys]
    for metric in (each for each in examples.task.metrics.values() if has[each.needs]):
        if metric.needs_classes and is_by_class:
            names = fields_of(metric)[: 5 if examples.baseline and examples.baseline.scores is not None else 2]
            columns |= {name: [None] * len(lacking) for name in names}
        else:
            columns |= _columns(estimator, metric)
        for reasons, value, ci in zip(lacking, *(columns[name] for name in fields_of(metric)[:2]), strict=True):
            if ci is None:
                reasons.append(metric.lacking if value is None else "too few test rows for an interval")
    columns |= _plain_columns(estimator, has["positive"])
    if has["scores"]:
        columns |= _level_columns(examples, partition, positive)
    rows = [
        key | dict(zip(columns, values, strict=True))
        for key, *values in zip(partition.keys, *columns.values(), strict=True)
    ]
    if scored and not is_by_class:
        records = examples.records(positive)  # The first run's curve stands for all.
        for row, members in zip(rows, partition.members(), strict=True):
            if len(members) and (curve := examples.task.curve(records.take(members))):
                row["reliability"] = curve
    return [_slice(row, reasons) for row, reasons in zip(rows, lacking, strict=True)]


def _columns(estimator: Estimator, metric: Metric) -> dict[str, list[Any]]:
    """One metric's fields, each with a value for every slice."""
    examples, found = estimator.examples, estimator.value(metric)
    value, ci, of_baseline, cost, cost_ci = fields_of(metric)
    columns: dict[str, list[Any]] = {}
    columns[value], columns[ci] = found.listed()
    baseline = examples.baseline
    if baseline and (metric.needs != "scores" or baseline.scores is not None):
        columns[of_baseline] = estimator.value(metric, baseline).listed()[0]
        if _has_cost(metric):
            columns[cost], columns[cost_ci] = estimator.cost(metric).listed()
    if metric is not examples.task.headline:
        return columns
    if baseline:
        columns["privacy_cost"], columns["privacy_cost_ci"] = columns[cost], columns[cost_ci]
    if examples.base:
        columns["base_loss"] = estimator.value(metric, examples.base).listed()[0]
        gain = Estimator(examples.base.beside(examples), estimator.partition).cost(metric)
        columns["gain"], columns["gain_ci"] = gain.listed()
    others = {}
    if examples.users is not None and found.effective_n is not None:
        others["effective_n"] = found.effective_n
    if examples.repeats:
        others[f"{value}_by_run"] = found.by_run.T
    if examples.clean is not None:
        others[f"clean_{value}"] = estimator.value(
            metric, Examples.of_runs([run.clean or run for run in examples.runs])
        ).values
    return columns | {name: _where_counted(each, found.n) for name, each in others.items()}


def _where_counted(values: np.ndarray, n: np.ndarray) -> list[Any]:
    return [value if count else None for value, count in zip(values.tolist(), n, strict=True)]


def _plain_columns(estimator: Estimator, has_positive: bool) -> dict[str, list[Any]]:
    """The means that are given without an interval."""
    examples, partition = estimator.examples, estimator.partition
    n = partition.count()
    columns: dict[str, list[Any]] = {}
    if examples.task.has_probabilities:  # The loss of an amount would only repeat its RMSE.
        columns["loss"] = [None] * len(n)
        if examples.loss is not None:
            loss = np.mean([np.asarray(run.loss) for run in examples.runs], 0)
            columns["loss"] = _where_counted(partition.count(loss) / np.maximum(n, 1), n)
    if has_positive:
        columns["base_rate"] = _where_counted(
            partition.count(examples.label == estimator.positive) / np.maximum(n, 1), n
        )
    return columns


def _level_columns(examples: Examples, partition: Partition, positive: int | None) -> dict[str, list[Any]]:
    """A class or cell is judged among all rows of its group, since its own were chosen by their outcome."""
    if not examples.task.has_classes or (positive is None and "class_name" not in partition.keys[0]):
        return {}
    rows_of_group: dict[str, list[np.ndarray]] = {}
    for key, rows in zip(partition.keys, partition.members(), strict=True):
        rows_of_group.setdefault(str(key.get("group")), []).append(rows)
    levels = []
    for key in partition.keys:
        rows = np.concatenate(rows_of_group[str(key.get("group"))])
        outcome = examples.classes.index(key["class_name"]) if "class_name" in key else positive
        assert outcome is not None
        levels.append(observed_over_expected(examples, rows, outcome) if len(rows) else (None, None))
    ratios, intervals = zip(*levels, strict=True)
    return {"observed_over_expected": list(ratios), "observed_over_expected_ci": list(intervals)}


def _slice(fields: dict[str, Any], reasons: list[str]) -> Slice:
    if not fields["n"]:
        reasons = ["no test rows"]
    elif fields.get("loss", 0) is None:
        reasons = [*reasons, "no loss was computed"]
    return Slice(**fields, reason="; ".join(dict.fromkeys(reasons))) if reasons else Slice(**fields)
