"""Signs in a table that the user has made a mistake. Each is a warning, since each can also be meant."""

import re

import numpy as np

from dpaudit import notices
from dpaudit.data.dataset import Dataset
from dpaudit.data.table import Table

_PEOPLE = "user|patient|customer|client|subject|person|participant|student|member|account|employee|speaker|author"
_IDENTIFIER = re.compile(
    rf"(?i:(^|[\s_.-])(id|uuid|mrn|ssn|email)$|^({_PEOPLE})([\s_.-]?(id|no|nbr|number|key|name))?$)|[a-z]I[Dd]$"
)
_SAMPLE = 5000
_FEW_ROWS = 20


def names_identifier(header: str) -> bool:
    """Whether a column's name says that it identifies someone or something."""
    return bool(_IDENTIFIER.search(header))


def warn_of_rare_classes(dataset: Dataset) -> None:
    """Class names are released as they are, so one that few people have says something about them."""
    counts = np.bincount(dataset.train.y, minlength=len(dataset.layout.classes))
    if rare := [name for name, count in zip(dataset.layout.classes, counts, strict=True) if count < _FEW_ROWS]:
        notices.warn("rare-classes", classes=rare, rows=_FEW_ROWS)


def warn_of_amounts(table: Table, label: str) -> None:
    """Codes of classes count up from 0 or 1. Ages, prices and counts do not, or are mostly rare."""
    column = table.columns[label]
    if len(column.names) <= 20:
        return
    values, is_text = table.parse(label)
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if is_text.any() or len(distinct) <= 20:
        return
    are_codes = distinct[0] in (0, 1) and distinct[-1] <= len(distinct) and np.median(counts) >= counts.mean() / 2
    if not are_codes:
        notices.warn("label-like-amount", column=label, distinct=len(distinct))


def warn_of_repeated_people(table: Table, in_use: set[str]) -> None:
    """An identifier that repeats means that one person has several rows."""
    for name, column in table.columns.items():
        if name not in in_use and names_identifier(name):
            counts = np.array(
                [count for text, count in zip(column.names, column.counts(), strict=True) if text.strip()]
            )
            if (counts > 0).sum() >= 10 and (counts > 1).sum() >= 3:
                notices.warn("identifier-repeats", column=name, rows=counts.max())


def warn_of_giveaways(dataset: Dataset) -> None:
    """Sorted by a column that gives the label away, neighbouring rows almost always share their label."""
    train = dataset.train
    if not dataset.layout.features or len(train) < 50:
        return
    rows = np.random.default_rng(0).permutation(len(train))[:_SAMPLE]  # Ties must not keep the file's order.
    y = train.y[rows]
    by_chance = (y[1:] != y[:-1]).sum()
    needed = len(np.unique(y)) - 1
    for index, feature in enumerate(dataset.layout.features):
        ordered = y[np.argsort(train.x[rows, index], kind="stable")]
        if by_chance >= 20 + needed and (ordered[1:] != ordered[:-1]).sum() - needed <= 0.02 * by_chance:
            notices.warn("feature-gives-label", column=feature.name)
