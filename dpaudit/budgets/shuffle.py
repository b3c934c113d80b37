"""Locally private reports, passed through a shuffler."""

from dataclasses import dataclass

import numpy as np

from dpaudit.budgets.result import BudgetResult, tradeoff
from dpaudit.privacy.shuffle import shuffle_delta
from dpaudit.privacy.statement import Privacy, default_delta
from dpaudit.privacy.tradeoff import least_epsilon

_NEIGHBOURS = "replace one user's value"


@dataclass(frozen=True)
class Spec:
    """Each field is the option of the same name."""

    users: int
    local_epsilon: float
    delta: float | None
    restricted_randomiser: bool
    fpr: list[float]


def budget(spec: Spec) -> BudgetResult:
    """The central ε that shuffling gives."""

    def delta_of(epsilon: float) -> float:
        return shuffle_delta(spec.users, spec.local_epsilon, epsilon, spec.restricted_randomiser)

    delta = spec.delta or default_delta(spec.users)
    epsilon = least_epsilon(delta_of, delta, spec.local_epsilon)
    scope = "The randomiser may be any that is ε₀-locally private."
    if spec.restricted_randomiser:
        scope = "The randomiser is of the restricted class for which the clone rate 2/(e^ε₀ + 1) is proved."
    pairs = [(each, delta_of(each)) for each in (*np.linspace(0, epsilon, 40), spec.local_epsilon)]
    return BudgetResult(
        kind="shuffle",
        privacy=Privacy.of(epsilon=epsilon, delta=delta, accountant="shuffle", unit="user", neighbours=_NEIGHBOURS),
        neighbours=_NEIGHBOURS,
        assumptions=[
            "Each user sends one report through the same randomiser, and a trusted shuffler hides who sent which.",
            scope,
            "This does not cover DP-SGD with shuffled batches.",
        ],
        summary=f"Shuffling {spec.users:,} reports amplifies a local ε of {spec.local_epsilon:g}.",
        tradeoff=tradeoff(pairs, spec.fpr),
    )
