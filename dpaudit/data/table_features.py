"""Encoding a table's columns as a model takes them."""

import zlib

import numpy as np

from dpaudit import notices
from dpaudit.data.column import Column
from dpaudit.data.dataset import Feature
from dpaudit.data.names import looks_missing, name_key, value_key
from dpaudit.data.spec import DataSpec
from dpaudit.data.spellings import without_padding
from dpaudit.data.table import Table
from dpaudit.errors import InputError

MEND = "Correct it, leave it blank, or pass the column to --categorical or --drop."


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
            values = table.numbers(header, MEND)
            x[:, index] = np.where(np.isnan(values), np.nan, values + 0.0)  # One NaN and one zero, for hashing.
            continue
        column = table.columns[header]
        x[:, index], is_unseen = category_codes(column, feature, keep_case)
        unseen = Column(column.codes[is_unseen], column.names).present()
        is_list_whole = feature.declared or feature.named != feature.categories  # A release lists only the common ones.
        if is_list_whole and (unseen := [name.strip() for name in unseen if not looks_missing(name)]):
            notices.warn("values-unseen", column=header, values=unseen)
    return x


def category_codes(column: Column, feature: Feature, keep_case: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each row's index, as `encode` gives it, and whether its category is not listed."""
    categories = feature.categories or []
    cells = Column(np.arange(len(column.names)), column.names)
    listed = cells.match(categories, keep_case)
    offsets = np.array([_offset(name, feature) for name in column.names], int)
    codes = np.where(listed < 0, len(categories) + offsets, listed)
    if feature.named is not None and feature.hashes_unpadded:
        # The whole list is private. It may say which rare category a cell holds, but never which slot it takes.
        named = cells.match(feature.named, keep_case)
        slots = np.where(named < 0, len(feature.named) + offsets, named)
        position = {name: index for index, name in enumerate(categories)}
        plain = np.array(
            [*(position[name] for name in feature.named), *(len(categories) + np.arange(feature.slot_count))]
        )
        codes = np.where(slots_of(feature)[codes] == slots, codes, plain[slots])
    return codes[column.codes], (listed < 0)[column.codes]


def _offset(name: str, feature: Feature) -> int:
    """0 for a missing value, and from 1 for each bucket."""
    if not feature.buckets or looks_missing(name):
        return 0
    if feature.hashes_unpadded:
        name = without_padding(name)
    return 1 + zlib.crc32(value_key(name_key(name)).encode(errors="replace")) % feature.buckets


def slots_of(feature: Feature) -> np.ndarray:
    """The slot of each index that `encode` gives: the named categories' first, then the missing one, then buckets."""
    named = {name: slot for slot, name in enumerate(feature.named or ())}
    listed = [named.get(name, len(named) + _offset(name, feature)) for name in feature.categories or ()]
    return np.array([*listed, *range(len(named), feature.slot_count)])
