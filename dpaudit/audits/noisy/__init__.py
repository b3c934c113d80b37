"""--report-epsilon: a disparity report that can be published, since it is made from noisy answers alone.

    survey = report_survey(epsilon=1, delta=1e-5, seed=None)
    found = noisy_disparity(examples, survey, DecisionOptions())

`ask_classes` and `ask_amounts` are the last steps to see a row. What they return holds only the ledger's answers, and
`_disparity` builds the result from that. No exact result is ever made, so there is nothing to blank out.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from scipy import special

from dpaudit import stats
from dpaudit.audits.disparity import Disparity, Gaps, LabelDisparity, gaps_between
from dpaudit.audits.noisy.amounts import Amounts, ask_amounts
from dpaudit.audits.noisy.classes import Classes, ask_classes
from dpaudit.audits.noisy.sums import TOO_FEW
from dpaudit.audits.noisy.tables import Key, as_written, named_axes
from dpaudit.config.run import DecisionOptions
from dpaudit.data.names import Column
from dpaudit.data.splits import REPORTED, draws, user_keys
from dpaudit.data.survey import Survey
from dpaudit.errors import InputError
from dpaudit.evaluation.decisions import decided
from dpaudit.evaluation.estimates import Estimates
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import Partition, Partitions
from dpaudit.evaluation.slices import Slice, fields_of
from dpaudit.privacy.ledger import Budget, Ledger
from dpaudit.tasks import METRICS
from dpaudit.tasks.base import Task
from dpaudit.tasks.decisions import HALVINGS, RARE, noisy_threshold, positive_index

_NAMES_DELTA = 0.1  # The part of δ for the chance of naming what only one person has.
_LABELS_SHARE = 0.6  # For multi-label, of what is left for the tables.
_UNBOUNDED = "some errors seem to lie far beyond the rest, and are too few to be measured"
_Z = -float(special.ndtri(stats.TAIL))


def report_survey(epsilon: float, delta: float, seed: int | None, is_charged: bool = False) -> Survey:
    """The ledger of one report. Its queries follow from each other's answers, but their μ² never sum to more."""
    for_noise = epsilon + math.log1p(-_NAMES_DELTA * delta)
    if for_noise < epsilon / 2:
        raise InputError(f"--report-epsilon {epsilon:g} is too small beside δ = {delta:g}. Raise it, or lower --delta.")
    budget = Budget(for_noise * (1 - 1e-9), (1 - _NAMES_DELTA) * delta, is_charged=is_charged)
    return Survey(lambda _: budget, seed, None)


def noisy_disparity(
    examples: Examples,
    survey: Survey,
    options: DecisionOptions,
    public_names: Mapping[str, Sequence[str]] | None = None,
) -> Disparity:
    """Slices and gaps of one model's records. Its classes must be public, and a threshold applied already.

    `public_names` are those of each group column that the model has released.
    """
    ledger = survey.ledger
    _key_noise(ledger, examples, options, public_names)
    if examples.users is not None:
        examples = examples.take(one_row_each(examples.users))
    rows = survey.units or survey.count(len(examples), "row" if examples.users is None else "user")
    threshold = options.threshold
    if options.top_share is not None:
        examples, threshold = _at_top_share(examples, options, rows, ledger)
    axes = named_axes(examples.groups, public_names or {}, ledger)
    left = 1 - sum(each.steps / each.noise_multiplier**2 for each in ledger.entries) / ledger.budget.mu**2

    def of_classes(table: Examples, budget: float) -> Disparity:
        positive = positive_index(table.classes, options.positive) if table.task.has_classes else None
        found = _disparity(ask_classes(table, positive, axes, rows, ledger, budget), table.task)
        return found.with_known(positive_assumed=True if options.positive is None and positive is not None else None)

    if labels := examples.by_label():
        each = left * _LABELS_SHARE / len(labels)
        by_label = [LabelDisparity(**of_classes(table, each).fields(), label=name) for name, table in labels.items()]
        found = of_classes(examples, left * (1 - _LABELS_SHARE)).replace(by_label=by_label)
    elif examples.task.has_classes:
        found = of_classes(examples, left)
    else:
        found = _disparity(ask_amounts(examples, axes, rows, ledger, left), examples.task)
    return found.with_known(threshold=threshold, top_share=options.top_share)


def _key_noise(ledger: Ledger, examples: Examples, *settings: object) -> None:
    """By all that decides any query. Two reports under one seed are then the same, or have independent noise."""
    users = examples.users and examples.users.hashes()
    ledger.key_to(ledger.budget, examples.task.name, examples.classes, examples.labels, settings)
    ledger.key_to(examples.label, examples.prediction, examples.scores, users)
    for title, column in examples.groups.items():
        groups = as_written(column)
        ledger.key_to(title, groups.written.codes, tuple(groups.written.names), groups.declared, groups.keep_case)


def one_row_each(users: Column) -> np.ndarray:
    """A row of each user, by a draw from their name alone. The rows are then independent, and each is a whole unit."""
    counts, order = users.counts(), np.argsort(users.codes, kind="stable")
    firsts = (np.cumsum(counts) - counts)[counts > 0]
    chances = draws(user_keys(users.take(order[firsts])), 0, REPORTED)
    return order[firsts + (chances * counts[counts > 0]).astype(int)]


def _at_top_share(examples: Examples, options: DecisionOptions, rows: int, ledger: Ledger) -> tuple[Examples, float]:
    """The records cut at a threshold that about that share of them reach."""
    if examples.scores is None or len(examples.classes) != 2:
        raise InputError(
            "With --report-epsilon, --top-share needs the probabilities of one label; for --predictions, as --score. "
            "Otherwise pass --threshold."
        )
    positive, top = positive_index(examples.classes, options.positive), options.top_share
    assert positive is not None and top is not None
    share = ledger.share_for(0.04 * min(top, 1 - top) * rows, HALVINGS, least=0.02, most=0.2)
    query = ledger.query("report: threshold of the top share", share, times=HALVINGS)
    threshold = noisy_threshold(examples.scores[:, positive], np.ones(len(examples)), top, query)
    return decided(examples, [positive], threshold, None), threshold


# From here on there are no rows, only noisy answers.


def _disparity(answers: Classes | Amounts, task: Task) -> Disparity:
    tables, none = answers.tables, np.zeros(0, int)
    classes, positive = (answers.classes, answers.positive) if isinstance(answers, Classes) else ([], None)
    columns = {title: Column(none, tables.shown(title)) for title in tables.names if title is not None}
    partitions = Partitions.of(none, classes, columns)
    if partitions.intersection and not tables.covers(partitions.intersection.keys[0]):
        partitions = replace(partitions, intersection=None)
    cells = [each for each in partitions.cells.values() if tables.covers(each.keys[0])]

    def sliced(*each: Partition) -> list[Slice]:
        return [row for partition in each for row in _slices(answers, partition.keys, task)]

    def gaps_among(is_kept: Callable[[dict[str, Any]], bool]) -> Gaps:
        kept = partitions.only(is_kept)
        by_id = {id(each): each for each in (kept.classes, *kept.all_groups())}
        figures = cache(lambda key: answers.figures(by_id[key].keys))

        def value(partition: Partition, name: str) -> Estimates:
            return replace(figures(id(partition))[name], lower_is_better=METRICS[name].better == "lower")

        return gaps_between(value, kept, task.headline, positive is not None)

    (overall,) = sliced(Partition.whole(0))
    if overall.quality is None:
        why = f", since {_UNBOUNDED}" if _UNBOUNDED in (overall.reason or "") else ""
        raise InputError(
            f"The noise would hide even the overall figure{why}. Raise --report-epsilon, or add test rows."
        )
    found = Disparity(
        overall=overall,
        by_class=sliced(partitions.classes) if classes else [],
        by_group=sliced(*partitions.all_groups()),
        by_cell=sliced(*cells),
        gaps=gaps_among(lambda _: True),
        gaps_among=gaps_among,
        runs=1,
        chance_covered=["test rows", "noise"],
    )
    is_rare = overall.auc is not None and overall.base_rate is not None and abs(overall.base_rate - 0.5) > 0.5 - RARE
    return found.with_known(
        positive_class=None if positive is None else classes[positive],
        collapsed=answers.collapsed() if isinstance(answers, Classes) else None,
        judged_by="auc" if is_rare else None,
    )


def _slices(answers: Classes | Amounts, keys: Sequence[Key], task: Task) -> list[Slice]:
    sizes, deviations = answers.sizes(keys)
    ends = np.column_stack([sizes - _Z * deviations, sizes + _Z * deviations]).clip(0)
    columns: dict[str, list[Any]] = {"n": sizes.clip(0).round().astype(int).tolist(), "n_ci": list(map(tuple, ends))}
    figures = answers.figures(keys)
    for name, found in figures.items():
        columns[name], intervals = found.listed()
        if name != "base_rate":
            columns[fields_of(METRICS[name])[1] if name in METRICS else f"{name}_ci"] = intervals
    lacking = [TOO_FEW] * len(keys)
    if isinstance(answers, Amounts):
        columns["cap"] = answers.caps(keys).tolist()
        lacking = [_UNBOUNDED if each else TOO_FEW for each in answers.are_unbounded(keys)]
    # A figure that an exact report has here is null, and not absent, so that readers of the JSON need no change.
    has_scores = isinstance(answers, Classes) and answers.has_scores
    unmeasured = [
        name
        for metric in task.metrics.values()
        if metric.name not in figures and (metric.needs is None or (metric.needs == "scores" and has_scores))
        for name in fields_of(metric)[:2]
    ]
    slices = []
    for index, key in enumerate(keys):
        fields = dict(key) | dict.fromkeys(unmeasured) | {name: values[index] for name, values in columns.items()}
        reasons = [lacking[index]] * any(fields[name] is None for name in figures)
        reasons += ["--report-epsilon does not measure every figure here"] * bool(unmeasured)
        if task.has_probabilities:
            fields |= {"loss": None} | _evidence(fields["ci"])
        slices.append(Slice(**fields).with_known(reason="; ".join(reasons) or None))
    return slices


def _evidence(ci: tuple[float, float] | None) -> dict[str, float]:
    """The exact rows that would give an accuracy so wide an interval, for a later audit --against this report."""
    if ci is None:
        return {}
    middle, half = (ci[0] + ci[1]) / 2, (ci[1] - ci[0]) / 2
    return {"effective_n": max(1.0, _Z**2 * (middle * (1 - middle) / half**2 - 1))}
