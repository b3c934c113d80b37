"""Signs in a table that the user has made a mistake. They are told to the user, and never reach a model file."""

import re

import numpy as np

from dpaudit import notices
from dpaudit.data.column import Column
from dpaudit.data.dataset import Dataset
from dpaudit.data.names import MISSING
from dpaudit.data.table import Table
from dpaudit.errors import InputError

_PEOPLE = "user|patient|customer|client|subject|person|participant|student|member|account|employee|speaker|author"
_IDENTIFIER = re.compile(
    rf"(?i:(^|[\s_.-])(id|uuid|mrn|ssn|email)$|^({_PEOPLE})([\s_.-]?(id|no|nbr|number|key|name))?$)|[a-z]I[Dd]$"
)
_ROW_OR_NAME = re.compile(
    r"index|key|no|#|row([\s_.-]?(no|num|number))?|unnamed: ?\d+|((first|last|full|sur)[\s_.-]?)?name", re.IGNORECASE
)
_NUMBERING = re.compile(r"(?i:(^|[\s_.-])(index|key|row|no|number)$)")
_SAMPLE = 5000


def names_identifier(header: str) -> bool:
    """Whether a column's name says that it identifies someone or something."""
    return bool(_IDENTIFIER.search(header) or _ROW_OR_NAME.fullmatch(header))


def looks_unique(column: Column) -> bool:
    """Whether these are identifiers or free text. Blanks do not count, since an identifier can be sparse."""
    filled = int((column.lookup([MISSING]) < 0).sum())
    distinct = len(set(column.present()) - {MISSING})
    is_sparse_and_unique = distinct > 0.8 * filled and filled <= len(column) / 2
    return is_sparse_and_unique or distinct > min(1000, max(20, filled / 2))


def is_row_number(header: str, values: np.ndarray) -> bool:
    """Whether these numbers are whole and all differ, and either run on or have a header that says so."""
    if len(values) < 20 or (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    return bool(values.max() / 2 - values.min() / 2 < 0.75 * len(values) or _NUMBERING.search(header))


def check_row_number(header: str, values: np.ndarray, labels: Column) -> None:
    """A private run cannot leave it out unasked, since one repeated number would change that."""
    ordered = labels.codes[np.argsort(values)]
    by_chance = (1 - ((labels.counts() / len(labels)) ** 2).sum()) * len(labels)
    if (ordered[1:] != ordered[:-1]).sum() < by_chance / 2:
        raise InputError(
            f"Column {header!r} looks like a row number, and the rows are sorted by their label, so the model would "
            "read the label from it. Pass it to --drop, or declare it under `ranges` if it is a real feature."
        )
    notices.warn("column-like-identifier", column=header)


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


def warn_of_codes(dataset: Dataset) -> None:
    """Neighbouring amounts have like labels. Neighbouring codes differ by far more than chance explains."""
    train = dataset.train
    is_commonest = train.y == np.bincount(train.y).argmax()
    rate = is_commonest.mean()
    for index, feature in enumerate(dataset.layout.features):
        is_known = ~np.isnan(train.x[:, index])
        values, codes, rows = np.unique(train.x[is_known, index], return_inverse=True, return_counts=True)
        if feature.categories is not None or not 10 < len(values) < len(train) / 20 or (values % 1).any():
            continue
        rates = np.bincount(codes, is_commonest[is_known]) / rows
        # Half the squared step to the next value, less what chance adds, estimates the variance that order misses.
        weights = 1 / (1 / rows[1:] + 1 / rows[:-1])
        excess = weights * np.diff(rates) ** 2 / (rate * (1 - rate)) - 1
        if excess.mean() > 2 and excess.sum() > 0.04 * len(train):
            notices.warn("column-like-codes", column=feature.name)
