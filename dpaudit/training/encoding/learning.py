"""Learning a model's preprocessing, with noise or for a twin without, and giving the model what was learnt."""

import numpy as np

from dpaudit import notices
from dpaudit.data.dataset import Layout, Rows
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.privacy.looks import Allowance
from dpaudit.privacy.randomness import Randomness, keyed
from dpaudit.training.building import untrained_copy
from dpaudit.training.encoding import columns, scales
from dpaudit.training.encoding.allowance import Looks, allow


def _learn(spec: ModelSpec, x: np.ndarray, units: int, looks: Looks) -> tuple[Layout, list[str]]:
    if spec.has_knots:
        return columns.learn_columns(spec.layout, x, looks)
    return scales.learn_scales(spec.layout, x, units, looks)


def learn_privately(model: Classifier, rows: Rows, units: int, allowance: Allowance, seed: int | None) -> Classifier:
    """The model with its encoding. `seed` is for its first weights, if their number depends on that."""
    spec = model.spec
    x = rows.x if rows.users is None else rows.x[one_row_each(rows, allowance)]
    needs = columns.needs_of(spec.layout) if spec.has_knots else scales.needs_of(spec.layout, units)
    layout, unaffordable = _learn(spec, x, units, allow(needs, units, allowance))
    if unaffordable:
        notices.warn("columns-unaffordable", columns=unaffordable)
    return encoded_by(model, layout, seed)


def encoded_by(model: Classifier, layout: Layout, seed: int | None) -> Classifier:
    """The model with an encoding that was learnt with noise."""
    spec = model.spec.replace(layout=layout, preprocessing="private")
    if spec.has_knots:
        return untrained_copy(build_classifier(spec), seed)
    return build_classifier(spec, model.net)


def one_row_each(rows: Rows, allowance: Allowance) -> np.ndarray:
    """The index of one of each user's rows, at random, so that a user weighs as much as a record does."""
    if rows.users is None:
        return np.arange(len(rows))
    order = Randomness(keyed(allowance.seed, "one row each")).permutation(len(rows))
    _, first = np.unique(rows.users.codes[order], return_index=True)
    return order[first]


def without_noise(model: Classifier, rows: Rows) -> Classifier:
    """An untrained model whose preprocessing is learnt the same way from exact counts, for a twin."""
    spec = model.spec
    layout, _ = _learn(spec, rows.x, len(rows), Looks())
    spec = spec.replace(layout=layout, preprocessing=None)
    return build_classifier(spec, None if spec.is_builtin else model.net)
