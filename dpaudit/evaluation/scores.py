"""What accuracy hides: how well the probabilities rank rows, and whether they mean what they say.

Each metric comes with every row's influence on it, from which intervals follow for rows, users and pairs of models.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from dpaudit import stats
from dpaudit.evaluation.examples import Examples
from dpaudit.record import Interval, Record

BINS = 10


@dataclass(frozen=True)
class Figure:
    """`influence` sums to zero. `units` is how many rows the figure rests on, and `bias` how much chance adds to it."""

    value: float
    influence: np.ndarray
    units: int
    bias: float = 0.0
    most: float = 1.0


class Bin(Record):
    """Rows with similar probabilities: the mean one, and how often the event came about."""

    n: int
    predicted: float
    observed: float


def auc(scores: np.ndarray, label: np.ndarray, positive: int) -> Figure | None:
    """With more than two classes, the mean of each present class against the rest."""
    counts = np.bincount(label, minlength=scores.shape[1])
    present = np.flatnonzero(counts)
    if len(present) < 2:
        return None
    classes = [positive] if scores.shape[1] == 2 else present.tolist()
    value, influence = 0.0, np.zeros(len(label))
    for index in classes:
        is_own = label == index
        own, others = scores[is_own, index], scores[~is_own, index]
        wins, losses = share_below(own, np.sort(others)), 1 - share_below(others, np.sort(own))
        value += wins.mean()
        influence[is_own] += (wins - wins.mean()) / len(own)
        influence[~is_own] += (losses - wins.mean()) / len(others)
    units = counts[present].min() * len(classes)
    return Figure(value / len(classes), influence / len(classes), int(units))


def share_below(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """For each value, the share of `ordered` below it. A tie counts as half."""
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2 / len(ordered)


def brier(scores: np.ndarray, label: np.ndarray, positive: int) -> Figure:
    """The mean squared error of the probabilities. Of two classes, only one counts."""
    own = scores[np.arange(len(label)), label].astype(float)
    is_binary = scores.shape[1] == 2
    errors = (1 - own) ** 2 if is_binary else np.square(scores).sum(1, dtype=float) - 2 * own + 1
    return Figure(errors.mean(), (errors - errors.mean()) / len(label), len(label), most=1.0 if is_binary else 2.0)


def _forecasts(scores: np.ndarray, label: np.ndarray, positive: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's probability, whether its event came about, and its bin."""
    event = positive if scores.shape[1] == 2 else scores.argmax(1)
    probability = scores[np.arange(len(label)), event].astype(float)
    return probability, label == event, np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], probability)


def calibration_error(scores: np.ndarray, label: np.ndarray, positive: int) -> Figure:
    """The mean distance of the reliability curve from the diagonal: of the positive class, or of the predicted one."""
    probability, happened, bins = _forecasts(scores, label, positive)
    residuals = happened - probability
    excess = np.bincount(bins, residuals, BINS)
    signed = np.sign(excess)[bins] * residuals
    # In a calibrated bin the excess is noise, whose size still adds up.
    noise = np.sqrt(np.bincount(bins, np.maximum(residuals**2, probability * (1 - probability)), BINS))
    bias = math.sqrt(2 / math.pi) * noise.sum() / len(label)
    return Figure(signed.mean(), (signed - signed.mean()) / len(label), len(label), bias)


def reliability(scores: np.ndarray, label: np.ndarray, positive: int) -> list[Bin]:
    """The bins that hold any rows."""
    probability, happened, bins = _forecasts(scores, label, positive)
    n, predicted, observed = (np.bincount(bins, weights, BINS) for weights in (None, probability, happened))
    return [Bin(n=n[i], predicted=predicted[i] / n[i], observed=observed[i] / n[i]) for i in np.flatnonzero(n)]


_METRICS: dict[str, Callable[[np.ndarray, np.ndarray, int], Figure | None]] = {
    "auc": auc,
    "brier": brier,
    "calibration_error": calibration_error,
}


def score_fields(examples: Examples, rows: np.ndarray, positive: int | None, is_one_class: bool) -> dict[str, Any]:
    """A slice's fields. Among rows chosen by their true class, neither ranking nor calibration means anything."""
    by_run = [_fields_of_run(run, rows, positive, is_one_class) for run in examples.paired_runs()]
    fields = dict(by_run[0])  # Its reliability curve stands for all.
    for name in (
        name.removesuffix("_ci") for name, ci in by_run[0].items() if name.endswith("_ci") and ci and len(by_run) > 1
    ):
        values = [run[name] for run in by_run]
        low, high = np.mean([run[f"{name}_ci"] for run in by_run], 0).tolist()
        most = 2.0 if name.startswith("brier") else 1.0
        ci = stats.widen_for_seeds((low, high), values, -most if name.endswith("_cost") else 0, most)
        fields |= {name: float(np.mean(values)), f"{name}_ci": ci}
    if examples.recipe is not None:
        of_recipe = score_fields(examples.recipe, rows, positive, is_one_class)
        fields |= {
            name: stats.covering(ci, of_recipe[name]) for name, ci in fields.items() if name.endswith("_cost_ci") and ci
        }
    return fields


def _fields_of_run(examples: Examples, rows: np.ndarray, positive: int | None, is_one_class: bool) -> dict[str, Any]:
    assert examples.scores is not None
    event = positive if positive is not None and positive < examples.scores.shape[1] else 1
    label, scores = examples.label[rows], examples.scores[rows]
    users = None if examples.users is None else examples.users.codes[rows]
    baseline = examples.baseline.scores if examples.baseline else None
    fields: dict[str, Any] = {}
    for name, metric in _METRICS.items():
        applies = len(rows) and (name == "brier" or not is_one_class)
        own = metric(scores, label, event) if applies else None
        fields |= {name: own and float(own.value), f"{name}_ci": own and _interval(own, users)}
        if baseline is not None:
            other = own and metric(baseline[rows], label, event)
            pair = (other, own) if name == "auc" else (own, other)  # A cost is positive if the model is worse.
            cost, ci = _difference(pair[0], pair[1], users) if pair[0] and pair[1] else (None, None)
            fields |= {f"{name}_cost": cost, f"{name}_cost_ci": ci}
    if len(rows) and not is_one_class:
        fields["reliability"] = reliability(scores, label, event)
    return fields


def _margin(influence: np.ndarray, units: int, users: np.ndarray | None) -> tuple[float, float]:
    """Half an interval's width, and by how much users have widened it."""
    by_rows = math.sqrt(influence @ influence)
    draws, spread = len(influence), by_rows
    if users is not None:
        owner = np.unique(users, return_inverse=True)[1]
        draws = int(len(users) ** 2 / np.square(np.bincount(owner)).sum())
        spread = max(by_rows, float(np.linalg.norm(np.bincount(owner, influence))))
    draws = max(2, min(draws, units))
    # One more unit of the worst kind, so that a small sample without errors is not called certain.
    error = math.hypot(spread * math.sqrt(draws / (draws - 1)), 1 / (draws + 1))
    return float(special.stdtrit(draws - 1, 1 - stats.TAIL)) * error, spread / by_rows if by_rows else 1.0


def _interval(figure: Figure, users: np.ndarray | None) -> Interval:
    margin, widening = _margin(figure.influence, figure.units, users)
    return max(0.0, figure.value - margin - widening * figure.bias), min(figure.most, figure.value + margin)


def _difference(first: Figure, second: Figure, users: np.ndarray | None) -> tuple[float, Interval]:
    margin, widening = _margin(first.influence - second.influence, first.units, users)
    value = float(first.value - second.value)
    low, high = value - margin - widening * first.bias, value + margin + widening * second.bias
    return value, (max(-first.most, low), min(first.most, high))
