"""A search over a random number of runs, of which only the best is shown (Papernot and Steinke 2022)."""

import math
from dataclasses import dataclass

from dpaudit.budgets import dpsgd
from dpaudit.budgets.result import BudgetResult
from dpaudit.errors import InputError
from dpaudit.privacy.accounting import solve_noise, spent
from dpaudit.privacy.statement import Privacy

_SHAPES = {"logarithmic": 0.0, "geometric": 1.0, "poisson": math.inf}
_ASSUMPTIONS = [
    "The number of runs is drawn from this distribution, and stays secret.",
    "Only the best run is shown. The others and their scores stay secret.",
    "Each run's score comes from public data, or is itself private and counted in that run.",
    "Each run draws its settings independently, and none spends more than the run described.",
]


@dataclass(frozen=True)
class Spec(dpsgd.RunSpec):
    """Each field is the option of the same name. A target ε is for the whole search."""

    runs: float
    run_distribution: str


def budget(spec: Spec) -> BudgetResult:
    """The ε of the search, beside that of one run and of a fixed number."""
    if spec.sigma is None and spec.epsilon is None:
        raise InputError("budget tuning needs --sigma, or a target --epsilon.")
    if spec.sampling not in (None, "poisson"):
        raise InputError("budget tuning is for Poisson sampling. Leave out --sampling.")
    rate, steps, delta = dpsgd.schedule_of(spec)

    def epsilon_at(z: float) -> float:
        return _search_epsilon(z, rate, steps, delta, spec)

    z = spec.sigma or solve_noise(epsilon_at, spec.epsilon or 0, guess=2.0)
    fixed = math.ceil(spec.runs)
    one, composed = (spent(((z, rate, runs * steps),), delta).epsilon for runs in (1, fixed))
    figures = {"delta": delta, "noise_multiplier": z, "sample_rate": rate, "steps": steps}
    return BudgetResult(
        kind="tuning",
        privacy=Privacy.of(epsilon=epsilon_at(z), accountant="rdp", neighbours=dpsgd.NEIGHBOURS, **figures),
        neighbours=dpsgd.NEIGHBOURS,
        assumptions=[*_ASSUMPTIONS, *dpsgd.ASSUMPTIONS],
        summary=f"The best of a {spec.run_distribution} number of runs, {spec.runs:g} on average.",
        one_run_epsilon=one,
        composed_epsilon=composed,
    )


def _search_epsilon(z: float, rate: float, steps: int, delta: float, spec: Spec) -> float:
    import dp_accounting

    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z))
    run = dp_accounting.SelfComposedDpEvent(step, steps)
    search = dp_accounting.dp_event.RepeatAndSelectDpEvent(run, spec.runs, _SHAPES[spec.run_distribution])
    epsilon = float(dp_accounting.rdp.RdpAccountant().compose(search).get_epsilon(delta))
    if not math.isfinite(epsilon):
        raise InputError("The noise is too small for any finite ε. Raise --sigma.")
    return epsilon
