"""What a run is expected to cost an account, from its options or from a model like it. No row is read."""

from dpaudit import notices
from dpaudit.config.run import RunConfig
from dpaudit.engine.mechanism import DEFAULT_EPSILON, DPSGD, steps_for
from dpaudit.errors import InputError
from dpaudit.privacy.accounting import spent
from dpaudit.privacy.charging import HIDDEN_STATE, Kind, Price
from dpaudit.privacy.ledger import Budget, count_epsilon, spent_by
from dpaudit.privacy.statement import Privacy, default_delta
from dpaudit.training.checkpoint import open_header


def prices_of(config: RunConfig, kind: Kind = "model") -> list[Price]:
    """That of one run, or none if it has no privacy. A δ that follows a noisy count can only be smaller."""
    privacy, training = config.privacy, config.training
    if not config.is_private:
        return []
    if privacy.hidden_state:
        raise InputError(HIDDEN_STATE)
    delta = privacy.delta or default_delta(privacy.records or 1)
    if privacy.sigma is None:
        earlier = privacy_of_file(config.model.init) if config.model.init and not privacy.other_people else None
        return [Price(privacy.epsilon or DEFAULT_EPSILON, delta, kind, earlier.own_ledgers() if earlier else ())]
    if not (privacy.records and training.batch_size and (training.steps or training.epochs)):
        return [Price(count_epsilon(Budget(DEFAULT_EPSILON, delta)), delta, kind)]  # The rest follows from the count.
    batch_size = min(training.batch_size, privacy.records)
    steps = steps_for(training.steps, training.epochs, 1, privacy.records, batch_size)
    return [Price(spent(((privacy.sigma, batch_size / privacy.records, steps),), delta).epsilon, delta, kind)]


def prices_like(privacy: Privacy | None) -> list[Price]:
    """That of training a private model's recipe again, for a study."""
    if not (privacy and privacy.epsilon and privacy.delta):
        return []
    return [Price(privacy.stages[-1].epsilon if privacy.stages else privacy.epsilon, privacy.delta, "study")]


def prices_of_steps(mechanism: DPSGD) -> list[Price]:
    """The same for a mechanism's steps alone, if they have noise."""
    noise = mechanism.noise
    return [Price(spent_by((mechanism.entry(),), noise.delta).epsilon, noise.delta, "study")] if noise else []


def privacy_of_file(path: str) -> Privacy | None:
    """What a model file of dpaudit's says. Whoever opens any other to use it will say what is wrong with it."""
    try:
        with notices.ignored():
            return open_header(path).privacy
    except InputError:
        return None
