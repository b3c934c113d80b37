"""`disparity`: which slices are served worse, and how much of that is due to privacy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from dpaudit import notices
from dpaudit.audits.gallery import Gallery, Shown
from dpaudit.config.commands import DisparityOptions
from dpaudit.config.run import DecisionOptions
from dpaudit.data.dataset import Dataset, Layout, beyond_chance
from dpaudit.data.kinds import kind_of
from dpaudit.data.names import Column
from dpaudit.errors import InputError
from dpaudit.evaluation.baselines import less_accurate
from dpaudit.evaluation.decisions import decided, is_rare
from dpaudit.evaluation.estimates import Estimates, Estimator
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.gaps import Gap, gap, larger_gap, ratio
from dpaudit.evaluation.outcomes import row_keys, with_outcomes
from dpaudit.evaluation.partitions import Partition, Partitions, partitions_of
from dpaudit.evaluation.slices import Rated, Slice, Tabled, breakdown, slices
from dpaudit.record import Record
from dpaudit.results import Result
from dpaudit.tasks import METRICS
from dpaudit.tasks.decisions import positive_index, positives_for
from dpaudit.tasks.metric import Metric

if TYPE_CHECKING:  # These load torch.
    from dpaudit.evaluation.subject import Subject


class GapSet(Record):
    """One metric's gap between classes, between each column's groups, and between their intersections."""

    by_class: Gap | None = Field(default=None, alias="class")
    group: dict[str, Gap]
    intersection: Gap | None = None


class Gaps(GapSet):
    """Gaps in the headline metric; with a baseline, in the cost of privacy; with two classes, in rates."""

    privacy_cost: GapSet | None = None
    demographic_parity: dict[str, Gap] | None = None
    equalized_odds: dict[str, Gap] | None = None
    # For each column, the lowest group's figure over the highest's.
    accuracy_ratio: dict[str, Gap] | None = None
    demographic_parity_ratio: dict[str, Gap] | None = None
    equal_opportunity_ratio: dict[str, Gap] | None = None


class Baseline(Rated):
    """What the cost of privacy was measured against."""

    kind: Literal["twin", "model", "predictions"]
    lr: float | None = None
    problem: str | None = None  # Why the cost of privacy should not be relied on.
    guessed: list[str] | None = None  # The parts of a twin's recipe that nobody stated.


class UserSpread(Record):
    """The headline metric of each user, who is not named. With few rows each, part of the spread is chance."""

    users: int
    median_rows: float
    mean: float
    median: float
    tenth_percentile: float
    worst_decile: float  # The mean of the worst tenth of users.
    baseline_worst_decile: float | None = None


class Disparity(Tabled):
    """Every slice, and the gaps between them."""

    gaps: Gaps
    positive_class: str | None = None
    positive_assumed: bool | None = None  # Nobody named it, so it is the last of the two classes.
    threshold: float | None = None  # The positive class is predicted from this probability or score upward.
    top_share: float | None = None  # Or for this share of the test rows.
    judged_by: Literal["auc"] | None = None  # The outcome is so rare that accuracy says little.
    baseline: Baseline | None = None
    collapsed: str | None = None  # The class that the model predicts for nearly every row, if there is one.
    by_typicality: list[Slice] | None = None
    by_class_typicality: list[Slice] | None = None
    by_user: UserSpread | None = None
    tokenizer: str | None = None  # A digest of a language model's. Losses under another are not comparable.
    runs: int = 1  # The training runs that each figure is the mean of.
    chance_covered: list[str] = Field(default_factory=lambda: ["test rows"])  # By every interval here.
    cost_runs: int | None = None  # The costs are one model's, and their intervals cover the mean of so many runs too.
    only_twin_repeated: bool | None = None  # In those runs, since the model's own training could not be.
    conclusion_hidden: bool | None = None  # Whoever is worst off is in a slice that --min-cell hides.
    images: Gallery = Field(default_factory=list)
    by_label: list[LabelDisparity] | None = None  # For multi-label. The other figures are then over all the labels.
    # Noisy figures have no table of records. This gives their `Gaps` among the slices whose keys a function keeps.
    gaps_among: Annotated[SkipJsonSchema[Any], Field(exclude=True, repr=False)] = None


class LabelDisparity(Disparity):
    """One label of several, as two classes."""

    label: str


class DisparityResult(Disparity, Result):
    """The answer of `disparity`."""

    command: Literal["disparity"] = "disparity"


def gaps_of(examples: Examples, partitions: Partitions, positive: int | None) -> Gaps:
    """With the index of a `positive` class, also those in the rates at which it is predicted."""
    headline = examples.task.headline

    def value(partition: Partition, name: str) -> Estimates:
        return Estimator(examples, partition, positive).value(METRICS[name])

    gaps = gaps_between(value, partitions, headline, positive is not None)
    if examples.baseline is None:
        return gaps
    return gaps.replace(privacy_cost=_gap_set(lambda each: Estimator(examples, each).cost(headline), partitions))


def gaps_between(
    value: Callable[[Partition, str], Estimates], partitions: Partitions, headline: Metric, has_positive: bool
) -> Gaps:
    """The same without the costs, from any source of estimates. `value` takes a metric's name."""

    def by_column(between: Callable[[Estimates, Partition], Gap], name: str) -> dict[str, Gap]:
        return {title: between(value(each, name), each) for title, each in partitions.groups.items()}

    gaps = Gaps(**_gap_set(lambda each: value(each, headline.name), partitions).fields())
    if headline.is_rate:
        gaps = gaps.replace(accuracy_ratio=by_column(ratio, headline.name))
    if not has_positive:
        return gaps
    odds = {
        title: larger_gap(
            [value(each, "true_positive_rate"), replace(value(each, "false_positive_rate"), lower_is_better=True)], each
        )
        for title, each in partitions.groups.items()
    }
    return gaps.replace(
        demographic_parity=by_column(gap, "selection_rate"),
        equalized_odds=odds,
        demographic_parity_ratio=by_column(ratio, "selection_rate"),
        equal_opportunity_ratio=by_column(ratio, "true_positive_rate"),
    )


def _gap_set(estimate: Callable[[Partition], Estimates], partitions: Partitions) -> GapSet:
    def widest(partition: Partition) -> Gap:
        return gap(estimate(partition), partition)

    return GapSet(group={title: widest(groups) for title, groups in partitions.groups.items()}).with_known(
        by_class=widest(partitions.classes) if partitions.classes else None,
        intersection=partitions.intersection and widest(partitions.intersection),
    )


def user_spread(examples: Examples) -> UserSpread:
    """The distribution of each user's own figure."""
    users = examples.users
    assert users is not None
    rows = users.counts()
    own = _users_worst_first(users, examples)
    tenth = -(-len(own) // 10)
    spread = UserSpread(
        users=len(own),
        median_rows=np.median(rows[rows > 0]),
        mean=own.mean(),
        median=np.median(own),
        tenth_percentile=own[tenth - 1],
        worst_decile=own[:tenth].mean(),
    )
    if examples.baseline is None:
        return spread
    baseline = _users_worst_first(users, examples.baseline)
    return spread.replace(baseline_worst_decile=float(baseline[:tenth].mean()))


def _users_worst_first(users: Column, examples: Examples) -> np.ndarray:
    rows = users.counts()
    errors = np.bincount(users.codes, examples.errors, len(rows))
    return examples.task.quality(np.sort(errors[rows > 0] / rows[rows > 0])[::-1])


_HARMLESS_SHARE = 0.02  # Published data sets hold a few strays, which move no verdict.


def warn_if_trained_on(dataset: Dataset) -> None:
    """Different people can have equal records. The training rows show how often, among themselves."""
    if not len(dataset.train):
        return
    training, counts = np.unique(dataset.train.hashes(), return_counts=True)
    by_chance = float(counts[counts > 1].sum() / counts.sum())
    seen = np.isin(dataset.test.hashes(), training)
    if seen.mean() > by_chance + _HARMLESS_SHARE and beyond_chance(seen, by_chance + _error(by_chance, counts.sum())):
        notices.warn("test-rows-in-training", rows=seen.sum(), total=len(seen))


def _error(rate: float, rows: int) -> float:
    """Two standard errors of that rate. Equal rows come in pairs, so they say half as much."""
    return 2 * (2 * rate * (1 - rate) / rows) ** 0.5


# The long tail within each class: how typical each test record is, and which ones privacy broke.


BANDS = {"typical": 0.5, "unusual": 0.9, "rare": 1.0}  # The share of a class up to the end of each band.


def has_long_tail(subject: Subject) -> bool:
    """Whether its data can be sliced by typicality."""
    return subject.examples.task.has_classes and not kind_of(subject.dataset.layout).has_known_features


def with_long_tail(disparity: Disparity, subject: Subject, images: int) -> Disparity:
    """The result with its slices by typicality, and with up to so many images that privacy broke."""
    examples = disparity.table
    if not (subject.is_network and has_long_tail(subject)) or subject.model.spec.takes_tokens:
        return disparity
    ranks = _ranks(subject)
    bands = Column(np.searchsorted(list(BANDS.values()), ranks), tuple(BANDS))
    partitions = Partitions.of(examples.label, examples.classes, {"typicality": bands})
    return disparity.replace(
        by_typicality=slices(examples, partitions.groups["typicality"]),
        by_class_typicality=[row for cells in partitions.cells.values() for row in slices(examples, cells)],
        images=_broken_images(examples, subject.dataset.test.x, ranks, images),
    )


def _ranks(subject: Subject) -> np.ndarray:
    """Each record's place, from 0 to 1, by distance from its class's mean. The model plays no part."""
    from dpaudit.training.inputs import Inputs  # It loads torch.

    rows, layout = subject.dataset.test, subject.dataset.layout
    inputs = Inputs(subject.model.move_to(subject.device), rows, subject.device)

    def vectors(indices: np.ndarray) -> np.ndarray:
        x = rows.x[indices] if kind_of(layout).is_picture else inputs.batch(indices)["x"].cpu().numpy()
        return x.reshape(len(x), -1).astype(np.float32)

    ranks = np.zeros(len(rows))
    for members in Column(rows.y, tuple(layout.classes)).members():
        if not len(members):
            continue
        chunks = np.array_split(members, -(-len(members) // 512))
        mean = sum(vectors(chunk).sum(0) for chunk in chunks) / len(members)
        distances = np.concatenate([np.linalg.norm(vectors(chunk) - mean, axis=1) for chunk in chunks])
        ranks[members[distances.argsort(kind="stable")]] = (np.arange(len(members)) + 0.5) / len(members)
    return ranks


def _broken_images(examples: Examples, x: np.ndarray, ranks: np.ndarray, count: int) -> list[Shown]:
    """Those that only the baseline gets right, least typical first."""
    if examples.baseline is None:
        return []
    broken = np.flatnonzero(examples.baseline.correct & ~examples.correct)
    shown = []
    for row in broken[np.argsort(-ranks[broken])][:count]:
        truth, answer = examples.classes[examples.label[row]], examples.classes[examples.prediction[row]]
        shown.append(Shown(x[row], f"{truth}, read as {answer}"))
    return shown


def measure_disparity(examples: Examples, positive: str | None = None, baseline: Baseline | None = None) -> Disparity:
    """`baseline` describes the table that `examples` stands beside, if there is one."""
    partitions = partitions_of(examples)
    index = positive_index(examples.classes, positive) if examples.task.has_classes else None
    slices = breakdown(examples, partitions, index, scored=True)
    disparity = Disparity(
        **slices.fields(), gaps=gaps_of(examples, partitions, index), table=examples, runs=len(examples.runs)
    )
    disparity = disparity.replace(chance_covered=["test rows", "training runs"] if examples.repeats else ["test rows"])
    labels = [_of_label(name, table, positive, baseline) for name, table in examples.by_label().items()]
    constant = [each.label for each in labels if each.collapsed is not None or each.overall.selection_rate in (0, 1)]
    if constant:
        notices.warn("labels-one-answer", labels=constant)
    return disparity.with_known(
        positive_class=None if index is None else examples.classes[index],
        positive_assumed=True if positive is None and index is not None else None,
        cost_runs=examples.recipe and len(examples.recipe.paired_runs()),
        only_twin_repeated=True if examples.recipe and not examples.recipe.repeats else None,
        baseline=baseline,
        by_user=user_spread(examples) if examples.users else None,
        collapsed=_collapsed_class(examples) if examples.task.has_classes else None,
        by_label=labels or None,
        judged_by="auc" if is_rare(examples) else None,
    )


def _of_label(name: str, table: Examples, positive: str | None, baseline: Baseline | None) -> LabelDisparity:
    if baseline and table.baseline:
        problem = baseline.problem or less_accurate("the baseline", table.baseline, table)
        baseline = baseline.replace(**table.baseline.headline).with_known(problem=problem)
    with notices.ignored():  # They would not name the label. The findings do.
        return LabelDisparity(**measure_disparity(table, positive, baseline).fields(), label=name)


def _collapsed_class(examples: Examples) -> str | None:
    """A model that gives one answer treats all groups alike, which is no virtue."""
    top = int(np.bincount(examples.prediction).argmax())
    predicted = (examples.prediction == top).mean()
    actual = (examples.label == top).mean()
    if actual == 1 or 1 - predicted > min(0.005, 0.05 * (1 - actual)):
        return None
    if is_rare(examples):
        notices.warn("never-positive", name=examples.classes[top], share=predicted)
    else:
        notices.warn("predicts-one-class", name=examples.classes[top], share=predicted)
    return examples.classes[top]


def check_options(subject: Subject, options: DisparityOptions) -> None:
    """Refuse what does not suit this subject, before anything slow is done."""
    table = subject.examples
    if options.positive and not table.task.has_probabilities:
        table.task.require_classes("--positive")
    for each in table.by_label().values() or [table]:
        positive_index(each.classes, options.positive)
    if options.decides:
        positives_for(options, table.task, table.classes, table.labels)
    if options.show_images:
        table.task.require_classes("--show-images")
        subject.require_network("--show-images")
        if not kind_of(subject.dataset.layout).is_picture:
            raise InputError("--show-images needs image data. Leave it out.")


def disparity_of(subject: Subject, options: DecisionOptions, recipe: Examples | None = None) -> Disparity:
    """Slices and gaps, with the cost of privacy if the subject has a baseline.

    `recipe` shows how that cost varies. The model and its baseline decide as the options say, or else as the model
    was trained to.
    """
    warn_if_trained_on(subject.dataset)
    other, table = subject.baseline, subject.table().among(recipe)
    if options.decides and any(each and each.scores is None for each in (table, table.baseline)):
        raise InputError("--threshold cuts a probability, and the model or its baseline gives only classes.")
    options = over_stored(options, subject.dataset.layout)
    if options.decides:
        positives = positives_for(options, table.task, table.classes, table.labels)
        table = decided(table, positives, options.threshold, options.top_share)
    baseline = None
    if other and table.baseline:
        baseline = Baseline(kind=other.kind, **table.baseline.headline)
        baseline = baseline.with_known(lr=other.lr, problem=other.problem, guessed=list(other.guessed) or None)
    disparity = measure_disparity(table, options.positive, baseline)
    if not table.task.has_label:
        from dpaudit.evaluation.language import tokenizer_digest  # It loads torch.

        disparity = disparity.replace(tokenizer=tokenizer_digest(subject.model))
    return disparity.with_known(threshold=options.threshold, top_share=options.top_share)


def over_stored(options: DecisionOptions, layout: Layout) -> DecisionOptions:
    """With the model's own decision, unless another is asked for."""
    stored = layout.decision
    if stored is None:
        return options
    if layout.classes and options.positive is None and stored.positive == 0:
        options = options.replace(positive=layout.classes[0])
    if options.decides:
        return options
    is_turned = layout.classes and positive_index(layout.classes, options.positive) != stored.positive
    return options.replace(threshold=1 - stored.threshold if is_turned else stored.threshold)


def full_disparity_of(subject: Subject, options: DisparityOptions, recipe: Examples | None = None) -> Disparity:
    """The same, with the long tail of each class, and the outcomes that a later audit is compared with."""
    if options.show_images and not subject.baseline:
        notices.warn("images-need-baseline")
    disparity = disparity_of(subject, options, recipe)
    return with_long_tail(
        with_outcomes(disparity, row_keys(subject.dataset, subject.dataset.test)), subject, options.show_images
    )
