"""The budget that a run's noisy looks take their shares of."""

from dpaudit.data.survey import Survey
from dpaudit.errors import InputError
from dpaudit.privacy.accounting import spent
from dpaudit.privacy.ledger import Ledger, spent_by
from dpaudit.privacy.looks import Budget
from dpaudit.privacy.randomness import keyed
from dpaudit.privacy.statement import default_delta
from dpaudit.training.defaults import DEFAULT_EPSILON, rough_schedule
from dpaudit.training.mechanisms import MECHANISMS
from dpaudit.training.spec import TrainingSpec

_LEAST_LEFT = 0.04  # Of μ². With less, a new stage would have over five times the noise of a whole run.
_LEAST_SURVEYED_EPSILON = 1.0  # Under --sigma. With less, few classes could be named.


def _delta(asked: TrainingSpec, units: int | None) -> float:
    return asked.target.delta or default_delta(units or 1)


def budget_of(asked: TrainingSpec, earlier: Ledger, units: int | None) -> Budget:
    """That of the target ε, less what `earlier` stages spent. `units` is None until they are counted."""
    delta = _delta(asked, units)
    budget = Budget(asked.target.epsilon or DEFAULT_EPSILON, delta, MECHANISMS[asked.mechanism].replaces, earlier)
    if earlier and budget.mu**2 < _LEAST_LEFT * budget.whole_mu**2:
        raise InputError(
            f"Earlier training has spent ε = {spent_by(earlier, delta).epsilon:.3g} already, which leaves too little "
            f"of ε = {budget.epsilon:.4g} to learn from. Raise --epsilon, which is for all stages together. If that "
            "training saw none of these people, say so with --other-people."
        )
    return budget


def budget_on_top(asked: TrainingSpec, epsilon: float, units: int | None) -> Budget:
    """For a run that names its noise: the looks take their usual shares of `epsilon`, on top of what its steps cost."""
    return Budget(max(epsilon, 1e-6), _delta(asked, units), MECHANISMS[asked.mechanism].replaces)


def survey_for(asked: TrainingSpec, earlier: Ledger, has_columns: bool) -> Survey | None:
    """What learns the data's shape within ε. None if the run may read it exactly."""
    if not asked.learns_preprocessing:
        return None

    def budget_for(units: int | None) -> Budget:
        if asked.target.sigma is None:
            return budget_of(asked, earlier, units)
        if units is None or MECHANISMS[asked.mechanism].replaces:  # No cost of the steps is known to go by.
            return budget_on_top(asked, DEFAULT_EPSILON, units)
        # The model is not known yet, and with it the usual recipe.
        sample_rate, steps = rough_schedule(asked.recipe, units, has_columns)
        epsilon = spent(((asked.target.sigma, sample_rate, steps),), _delta(asked, units)).epsilon
        return budget_on_top(asked, max(epsilon, _LEAST_SURVEYED_EPSILON), units)

    return Survey(budget_for, keyed(asked.seed_for_looks, "survey"), asked.records)
