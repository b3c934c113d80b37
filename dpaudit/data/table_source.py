"""A table as a source of labelled records."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from dpaudit import notices
from dpaudit.config.run import ColumnOptions, DataConfig
from dpaudit.data.arrow import Holds
from dpaudit.data.dataset import Part, Source
from dpaudit.data.diagnostics import warn_of_repeated_people
from dpaudit.data.names import MISSING, Column, Groups, looks_missing, tidy
from dpaudit.data.table import Table, header_key
from dpaudit.data.table_files import read_table
from dpaudit.errors import InputError, listing
from dpaudit.tasks import task_of

MAX_GROUPS = 5000


def read_groups(table: Table, spec: DataConfig) -> dict[str, Column]:
    """The --group columns, binned where asked. They are keyed as the user named them."""
    bins = table.find_each(spec.bin, "--bin")
    headers = {table.find(name, "--group"): name for name in [*spec.group]}
    headers |= {header: header for header in bins if header not in headers}
    declared = {header_key(name): tuple(values) for name, values in spec.categories.items()}
    groups: dict[str, Column] = {}
    for header, name in headers.items():
        if header in bins:
            groups[name] = _binned(table.numbers(header, "Only numeric columns take --bin."), bins[header], name)
        else:
            group = as_group(table.columns[header], name, spec.keep_case)
            groups[name] = replace(group, declared=declared.get(header_key(header), ()))
            _refuse_continuous(table, header, groups[name])
    return groups


def as_group(column: Column, name: str, keep_case: bool) -> Groups:
    """A column with its spellings merged, if it has few enough values to be groups."""
    if len(column.names) > 20 * MAX_GROUPS:
        raise _too_many(name, len(column.names))
    group = tidy(column, f"column {name!r}", keep_case)
    if len(group.names) > MAX_GROUPS:
        raise _too_many(name, len(group.names))
    if MISSING in group.names:
        marks = sorted({text.strip() or "blank" for text in column.names if looks_missing(text)})
        notices.warn("group-missing", rows=group.counts()[-1], column=name, marks=", ".join(marks))
    return Groups(group.codes, group.names, column, keep_case=keep_case)


def _too_many(name: str, distinct: int) -> InputError:
    return InputError(
        f"Group column {name!r} has {distinct:,} distinct values; the limit is {MAX_GROUPS:,}. "
        f"If it is numeric, bin it with --bin {name}=4 (quartiles) or --bin {name}=EDGE,EDGE."
    )


def _refuse_continuous(table: Table, header: str, group: Column) -> None:
    distinct = len(group.names)
    if distinct <= 20:
        return
    values, is_text = table.parse(header)
    values = values[np.isfinite(values)]
    if is_text.any() or not len(values):
        return
    # Codes of regions or sites count up from 0 or 1; measurements such as age do not.
    is_codes = (values % 1 == 0).all() and values.min() in (0, 1) and values.max() <= distinct
    if not is_codes or distinct > len(group) / 3:
        edges = ",".join(f"{edge:g}" for edge in np.unique(np.quantile(values, [1 / 3, 2 / 3], method="lower")))
        raise InputError(
            f"Group column {header!r} is numeric, with {distinct:,} distinct values. Bin it with "
            f"--bin {header}=4 (quartiles) or at edges, as in --bin {header}={edges}. "
            f"--bin {header}=0 keeps each value apart."
        )


def edges_of(group: Column) -> list[float]:
    """The edges at which a group column was binned, if it was."""
    return [float(name.rsplit("< ", 1)[1]) for name in group.names if "< " in name]


def is_by_quantile(title: str, spec: ColumnOptions) -> bool:
    """Whether this group column's edges depend on all the rows."""
    return any(header_key(name) == header_key(title) and _asks_for_quantiles(asked) for name, asked in spec.bin.items())


def _asks_for_quantiles(asked: list[float]) -> bool:
    return len(asked) == 1 and asked[0] % 1 == 0 and 2 <= asked[0] <= 10


def _binned(values: np.ndarray, asked: list[float], name: str) -> Column:
    """One whole number asks for that many quantiles, and 0 for no binning; anything else gives edges."""
    known = values[~np.isnan(values)]
    if asked == [0]:
        return as_group(Column.of(values), name, keep_case=True)
    if not asked or not len(known):
        raise InputError(f"--bin {name} needs a count or edges, and a column with numbers in it.")
    if _asks_for_quantiles(asked):
        shares = np.linspace(0, 1, int(asked[0]) + 1)[1:-1]
        edges = np.unique(np.quantile(known, shares, method="higher"))
        edges = edges[edges > known.min()] if edges.max() > known.min() else np.unique(known)[1:2]
    else:
        edges = np.unique(asked)
    if not len(edges):
        raise InputError(f"Column {name!r} holds one value only, so it cannot be binned. Leave it out.")
    spelt = [f"{edge:.12g}" for edge in edges]
    names = [f"< {spelt[0]}", *(f"{low} to < {high}" for low, high in pairwise(spelt)), f">= {spelt[-1]}"]
    codes = np.where(np.isnan(values), len(names), np.searchsorted(edges, values, side="right"))
    bins = Column(codes.astype(np.int32), (*names, *([MISSING] if len(known) < len(values) else [])))
    return Groups(bins.codes, bins.names, bins, tuple(names), is_binned=True, is_by_quantile=_asks_for_quantiles(asked))


def read_table_source(path: str, spec: DataConfig, holds: Holds = None) -> Source:
    """The labelled rows of a table, with their groups and users."""
    table = read_table(
        path,
        spec,
        [*(spec.label or [""] * task_of(spec).has_label), *spec.group, *filter(None, [spec.text, spec.image])],
        dropped=[name for name in spec.drop if name != spec.user],
        holds=holds,
    )
    return table_source(table, spec)


def table_source(table: Table, spec: DataConfig) -> Source:
    """The same, of a table that has been read."""
    task = task_of(spec)
    if task.has_label and not spec.label:
        raise InputError(f"Name the column to predict with --label. {table.name} has {listing(table.columns, 20)}.")
    headers = list(table.find_each(dict.fromkeys(spec.label), "--label"))
    table, labels, unclear = task.labelled_rows(table, headers, spec)
    user = table.find(spec.user, "--user") if spec.user else None
    users = read_users(table.columns[user], table.name, spec) if user else None
    if not spec.simulate_users:
        warn_of_repeated_people(table, spec, users)
    written = table.columns[headers[0]] if headers else None
    part = Part(table, labels, read_groups(table, spec), users, written_labels=written)
    if not task.has_label:  # A language model sees the text alone.
        text = table.find(str(spec.text), "--text")
        headers = [header for header in table.columns if header != text]
    kind = "text" if spec.text else "table"
    return Source(kind, part, not_features=(*headers, *filter(None, [user])), unclear_label=unclear)


def read_users(column: Column, name: str, spec: DataConfig) -> Column:
    """Each row's user. No row may lack one."""
    users = tidy(column, "the users", spec.keep_case)
    if MISSING in users.present():
        raise InputError(f"Some rows of {name} have no {spec.user!r}, so their user cannot be protected. Fill it in.")
    return users
