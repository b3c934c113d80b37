"""What a run is expected to cost an account, from its options or from a model like it. No row is read."""

from dpaudit import notices
from dpaudit.config.run import RunConfig
from dpaudit.engine.mechanism import DEFAULT_EPSILON, DPSGD, steps_for
from dpaudit.errors import InputError
from dpaudit.privacy.accounting import calibrate, spent
from dpaudit.privacy.charging import HIDDEN_STATE, Kind, Price
from dpaudit.privacy.ledger import Budget, count_epsilon, history_of, spent_by
from dpaudit.privacy.statement import Privacy, default_delta
from dpaudit.training.checkpoint import open_header


def prices_of(config: RunConfig, kind: Kind = "model") -> list[Price]:
    """That of one run, or none if it has no privacy. A δ that follows a noisy count can only be smaller."""
    privacy = config.privacy
    if not config.is_private:
        return []
    if privacy.hidden_state:
        raise InputError(HIDDEN_STATE)
    delta, schedule = privacy.delta or default_delta(privacy.records or 1), _schedule(config)
    if privacy.sigma is not None:
        if schedule is None:  # The rest follows from the count.
            return [Price(count_epsilon(Budget(DEFAULT_EPSILON, delta)), delta, kind)]
        steps = ((privacy.sigma, *schedule),)
        return [Price(spent(steps, delta).epsilon, delta, kind, steps=steps)]
    epsilon = privacy.epsilon or DEFAULT_EPSILON
    if config.model.init and not privacy.other_people and (earlier := privacy_of_file(config.model.init)):
        return [Price(epsilon, delta, kind, earlier.own_ledgers())]
    if schedule is None:
        return [Price(epsilon, delta, kind)]
    return [Price(epsilon, delta, kind, steps=((calibrate(epsilon, *schedule, delta), *schedule),))]


def _schedule(config: RunConfig) -> tuple[float, int] | None:
    """The sample rate and the number of steps, if the options settle them."""
    records, training = config.privacy.records, config.training
    if not (records and training.batch_size and (training.steps or training.epochs)):
        return None
    batch_size = min(training.batch_size, records)
    return batch_size / records, steps_for(training.steps, training.epochs, 1, records, batch_size)


def prices_like(privacy: Privacy | None) -> list[Price]:
    """That of training a private model's recipe again, for a study."""
    if not (privacy and privacy.epsilon and privacy.delta):
        return []
    return [Price(privacy.stages[-1].epsilon if privacy.stages else privacy.epsilon, privacy.delta, "study")]


def prices_of_steps(mechanism: DPSGD) -> list[Price]:
    """The same for a mechanism's steps alone, if they have noise."""
    if mechanism.noise is None:
        return []
    ledger, delta = (mechanism.entry(),), mechanism.noise.delta
    return [Price(spent_by(ledger, delta).epsilon, delta, "study", steps=history_of(ledger))]


def privacy_of_file(path: str) -> Privacy | None:
    """What a model file of dpaudit's says. Whoever opens any other to use it will say what is wrong with it."""
    try:
        with notices.ignored():
            return open_header(path).privacy
    except InputError:
        return None
