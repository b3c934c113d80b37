"""Deciding whether a model's features are centred, and learning how."""

from collections.abc import Iterator

import numpy as np

from dpaudit.data.kinds import kind_of
from dpaudit.errors import InputError
from dpaudit.models.centring import Centring
from dpaudit.privacy.looks import Allowance
from dpaudit.training.encoding.centring import CentringLooks, allow_centring, learn_centring
from dpaudit.training.encoding.learning import one_row_each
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
    is_usual = asked.recipe.balance or (is_helped and (asked.learns_preprocessing or asked.encodes_as_if_private))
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


def centre_privately(inputs: Inputs, units: int, allowance: Allowance) -> None:
    """Give the model its centring. It gets none if the budget cannot afford it."""
    looks = allow_centring(allowance, units, width=inputs.sample(1)[0].numel())
    if looks is None:
        inputs.model.set_centring(None)
    else:
        _learn(inputs, one_row_each(inputs.rows, allowance), units, looks)


def centre_exactly(inputs: Inputs) -> None:
    """The same without noise, for a model that claims no privacy."""
    _learn(inputs, np.arange(len(inputs)), len(inputs), CentringLooks())


def _learn(inputs: Inputs, rows: np.ndarray, units: int, looks: CentringLooks) -> None:
    model = inputs.model.eval()
    assert model.spec.centring is not None
    blank = Centring(before_head=model.spec.centring.before_head)
    model.set_centring(blank)

    def batches() -> Iterator[np.ndarray]:
        for start in range(0, len(rows), 512):
            yield inputs.get(rows[start : start + 512])[0].flatten(1).float().cpu().numpy()

    mean, scale = learn_centring(batches, units, looks)
    model.set_centring(blank.replace(mean=mean, scale=scale))
