"""`membership`: telling a model's training rows from others, and slicing the result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy import special

from dpaudit import notices
from dpaudit.config.commands import MembershipOptions
from dpaudit.config.run import OwnCode
from dpaudit.data.dataset import Dataset, Rows
from dpaudit.data.names import Column, concatenate
from dpaudit.engine.devices import find_device
from dpaudit.errors import InputError
from dpaudit.evaluation.partitions import Partition, Partitions
from dpaudit.evaluation.predict import predict
from dpaudit.evaluation.roc import Separation, roc_curve, separation
from dpaudit.evaluation.subject import Subject
from dpaudit.privacy.charging import Price
from dpaudit.record import Interval, Record
from dpaudit.results import Result
from dpaudit.tasks import task_of
from dpaudit.training.cache import Entry
from dpaudit.training.fit import Fitted
from dpaudit.training.mechanisms.base import Mechanism, PoissonRecords
from dpaudit.training.price import prices_of_steps
from dpaudit.training.runs import Prepared, Run, Template, run_many


class MembershipAttack(Separation):
    """One attack, overall and in each class and group."""

    attack: str = Field(alias="name")
    by_class: list[Separation]
    by_group: list[Separation]
    roc: list[Interval]


class Membership(Record):
    """The attacks, and the numbers of reference models and population rows behind them."""

    references: int
    population: int
    attacks: list[MembershipAttack]


class MembershipResult(Membership, Result):
    """The answer of `membership`."""

    command: Literal["membership"] = "membership"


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
    columns = task_of(dataset.layout).strata(np.concatenate([train.y, test.y]))[:1]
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


RMIA_A = 0.3


@dataclass(frozen=True)
class Confidences:
    """What the attacks may use: the target's and the other models' confidence in each row.

    A confidence is ln(p / (1 - p)) for the true label's probability p. For a text, p is the geometric mean of its
    tokens' probabilities. No reference model saw any of these rows.
    """

    label: np.ndarray
    is_population: np.ndarray
    target: np.ndarray  # (rows,)
    references: np.ndarray  # (models, rows)
    distilled: np.ndarray
    base: np.ndarray | None = None  # (rows,): that of a language model before it was fine-tuned.
    rmia_a: float = RMIA_A  # At 1, a reference model's probability is taken as it is.


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The share of `others` below each value, rising smoothly between and beyond them so that nothing ties."""
    ordered = np.unique(others)
    shares = np.searchsorted(np.sort(others), ordered, "right") / len(others)
    return np.interp(values, ordered, shares) + 1e-9 * np.arctan(values - np.clip(values, ordered[0], ordered[-1]))


def population(c: Confidences) -> np.ndarray:
    """P (Ye et al. 2022): the loss, against the target's losses on population rows."""
    return _share_below(c.target, c.target[c.is_population])


def shadow(c: Confidences) -> np.ndarray:
    """S: the loss, against shadow models' losses on population rows of the same class."""
    scores = np.empty(len(c.target))
    for label in np.unique(c.label):
        rows = c.label == label
        peers = rows & c.is_population if (rows & c.is_population).any() else c.is_population
        scores[rows] = _share_below(c.target[rows], c.references[:, peers].ravel())
    return scores


def _standardised(target: np.ndarray, models: np.ndarray, pooled: bool) -> np.ndarray:
    """A normal fit for each record. Its tail probability rises with this, and would round to 1."""
    variance = models.var(0, ddof=1) if len(models) > 1 else np.ones(len(target))
    shared = variance.mean() + 1e-12
    # A record's own variance from a few models can be near zero by luck, so it gets one model's worth of the rest.
    variance = shared if pooled else ((len(models) - 1) * variance + shared) / len(models)
    return (target - models.mean(0)) / np.sqrt(variance)


def rmia(c: Confidences) -> np.ndarray:
    """RMIA (Zarifzadeh et al. 2024): the record's likelihood ratio, against those of population rows."""
    typical = (1 + c.rmia_a) / 2 * special.expit(c.references).mean(0) + (1 - c.rmia_a) / 2
    ratio = special.log_expit(c.target) - np.log(typical)
    return _share_below(ratio, ratio[c.is_population])


def against_base(c: Confidences) -> np.ndarray:
    """Base: how far fine-tuning lowered the text's loss. The loss alone mostly shows how hard the text is."""
    assert c.base is not None
    return special.log_expit(c.target) - special.log_expit(c.base)


# Each turns confidences into scores. A higher score means "member".
ATTACKS: dict[str, Callable[[Confidences], np.ndarray]] = {
    "RMIA": rmia,
    "LiRA": lambda c: _standardised(c.target, c.references, pooled=True),
    "P": population,
    "S": shadow,
    "R": lambda c: _standardised(c.target, c.references, pooled=False),
    "D": lambda c: _standardised(c.target, c.distilled, pooled=False),
    "Base": against_base,
}
_NEED_NO_TRAINING = {"P", "Base"}


def reference_confidences(
    subject: Subject, train: Rows, scored: Rows, options: MembershipOptions, distilled: bool = False
) -> np.ndarray:
    """Each reference model's confidence in each scored row, from the cache where possible.

    They are trained like the target, on rows that exclude every record under attack.
    `distilled` models learn the target's probabilities or amounts in place of the labels.
    """
    mechanism = _imitating(subject, train) if distilled else _like_target(subject, train)
    if distilled:
        answers = predict(subject.model, train, subject.device)
        train = train.relabelled(answers.prediction if answers.scores is None else answers.scores)
    plan = replace(subject.fit_spec(), rows=train, mechanism=mechanism)
    if distilled:
        plan = replace(plan, code=OwnCode(optimizer=plan.code.optimizer, token=plan.code.token))
    config = subject.stated
    template = Template.of(plan, replace(subject.dataset, train=train, test=scored), config, subject.code_key)
    seeds = [config.audit_seed * 1000 + 500 + index for index in range(options.references)]
    runs = [_Reference(template=template, seed=seed, measure=_confidence) for seed in seeds]
    return np.array([each.value["confidence"] for each in run_many(runs, config.runtime, "Training reference models")])


@dataclass(frozen=True, kw_only=True)
class _Reference(Run):
    template: Template
    seed: int

    def prepare(self) -> Prepared:
        return self.template.derive(lambda plan: plan.afresh(plan.mechanism, self.seed))

    def prices(self) -> list[Price]:
        return prices_of_steps(self.template.plan.mechanism)


def _confidence(prepared: Prepared, fitted: Fitted) -> Entry:
    plan, dataset, config = prepared
    return {"confidence": predict(plan.model, dataset.test, find_device(config.runtime.device)).confidence}


def _on_fewer_rows(subject: Subject, train: Rows) -> Mechanism:
    """The target's mechanism without noise, making as many passes over each row."""
    target = subject.fit_spec().mechanism
    units = target.count_units(train)
    batch_size = min(target.recipe.batch_size, units)
    return replace(target, units=units).with_recipe(steps=target.steps_on(units), batch_size=batch_size)


def _like_target(subject: Subject, train: Rows) -> Mechanism:
    mechanism = _on_fewer_rows(subject, train)
    if subject.stated.code.trainer:
        return mechanism
    if private := subject.with_its_noise(mechanism):
        return private
    if not subject.privacy.is_non_private:
        notices.warn("references-not-private")
    return mechanism


def _imitating(subject: Subject, train: Rows) -> Mechanism:
    """An attacker needs no privacy to imitate the target."""
    recipe = _on_fewer_rows(subject, train).recipe
    lr = recipe.lr if subject.privacy.is_non_private else None
    return PoissonRecords(
        recipe.replace(
            lr=lr, batches=PoissonRecords.batches, freeze=0.0, balance=False, class_weight={}, adversarial=0.0
        ),
        len(train),
    )


def measure_membership(subject: Subject, options: MembershipOptions) -> Membership:
    """How well each attack tells training rows from others, overall and in each class and group."""
    names = _chosen(subject, options)
    _check(subject, names, options.references)
    roles = assign_roles(subject.dataset, subject.stated.data.split_seed)
    scored = _scored_rows(subject.dataset, roles)
    confidences = _confidences(subject, roles, scored, names, options)
    if confidences.base is None and "Base" in names:
        if "base" in options.attack:
            raise InputError("--attack Base needs the model that this one was tuned from. Name it with --backbone.")
        names.remove("Base")
    judged = scored.take(np.arange(2 * len(roles.members)))
    partitions = Partitions.of(judged.y, subject.dataset.layout.classes, judged.groups, cross=False)
    users = _users_of(subject.dataset, roles)
    attacks = [_judge(name, ATTACKS[name](confidences)[: len(judged)], partitions, users) for name in names]
    references = 0 if set(names) <= _NEED_NO_TRAINING else options.references
    return Membership(references=references, population=len(roles.population), attacks=attacks)


def _chosen(subject: Subject, options: MembershipOptions) -> list[str]:
    """A language model also gets the attacks that need no training, since any may be best. It has none to distil."""
    task = task_of(subject.dataset.layout)
    if "d" in options.attack:
        task.require_label("--attack D")
    if "base" in options.attack and task.has_label:
        raise InputError("--attack Base compares a language model with its base, so it needs --task next-token.")
    usual = {"rmia" if options.references else "p"} | (set() if task.has_label else {"p", "base"})
    wanted = set(map(str, options.attack)) or usual
    unsuited = "Base" if task.has_label else "D"
    return [name for name in ATTACKS if (name.lower() in wanted or "all" in wanted) and name != unsuited]


def _check(subject: Subject, names: list[str], references: int) -> None:
    if not len(subject.dataset.train):
        raise InputError("Membership inference needs the model's training rows. Pass them as --data, with --test-data.")
    if subject.model.spec.personal:
        raise InputError("Membership inference does not apply to a model with personal heads, which no ε covers.")
    if references == 0 and set(names) - _NEED_NO_TRAINING:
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


def _confidences(
    subject: Subject, roles: Roles, scored: Rows, names: list[str], options: MembershipOptions
) -> Confidences:
    rest = subject.dataset.train.take(roles.rest)
    references = distilled = np.empty((0, len(scored)))
    task, base = task_of(subject.dataset.layout), subject.base_on(scored) if "Base" in names else None
    if set(names) - _NEED_NO_TRAINING - {"D"}:
        references = reference_confidences(subject, rest, scored, options)
    if "D" in names:
        distilled = reference_confidences(subject, rest, scored, options, distilled=True)
    return Confidences(
        label=task.strata(scored.y)[0],
        is_population=np.arange(len(scored)) >= 2 * len(roles.members),
        target=predict(subject.model, scored, subject.device).confidence,
        references=references,
        distilled=distilled,
        base=None if base is None else base.confidence,
        # A token's probability is so small that the usual allowance would drown the references out.
        rmia_a=RMIA_A if task.has_label else 1.0,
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
        by_class=sliced(partitions.classes) if partitions.classes else [],
        by_group=[each for groups in partitions.groups.values() for each in sliced(groups)],
        roc=roc_curve(scores[:members], scores[members:]),
    )
