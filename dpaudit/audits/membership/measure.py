"""Running membership inference: scoring the rows, and slicing the result."""

import numpy as np

from dpaudit.audits.membership.references import reference_confidences
from dpaudit.audits.membership.result import Membership, MembershipAttack
from dpaudit.audits.membership.roles import Roles, assign_roles
from dpaudit.audits.membership.scores import ATTACKS, Confidences
from dpaudit.audits.membership.spec import MembershipSpec
from dpaudit.data.column import concatenate
from dpaudit.data.dataset import Dataset, Rows
from dpaudit.errors import InputError
from dpaudit.evaluation.partitions import Partition, Partitions
from dpaudit.evaluation.predict import predict
from dpaudit.evaluation.roc import Separation, roc_curve, separation
from dpaudit.subject.subject import Subject


def measure_membership(subject: Subject, spec: MembershipSpec) -> Membership:
    """How well each attack tells training rows from others, overall and in each class and group."""
    asked = spec.attacks or (("rmia",) if spec.references else ("p",))
    names = [name for name in ATTACKS if name.lower() in asked or "all" in asked]
    _check(subject, names, spec.references)
    roles = assign_roles(subject.dataset, spec.split_seed)
    scored = _scored_rows(subject.dataset, roles)
    confidences = _confidences(subject, roles, scored, names, spec)
    judged = scored.take(np.arange(2 * len(roles.members)))
    partitions = Partitions.of(judged.y, subject.dataset.layout.classes, judged.groups, cross=False)
    users = _users_of(subject.dataset, roles)
    attacks = [_judge(name, ATTACKS[name](confidences)[: len(judged)], partitions, users) for name in names]
    references = 0 if names == ["P"] else spec.references
    return Membership(references=references, population=len(roles.population), attacks=attacks)


def _check(subject: Subject, names: list[str], references: int) -> None:
    if not len(subject.dataset.train):
        raise InputError("Membership inference needs the model's training rows. Pass them as --data, with --test-data.")
    if subject.model.spec.personal:
        raise InputError("Membership inference does not apply to a model with personal heads, which no ε covers.")
    if references == 0 and names != ["P"]:
        raise InputError("Every attack but P needs reference models. Raise --references, or pass --attack P.")


def _scored_rows(dataset: Dataset, roles: Roles) -> Rows:
    """The members, then as many non-members, then the population."""
    inside = dataset.train.take(roles.members)
    outside = dataset.test.take(np.concatenate([roles.non_members, roles.population]))
    groups = {name: concatenate([inside.groups[name], outside.groups[name]]) for name in inside.groups}
    return Rows(np.concatenate([inside.x, outside.x]), np.concatenate([inside.y, outside.y]), groups)


def _users_of(dataset: Dataset, roles: Roles) -> np.ndarray | None:
    """The user of each member, and then of each non-member."""
    if dataset.train.users is None or dataset.test.users is None:
        return None
    return np.concatenate([dataset.train.users.codes[roles.members], dataset.test.users.codes[roles.non_members]])


def _confidences(subject: Subject, roles: Roles, scored: Rows, names: list[str], spec: MembershipSpec) -> Confidences:
    rest = subject.dataset.train.take(roles.rest)
    references = distilled = np.empty((0, len(scored)))
    if set(names) - {"P", "D"}:
        references = reference_confidences(subject, rest, scored, spec)
    if "D" in names:
        distilled = reference_confidences(subject, rest, scored, spec, distilled=True)
    return Confidences(
        label=scored.y,
        is_population=np.arange(len(scored)) >= 2 * len(roles.members),
        target=predict(subject.model, scored, subject.device).confidence,
        references=references,
        distilled=distilled,
    )


def _judge(name: str, scores: np.ndarray, partitions: Partitions, users: np.ndarray | None) -> MembershipAttack:
    """The first half of `scores` belongs to members."""
    members = len(scores) // 2

    def sliced(partition: Partition) -> list[Separation]:
        found = []
        for key, rows in zip(partition.keys, partition.members(), strict=True):
            inside, outside = rows[rows < members], rows[rows >= members]
            owners = (None, None) if users is None else (users[inside], users[outside])
            found.append(separation(scores[inside], scores[outside], owners).replace(**key))
        return found

    return MembershipAttack(
        **sliced(Partition.whole(len(scores)))[0].fields(),
        attack=name,
        by_class=sliced(partitions.classes),
        by_group=[each for groups in partitions.groups.values() for each in sliced(groups)],
        roc=roc_curve(scores[:members], scores[members:]),
    )
