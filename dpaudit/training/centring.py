"""Deciding whether a model's features are centred, and learning how."""

from collections.abc import Iterator

import numpy as np

from dpaudit.data.kinds import kind_of
from dpaudit.errors import InputError
from dpaudit.models.centring import Centring
from dpaudit.privacy.gaussian import gaussian_mu
from dpaudit.privacy.ledger import Ledger
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.encoding.centring import CentringLooks, allow_centring, learn_centring
from dpaudit.training.encoding.learning import Budget, one_row_each
from dpaudit.training.inputs import Inputs
from dpaudit.training.spec import TrainingSpec
from dpaudit.training.start import Start

_HELPED = ("linear", "mlp")  # And any head on frozen features.


def wanted_centring(start: Start, asked: TrainingSpec) -> Centring | None:
    """The centring that this run is to learn, if any."""
    spec = start.model.spec
    if obstacle := _obstacle(start, asked):
        if asked.centring == "always":
            raise InputError(f"--centring always cannot go with {obstacle}. Leave it out.")
        return None
    is_helped = spec.head_only or spec.arch in _HELPED
    is_usual = asked.recipe.balance or (is_helped and asked.learns_preprocessing)
    is_users_choice = not spec.is_builtin or asked.model.is_normalised or kind_of(spec.layout).has_known_features
    if asked.centring == "always" or (asked.centring == "auto" and is_usual and not is_users_choice):
        return Centring(before_head=spec.head_only)
    return None


def _obstacle(start: Start, asked: TrainingSpec) -> str | None:
    spec = start.model.spec
    if start.is_pretrained or (spec.backbone and not spec.head_only):
        return "pre-trained layers that go on training, since they expect the inputs that they know"
    if spec.feature_norm:
        return "--hidden-state, which scales the features itself"
    if kind_of(spec.layout).has_columns and not (spec.head_only or spec.text_encoder):
        return "a table, whose encoding is centred already"
    return None


def centre_privately(inputs: Inputs, budget: Budget, seed: int | None, saved: Centring | None = None) -> Ledger:
    """Give the model its centring, and return what that cost. It gets none if the budget cannot afford it."""
    model = inputs.model
    randomness = Randomness(seed, purpose="centring")
    rows = one_row_each(inputs.rows, randomness) if budget.by_user else np.arange(len(inputs))
    width = inputs.sample(1)[0].numel()
    allowed = allow_centring(gaussian_mu(budget.epsilon, budget.delta), len(rows), width, randomness)
    if allowed is None:
        model.set_centring(None)
        return ()
    looks, ledger = allowed
    if saved:
        model.set_centring(saved)
    else:
        _learn(inputs, rows, looks)
    return ledger


def centre_exactly(inputs: Inputs) -> None:
    """The same without noise, for a model that claims no privacy."""
    _learn(inputs, np.arange(len(inputs)), CentringLooks())


def _learn(inputs: Inputs, rows: np.ndarray, looks: CentringLooks) -> None:
    model = inputs.model.eval()
    assert model.spec.centring is not None
    blank = Centring(before_head=model.spec.centring.before_head)
    model.set_centring(blank)

    def batches() -> Iterator[np.ndarray]:
        for start in range(0, len(rows), 512):
            yield inputs.get(rows[start : start + 512])[0].flatten(1).float().cpu().numpy()

    mean, scale = learn_centring(batches, len(rows), looks)
    model.set_centring(blank.replace(mean=mean, scale=scale))
