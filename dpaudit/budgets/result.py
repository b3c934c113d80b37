"""The result of `budget`."""

from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal

from dpaudit.privacy.tradeoff import best_true_positive_rates
from dpaudit.record import Record
from dpaudit.results import Result

_USUAL_RATES = (0.0001, 0.001, 0.01, 0.05, 0.1, 0.25, 0.5)


class Attainable(Record):
    """No attack with this false-positive rate can exceed this true-positive rate."""

    fpr: float
    tpr: float


class Series(Record):
    """Several figures against one variable. A figure whose conditions fail is left out, and `refused` says why."""

    title: str
    variable: str
    unit: str
    points: list[float]
    values: dict[str, list[float]]


class BudgetResult(Result):
    """The answer of `budget`."""

    command: Literal["budget"] = "budget"
    shows_private_data: ClassVar[bool] = False
    kind: str
    neighbours: str
    assumptions: list[str]
    summary: str
    tradeoff: list[Attainable] | None = None
    series: list[Series] | None = None
    # To set beside the ε. None of them is a guarantee for this mechanism.
    epsilon_lower_bound: float | None = None  # Of shuffled batches: no analysis can give less.
    poisson_epsilon: float | None = None  # The figure that is wrongly quoted for them.
    one_run_epsilon: float | None = None  # Of a search.
    composed_epsilon: float | None = None  # Of its mean number of runs, if all are shown.
    refused: dict[str, str] | None = None


def tradeoff(pairs: Iterable[tuple[float, float]], false_positive_rates: Sequence[float]) -> list[Attainable]:
    """The best possible attack on a mechanism with these (ε, δ) pairs, at these rates or the usual ones."""
    rates = sorted(false_positive_rates or _USUAL_RATES)
    best = best_true_positive_rates(pairs, rates)
    return [Attainable(fpr=fpr, tpr=tpr) for fpr, tpr in zip(rates, best, strict=True)]
