"""Reading a column of classes, and naming them: as declared, from the rows, or with noise."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from dpaudit import notices
from dpaudit.config.run import DataConfig
from dpaudit.data.dataset import Part, Source
from dpaudit.data.names import DASHES, MISSING, Column, concatenate, name_key, sort_names, tidy, trimmed, value_key
from dpaudit.data.numbers import is_missing_number, parse
from dpaudit.data.survey import Survey
from dpaudit.data.table import Table, header_key
from dpaudit.errors import InputError, listing
from dpaudit.notices import Notice
from dpaudit.tasks.base import without_unlabelled

MAX_CLASSES = 5000
_FEW_NUMBERS, _MOST_NUMBERS = 20, 100  # A label with more different numbers may be an amount; and surely is one.
_FIRST_SHARE, _CLOSER_SHARE = 0.02, 0.12  # Of μ².
PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive"))
_TRUTH = {name: value for pair in (*PAIRS, ("f", "t")) for value, name in enumerate(pair)}
OPPOSITES = {name: other for pair in PAIRS for name, other in (pair, pair[::-1])}
# Rows of an unnamed class are left out only while no figure could be given for it, and the others hardly move.
_FEW_ROWS, _SMALL_SHARE = 10, 0.02


def classes_of(
    source: Source, train: Part, test: Part, spec: DataConfig, survey: Survey | None
) -> tuple[list[str], list[Notice]]:
    """The class names, and a caveat if they were read without noise."""
    if declared := declared_classes(spec):
        return declared, []
    keep_case = spec.keep_case or not train.has_table
    if survey and train.has_boolean_labels:
        return ["False", "True"], []
    if survey:
        if source.unclear_label:
            raise InputError(f"{source.unclear_label} List the classes with --classes.")
        return _learnt(train, spec, survey, keep_case), []
    with notices.ignored():  # Each file's merged spellings were reported as it was read.
        both = concatenate([train.labels, _spelt_like(test.labels, train.labels, keep_case)])
        labels = tidy(both, "the labels", keep_case, keep_dashes=True)
    caveats = [] if source.is_standard else [notices.caveat("classes-from-data")]
    return list(labels.names), caveats


def _spelt_like(labels: Column, model: Column, keep_case: bool) -> Column:
    """The test file may say `True` where the training file says `1`."""
    positions = Column(np.arange(len(labels.names)), labels.names).match(model.names, keep_case)
    names = [name if at < 0 else model.names[at] for name, at in zip(labels.names, positions, strict=True)]
    return Column(labels.codes, tuple(names))


def _learnt(train: Part, spec: DataConfig, survey: Survey, keep_case: bool) -> list[str]:
    """Spellings are counted apart, so a class is always written as some common spelling has it."""
    spellings = (train.written_labels or train.labels).rename(trimmed)
    common, threshold = survey.common("class names", spellings, train.users, _FIRST_SHARE)
    if _may_lack_some(common, threshold, survey, train.users is not None):
        common |= survey.common("rarer class names", spellings, train.users, _CLOSER_SHARE)[0]
    # --thin names its classes, which declares them.
    classes = one_of_each([*sorted(common, key=lambda name: -common[name]), *spec.thin], keep_case)
    # What is added from here on follows from the noisy answers and the network, and takes no further look.
    expected = survey.expected_classes
    if expected and set(map(name_key, classes)) <= set(map(name_key, expected)):
        return expected
    if len(classes) < 2:
        return sort_names({*classes, *opposite_of(classes[0])}) if classes else ["0", "1"]
    return sort_names(set(classes))


def _may_lack_some(common: dict[str, float], threshold: float, survey: Survey, by_user: bool) -> bool:
    """Whether the noisy answers so far hint at classes below the threshold."""
    if len(one_of_each(common, keep_case=False)) < 2:
        return True
    has_long_tail = min(common.values()) < 1.5 * threshold
    if by_user:
        return has_long_tail
    deviation = math.hypot(survey.units_deviation, math.sqrt(len(common)) * threshold / 5)
    return (has_long_tail and len(common) > 2) or survey.units - sum(common.values()) > 2 * deviation


def one_of_each(spellings: Iterable[str], keep_case: bool) -> list[str]:
    """The first spelling of each name."""
    first: dict[str, str] = {}
    for spelling in spellings:
        key = name_key(spelling, keep_case)
        first.setdefault(key if keep_case else value_key(key), spelling)
    return list(first.values())


def truth_of(name: str) -> int | None:
    """1 for a name such as `Yes` or `true`, 0 for its opposite, and None for any other."""
    return _TRUTH.get(name_key(name), _TRUTH.get(value_key(name)))


def opposite_of(name: str) -> list[str]:
    """`No` goes with `Yes`, however few rows hold it."""
    other = OPPOSITES.get(name_key(name))
    if other is None:
        return []
    return [other.upper() if name.isupper() else other.title() if name.istitle() else other]


def with_named_classes(parts: tuple[Part, Part], classes: list[str], spec: DataConfig) -> tuple[Part, Part]:
    """Both splits without the few rows whose class was too rare to be named."""
    train, test = parts
    labels = concatenate([train.labels, test.labels])
    is_named = labels.match(classes, spec.keep_case) >= 0
    if is_named.all() or (len(classes) > 1 and not is_named.any()):  # Numbered labels may stand for the names.
        return parts
    unnamed = labels.take(np.flatnonzero(~is_named))
    if len(classes) < 2 or not are_few(unnamed, len(labels)):
        raise InputError(
            f"The label(s) {listing(unnamed.present(), 4)} are not among the model's classes. Training names a class "
            "only if enough people have it, since a rare name can give a person away. If the classes are public, "
            "list them all with --classes when you train; otherwise merge or remove the rare ones."
            + " For an amount, pass --task regression."
            * all(parse(name, ".") is not None for name in classes)
        )
    notices.warn("classes-unnamed", classes=unnamed.present(), rows=len(unnamed))
    return train.take(np.flatnonzero(is_named[: len(train)])), test.take(np.flatnonzero(is_named[len(train) :]))


def are_few(unnamed: Column, rows: int) -> bool:
    """Whether these labels, of classes that could not be named, may be left out of so many rows."""
    return unnamed.counts().max(initial=0) < _FEW_ROWS and len(unnamed) <= max(3, _SMALL_SHARE * rows)


def labelled_rows(table: Table, label: str, spec: DataConfig, predicted: Sequence[str] = ()) -> tuple[Table, Column]:
    """The rows that have a label, and those labels. `predicted` are the names that a model has given."""
    names = {name_key(name) for name in table.columns[label].names} - {MISSING}
    declared = declared_classes(spec)
    dash_is_class = bool(DASHES & set(map(name_key, declared or predicted))) or len(names - DASHES) == 1
    listed = set(map(name_key, declared))
    labels = read_classes(table, label, spec.keep_case, dash_is_class, listed)
    if declared:  # Then they alone say which marks are classes.
        labels = labels.rename(
            lambda name: MISSING if is_missing_number(name) and name_key(name) not in listed else name
        )
    if not declared:
        if "task" not in spec.model_fields_set:
            _check_not_amounts(table, label)
        if names & DASHES and not DASHES & set(labels.names):
            notices.warn("dash-labels", file=table.name, column=label)
    if MISSING not in labels.names:
        return table, labels
    kept = labels.codes != labels.names.index(MISSING)
    return without_unlabelled(table, label, kept), Column(labels.codes[kept], labels.names[:-1])


def read_classes(
    table: Table, header: str, keep_case: bool, dash_is_class: bool = False, listed: Collection[str] = ()
) -> Column:
    """A column as class names, if that is what it can hold. `listed` are the keys of names known to be classes."""
    column = table.columns[header]
    distinct = len(column.names)
    if distinct <= MAX_CLASSES:
        values, is_text = table.parse(header)
        continuous = distinct > 20 and not is_text.any() and (np.nan_to_num(values, posinf=0, neginf=0) % 1).any()
        if not continuous and distinct <= max(50, len(column) / 2):
            if not is_text.any() and np.isfinite(values).any():  # Among numbers, NA and NaN mean missing.
                blank = set(column.take(np.flatnonzero(np.isnan(values))).present())
                column = column.rename(
                    lambda name: "" if name in blank - DASHES and name_key(name) not in listed else name
                )
            return _with_one_truth(tidy(column, f"column {header!r}", keep_case, dash_is_class), header)
    raise InputError(
        f"Column {header!r} has {distinct:,} distinct values, so it does not hold classes. "
        "For an amount, pass --task regression. Otherwise name a column of class names."
    )


def _with_one_truth(column: Column, header: str) -> Column:
    """Joined files can hold both `True` and `1`."""
    names = [name for name in column.names if name != MISSING]
    if len(names) <= 2 or set(map(value_key, names)) != {"0", "1"}:
        return column
    notices.warn("spellings-merged", where=f"column {header!r}", spellings=names)
    return column.rename(value_key)


def declared_classes(spec: DataConfig) -> list[str]:
    """The classes that --classes or `categories` lists, if either does."""
    if spec.classes:
        return spec.classes
    for column, names in spec.categories.items():
        if header_key(column) == header_key(spec.first_label or ""):
            return names
    return []


def unclear_label(written: Column, labels: Column, header: str) -> str | None:
    """A dash or `NA` is read as a class beside some labels, and as no label beside others."""
    marks = {name_key(name) for name in written.names if is_missing_number(name)} - {MISSING}
    kept = {name_key(name) for name in labels.names}
    has_numbers = any(
        parse(name, mark) is not None for name in labels.names if not is_missing_number(name) for mark in ".,"
    )
    unclear = (marks & DASHES) - kept or (has_numbers and (marks - DASHES) & kept)
    if not unclear:
        return None
    return f"In column {header!r}, {listing(sorted(unclear))} could be a class, or mean that a row has no label."


def labels_as_indices(labels: Column, classes: list[str], y: np.ndarray, name: str) -> np.ndarray:
    """Numbered labels can stand for named classes, if none of them is itself a name."""
    indices = labels.lookup([str(index) for index in range(len(classes))])
    if (y < 0).all() and (indices >= 0).all():
        notices.warn("labels-numbered", classes=classes)
        return indices
    unknown = labels.take(np.flatnonzero(y < 0)).present()
    raise InputError(
        f"{name} has the label(s) {listing(unknown, 4)}, but the classes are {listing(classes)}. "
        "Correct or remove those rows, or check --classes."
    )


def class_indices(y: np.ndarray) -> np.ndarray:
    """One-hot labels as each one's index. Others are left as they are."""
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "buif" and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        notices.warn("labels-one-hot")
        return y.argmax(1)
    return y


def looks_like_amounts(table: Table, header: str) -> bool:
    """Codes of classes count up from 0 or 1. Ages, prices and counts do not, or are mostly rare."""
    if len(table.columns[header].names) <= _FEW_NUMBERS:
        return False
    values, is_text = table.parse(header)
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if is_text.any() or len(distinct) <= _FEW_NUMBERS:
        return False
    are_codes = distinct[0] in (0, 1) and distinct[-1] <= len(distinct) and np.median(counts) >= counts.mean() / 2
    return not are_codes or bool((distinct % 1).any())


def _check_not_amounts(table: Table, label: str) -> None:
    if not looks_like_amounts(table, label):
        return
    distinct = len(table.columns[label].names)
    if distinct > _MOST_NUMBERS:
        raise InputError(
            f"The label {label!r} holds {distinct:,} different numbers. To predict it as an amount, pass "
            "--task regression. If each number is a class, pass --task classification."
        )
    notices.warn("label-like-amount", column=label, distinct=distinct)
