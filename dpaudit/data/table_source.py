"""A table as a source of labelled records."""

from dataclasses import replace

import numpy as np

from dpaudit import notices
from dpaudit.data.column import MISSING, Column, tidy
from dpaudit.data.dataset import Part, Source
from dpaudit.data.groups import read_groups
from dpaudit.data.spec import DataSpec
from dpaudit.data.table import Table
from dpaudit.data.table_reader import read_table
from dpaudit.errors import InputError, listing

MAX_CLASSES = 5000


def read_table_source(path: str, spec: DataSpec) -> Source:
    """The labelled rows of a table, with their groups and users."""
    table = read_table(path, spec, [spec.label or "", *spec.group])
    if spec.label is None:
        raise InputError(f"Name the column to predict with --label. {path} has {listing(table.columns, 20)}.")
    label = table.find(spec.label, "--label")
    table, labels = labelled_rows(table, label, spec.keep_case)
    user = table.find(spec.user, "--user") if spec.user else None
    users = read_users(table.columns[user], path, spec) if user else None
    part = Part(table, labels, read_groups(table, spec), users)
    return Source("table", part, not_features=(label, user or label))


def read_users(column: Column, name: str, spec: DataSpec) -> Column:
    """Each row's user. No row may lack one."""
    users = tidy(column, "the users", spec.keep_case)
    if MISSING in users.present():
        raise InputError(f"Some rows of {name} have no {spec.user!r}, so their user cannot be protected. Fill it in.")
    return users


def labelled_rows(table: Table, label: str, keep_case: bool) -> tuple[Table, Column]:
    """The rows that have a label, and those labels."""
    labels = read_classes(table, label, keep_case)
    if MISSING in labels.names:
        kept = labels.codes != labels.names.index(MISSING)
        if not kept.any():
            raise InputError(f"Column {label!r} of {table.name} is empty. Check --label.")
        first = table.lines[kept.argmin()]
        notices.warn("label-missing", rows=(~kept).sum(), file=table.name, column=label, line=first)
        table, labels = table.take(np.flatnonzero(kept)), Column(labels.codes[kept], labels.names[:-1])
        table = replace(table, columns={name: column.compacted() for name, column in table.columns.items()})
    return table, labels


def read_classes(table: Table, header: str, keep_case: bool) -> Column:
    """A column as class names, if that is what it can hold."""
    column = table.columns[header]
    distinct = len(column.names)
    if distinct <= MAX_CLASSES:
        values, is_text = table.parse(header)
        continuous = distinct > 20 and not is_text.any() and (np.nan_to_num(values, posinf=0, neginf=0) % 1).any()
        if not continuous and distinct <= max(50, len(column) / 2):
            if not is_text.any() and np.isfinite(values).any():  # Among numbers, NA and NaN mean missing.
                blank = set(column.take(np.flatnonzero(np.isnan(values))).present())
                column = column.rename(lambda name: "" if name in blank else name)
            return tidy(column, f"column {header!r}", keep_case)
    raise InputError(
        f"Column {header!r} has {distinct:,} distinct values, so it does not hold classes. "
        "Name a column of class names, or bin it first."
    )
