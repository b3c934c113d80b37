"""Running membership inference: choosing the rows, scoring them, and slicing the result."""

from typing import NamedTuple

import numpy as np

from dpaudit.audits.membership import Membership, MembershipAttack
from dpaudit.audits.membership_scores import ATTACKS, Confidences
from dpaudit.audits.references import confidence, reference_confidences
from dpaudit.audits.subject import Subject
from dpaudit.data.column import Column, concatenate
from dpaudit.data.dataset import Dataset, Rows
from dpaudit.errors import InputError
from dpaudit.evaluation.partitions import Partition, Partitions
from dpaudit.evaluation.roc import Separation, roc_curve, separation

MAX_MEMBERS = 10_000


class Roles(NamedTuple):
    """Disjoint rows. Members and `rest` index the training rows; the other two index the test rows."""

    members: np.ndarray
    rest: np.ndarray
    non_members: np.ndarray
    population: np.ndarray


def assign_roles(dataset: Dataset, seed: int) -> Roles:
    """Members and non-members in equal numbers from each class × group, or an attack could score on the mix alone."""
    train, test, rng = dataset.train, dataset.test, np.random.default_rng([seed, 40])
    columns = [np.concatenate([train.y, test.y])]
    columns += [np.concatenate([train.groups[name].codes, test.groups[name].codes]) for name in train.groups]
    distinct, strata = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    names = ("",) * len(distinct)
    ins, outs = (Column(part, names).members() for part in np.split(strata.ravel(), [len(train)]))
    # A test row that equals a training row is no non-member.
    is_new = ~np.isin(test.hashes(), train.hashes())
    outs = [rows[is_new[rows]] for rows in outs] if is_new.mean() > 0.5 else outs
    sizes = np.array([min((len(a) + 2) // 4, 2 * len(b) // 3) for a, b in zip(ins, outs, strict=True)])
    sizes = np.ceil(sizes * min(1.0, MAX_MEMBERS / max(1, sizes.sum()))).astype(int)
    if sizes.sum() < 10:
        raise InputError("There are too few training or test rows of the same classes and groups to compare.")
    members, non_members, population = [], [], []
    for inside, outside, size in zip(map(rng.permutation, ins), map(rng.permutation, outs), sizes, strict=True):
        members.append(inside[:size])
        non_members.append(outside[:size])
        population.append(outside[size : size + (size + 1) // 2])
    chosen = np.concatenate(members)
    return Roles(
        chosen, np.setdiff1d(np.arange(len(train)), chosen), np.concatenate(non_members), np.concatenate(population)
    )


def score_membership(subject: Subject, names: list[str]) -> tuple[Roles, Rows, dict[str, np.ndarray]]:
    """The scores of the members, then the non-members, then the population rows."""
    dataset, count = subject.dataset, subject.settings.references
    if not len(dataset.train):
        raise InputError("Membership inference needs the model's training rows. Pass them as --data, with --test-data.")
    if subject.model.spec.personal:
        raise InputError("Membership inference does not apply to a model with personal heads, which no ε covers.")
    if count == 0 and set(names) != {"P"}:
        raise InputError("Every attack but P needs reference models. Raise --references, or pass --attack P.")
    roles = assign_roles(dataset, subject.settings.split_seed)
    a, b = dataset.train.take(roles.members), dataset.test.take(np.concatenate([roles.non_members, roles.population]))
    groups = {name: concatenate([a.groups[name], b.groups[name]]) for name in a.groups}
    scored = Rows(np.concatenate([a.x, b.x]), np.concatenate([a.y, b.y]), groups)
    rest, none = dataset.train.take(roles.rest), np.empty((0, len(scored)))
    confidences = Confidences(
        label=scored.y,
        is_population=np.arange(len(scored)) >= 2 * len(a),
        target=confidence(subject.model, scored, subject.device),
        references=reference_confidences(subject, rest, scored, count) if set(names) - {"P", "D"} else none,
        distilled=reference_confidences(subject, rest, scored, count, distilled=True) if "D" in names else none,
    )
    return roles, scored, {name: ATTACKS[name](confidences) for name in names}


def measure_membership(subject: Subject) -> Membership:
    settings = subject.settings
    asked = settings.attack or (["rmia"] if settings.references else ["p"])
    names = [name for name in ATTACKS if name.lower() in asked or "all" in asked]
    roles, scored, scores = score_membership(subject, names)
    count = len(roles.members)
    judged = scored.take(np.arange(2 * count))
    partitions = Partitions.of(judged.y, subject.dataset.layout.classes, judged.groups)

    def sliced(values: np.ndarray, partition: Partition) -> list[Separation]:
        pairs = zip(partition.keys, partition.members(), strict=True)
        return [separation(values[rows[rows < count]], values[rows[rows >= count]], **key) for key, rows in pairs]

    attacks = [
        MembershipAttack(
            **separation(values[:count], values[count : 2 * count]).fields(),
            attack=name,
            by_class=sliced(values, partitions.classes),
            by_group=[each for group in partitions.groups.values() for each in sliced(values, group)],
            roc=roc_curve(values[:count], values[count : 2 * count]),
        )
        for name, values in scores.items()
    ]
    return Membership(
        references=settings.references * (names != ["P"]), population=len(roles.population), attacks=attacks
    )
