"""Learning a model's preprocessing, with noise or for a twin without, and giving the model what was learnt."""

from dataclasses import dataclass

import numpy as np

from dpaudit import notices
from dpaudit.data.dataset import Layout, Rows
from dpaudit.data.kinds import kind_of
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.privacy.ledger import Ledger
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.building import untrained_copy
from dpaudit.training.encoding import columns, scales
from dpaudit.training.encoding.allowance import Looks, allow


@dataclass(frozen=True)
class Budget:
    """The whole run's ε and δ, of which the preprocessing takes a part."""

    epsilon: float
    delta: float
    replaces: bool  # Whether a neighbour swaps one record for another.
    by_user: bool


def _has_knots(spec: ModelSpec) -> bool:
    return kind_of(spec.layout).has_columns and spec.is_builtin


def _learn(spec: ModelSpec, x: np.ndarray, looks: Looks) -> tuple[Layout, list[str]]:
    learn = columns.learn_columns if _has_knots(spec) else scales.learn_scales
    return learn(spec.layout, x, looks)


def learn_privately(
    model: Classifier, rows: Rows, budget: Budget, seed: int | None, saved: Layout | None = None
) -> tuple[Classifier, Ledger]:
    """The model with its preprocessing, and what that cost. A resumed run has its `saved` one, and looks no more."""
    spec = model.spec
    randomness = Randomness(seed, purpose="preprocessing")
    x = rows.x[one_row_each(rows, randomness)] if budget.by_user else rows.x
    needs = columns.needs_of(spec.layout) if _has_knots(spec) else scales.needs_of(spec.layout, len(x))
    looks, ledger = allow(needs, budget.epsilon, budget.delta, len(x), budget.replaces, randomness)
    layout, unaffordable = (saved, []) if saved else _learn(spec, x, looks)
    if unaffordable:
        notices.warn("columns-unaffordable", columns=unaffordable)
    spec = spec.replace(layout=layout, preprocessing="private")
    if _has_knots(spec):
        return untrained_copy(build_classifier(spec), seed), ledger
    return build_classifier(spec, model.net), ledger


def one_row_each(rows: Rows, randomness: Randomness) -> np.ndarray:
    """The index of one of each user's rows, at random, so that a user weighs as much as a record does."""
    assert rows.users is not None
    order = randomness.permutation(len(rows))
    _, first = np.unique(rows.users.codes[order], return_index=True)
    return order[first]


def without_noise(model: Classifier, rows: Rows) -> Classifier:
    """An untrained model whose preprocessing is learnt the same way from exact counts, for a twin."""
    spec = model.spec
    layout, _ = _learn(spec, rows.x, Looks())
    spec = spec.replace(layout=layout, preprocessing=None)
    return build_classifier(spec, None if spec.is_builtin else model.net)
