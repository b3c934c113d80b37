"""Choosing the members, the non-members and the population."""

from typing import NamedTuple

import numpy as np

from dpaudit.data.column import Column
from dpaudit.data.dataset import Dataset
from dpaudit.errors import InputError

MAX_MEMBERS = 10_000


class Roles(NamedTuple):
    """Disjoint rows. Members and `rest` index the training rows; the other two index the test rows."""

    members: np.ndarray
    rest: np.ndarray
    non_members: np.ndarray
    population: np.ndarray


def assign_roles(dataset: Dataset, seed: int) -> Roles:
    """Members and non-members in equal numbers from each class × group, or an attack could score on the mix alone."""
    rng = np.random.default_rng([seed, 40])
    strata = _strata(dataset)
    # A quarter of the training rows at most, and a third of the test rows is left for the population.
    sizes = np.array([min((len(inside) + 2) // 4, 2 * len(outside) // 3) for inside, outside in strata])
    sizes = np.ceil(sizes * min(1.0, MAX_MEMBERS / max(1, sizes.sum()))).astype(int)
    if sizes.sum() < 10:
        raise InputError("There are too few training or test rows of the same classes and groups to compare.")
    members, non_members, population = [], [], []
    for (inside, outside), size in zip(strata, sizes, strict=True):
        members.append(rng.permutation(inside)[:size])
        shuffled = rng.permutation(outside)
        non_members.append(shuffled[:size])
        population.append(shuffled[size : size + (size + 1) // 2])
    chosen = np.concatenate(members)
    rest = np.setdiff1d(np.arange(len(dataset.train)), chosen)
    return Roles(chosen, rest, np.concatenate(non_members), np.concatenate(population))


def _strata(dataset: Dataset) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training rows and the test rows of each combination of class and groups."""
    train, test = dataset.train, dataset.test
    columns = [np.concatenate([train.y, test.y])]
    columns += [np.concatenate([train.groups[name].codes, test.groups[name].codes]) for name in train.groups]
    distinct, codes = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    names = ("",) * len(distinct)
    train_codes, test_codes = np.split(codes.ravel(), [len(train)])
    inside, outside = Column(train_codes, names).members(), Column(test_codes, names).members()
    # A test row that equals a training row is no non-member.
    is_new = ~np.isin(test.hashes(), train.hashes())
    if is_new.mean() > 0.5:
        outside = [rows[is_new[rows]] for rows in outside]
    return list(zip(inside, outside, strict=True))
