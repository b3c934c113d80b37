"""Deciding what each table column is, and encoding tables by that decision."""

import re
import zlib

import numpy as np

from dpaudit import notices
from dpaudit.data import numbers
from dpaudit.data.column import Column, tidy
from dpaudit.data.dataset import Feature
from dpaudit.data.names import MISSING, looks_missing, name_key, value_key
from dpaudit.data.slips import names_identifier
from dpaudit.data.spec import DataSpec
from dpaudit.data.table import Table
from dpaudit.errors import InputError

MAX_CATEGORIES = 1000
MAX_FEATURES = 50_000
_BUCKETS = 16
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{{2,4}}|\d\d?[-/. ]+{_MONTH}[-/, ]+\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})(?:[ T,]+\d.*)?",
    re.IGNORECASE,
)
_ID_NAME = re.compile(r"(?i:(^|[\s_.-])(id|index|key|uuid|row|no|number)$|^unnamed: ?\d+$)|[a-z]I[Dd]$")
_MEND = "Correct it, leave it blank, or pass the column to --categorical or --drop."


def fit_features(table: Table, spec: DataSpec, excluded: set[str]) -> tuple[list[Feature], list[str]]:
    """The features of these training rows, and the columns for which the rows had to be consulted."""
    ranges = table.find_each(spec.ranges, "`ranges`")
    declared = table.find_each(spec.categories, "`categories`")
    forced = {table.find(name, "--categorical") for name in spec.categorical}
    excluded = excluded | {table.find(name, "--drop") for name in spec.drop}
    _check_width(table, 2 * (len(table.columns) - len(excluded)))  # Before any column is parsed.
    features, derived = [], []
    # Sorted, so that the order of a file's columns changes nothing.
    for name in sorted(set(table.columns) - excluded, key=lambda name: (name.casefold(), name)):
        if name in ranges:
            low, high = ranges[name]
            features.append(
                Feature(name=name, low=low, high=high, center=(low + high) / 2, scale=(high - low) / 4, declared=True)
            )
        elif name in declared:
            features.append(Feature(name=name, categories=declared[name], declared=True))
        else:
            derived.append(name)
            feature = _infer(table, name, name in forced, spec.keep_case)
            features += [feature] if feature else []
    if not features and not spec.text:
        raise InputError(f"{table.name} has no usable column besides the label. Check --drop and the header.")
    _check_width(table, sum(len(feature.categories or [None]) + 1 for feature in features))
    return features, derived


def _check_width(table: Table, width: int) -> None:
    if width > MAX_FEATURES:
        raise InputError(
            f"{table.name} encodes to {width:,} features or more; the limit is {MAX_FEATURES:,}. Use --drop."
        )


def _infer(table: Table, name: str, categorical: bool, keep_case: bool) -> Feature | None:
    if not categorical:
        values, is_text = table.parse(name)
        known = values[~np.isnan(values)]
        if len(known) > 4 * is_text.sum():
            table.numbers(name, _MEND)  # Mostly numbers: stray text is an error, not a new category.
            return _numeric(name, known)
        if not is_text.any():
            notices.warn("column-empty", column=name)
            return None
    column = tidy(table.columns[name], f"column {name!r}", keep_case)
    categories = [category for category in column.present() if category != MISSING]
    if categorical and len(categories) > MAX_CATEGORIES:
        raise InputError(
            f"Column {name!r} has {len(categories):,} categories; the limit is {MAX_CATEGORIES:,}. "
            "Merge rare ones, or declare the ones to keep under `categories`."
        )
    if not categorical and _is_no_category(column, categories):
        notices.warn("column-free-text", column=name, distinct=len(categories))
        return None
    if not categorical and any(numbers.parse(category, ".") is not None for category in categories[:1]):
        notices.warn("column-mixed", column=name)
    return Feature(name=name, categories=categories, buckets=_BUCKETS)


def _is_no_category(column: Column, categories: list[str]) -> bool:
    """Whether these are identifiers, free text or dates. Blanks do not count, since an identifier can be sparse."""
    filled = int((column.lookup([MISSING]) < 0).sum())
    is_sparse_and_unique = len(categories) > 0.8 * filled and filled <= len(column) / 2
    if is_sparse_and_unique or len(categories) > min(MAX_CATEGORIES, max(20, filled / 2)):
        return True
    return sum(bool(_DATE.fullmatch(name)) for name in categories) > len(categories) / 2


def _numeric(name: str, known: np.ndarray) -> Feature | None:
    low, high = float(known.min()), float(known.max())
    distinct = len(np.unique(known)) if (known % 1 == 0).all() else 0
    is_row_number = distinct == len(known) >= 20 and (high - low < 1.5 * len(known) or _ID_NAME.search(name))
    if is_row_number or (distinct > max(20, len(known) / 100) and names_identifier(name)):
        notices.warn("column-identifier", column=name)
        return None
    if max(-low, high) > 1e150:
        raise InputError(f"Column {name!r} holds numbers too large to scale. Rescale it, or pass it to --drop.")
    return Feature(name=name, low=low, high=high, center=float(known.mean()), scale=float(known.std()) or 1.0)


def numeric_features(table: Table, excluded: set[str], spec: DataSpec) -> list[Feature]:
    """The columns as they stand, in file order, for a model that dpaudit did not build."""
    excluded = excluded | {table.find(name, "--drop") for name in spec.drop}
    ranges = table.find_each(spec.ranges, "`ranges`")
    features = []
    for name in table.columns:
        if name not in excluded:
            values = table.numbers(
                name,
                "Your own model gets the columns as they are, so --drop this one (it can still be a --group), "
                "or save the encoded features as a numeric table or .npz.",
            )
            if np.isnan(values).any():
                line = table.lines[np.isnan(values).argmax()]
                raise InputError(f"{table.name}, line {line}: {name!r} is missing. Fill it as you did in training.")
            low, high = ranges.get(name, (values.min(), values.max()))
            features.append(Feature(name=name, low=low, high=high))
    return features


def encode(table: Table, features: list[Feature], keep_case: bool) -> np.ndarray:
    """One float64 column for each feature. After a column's categories come the index of a missing value,
    and then the buckets of unseen ones. Without buckets, those are missing too.
    """
    x = np.empty((len(table), len(features)))
    for index, feature in enumerate(features):
        header = table.find(feature.name, "the model")
        if feature.categories is None:
            values = table.numbers(header, _MEND)
            x[:, index] = np.where(np.isnan(values), np.nan, values + 0.0)  # One NaN and one zero, for hashing.
            continue
        column = table.columns[header]
        codes = column.match(feature.categories, keep_case)
        others = np.array([len(feature.categories) + _offset(name, feature) for name in column.names])
        x[:, index] = np.where(codes < 0, others[column.codes], codes)
        unseen = Column(column.codes[codes < 0], column.names).present()
        is_list_whole = feature.declared or feature.named != feature.categories  # A release lists only the common ones.
        if is_list_whole and (unseen := [name.strip() for name in unseen if not looks_missing(name)]):
            notices.warn("values-unseen", column=header, values=unseen)
    return x


def _offset(name: str, feature: Feature) -> int:
    """0 for a missing value, and from 1 for each bucket."""
    if not feature.buckets or looks_missing(name):
        return 0
    return 1 + zlib.crc32(value_key(name_key(name)).encode(errors="replace")) % feature.buckets


def slots_of(feature: Feature) -> np.ndarray:
    """The slot of each index that `encode` gives: the named categories' first, then the missing one, then buckets."""
    named = {name: slot for slot, name in enumerate(feature.named or ())}
    listed = [named.get(name, len(named) + _offset(name, feature)) for name in feature.categories or ()]
    return np.array([*listed, *range(len(named), feature.slot_count)])
