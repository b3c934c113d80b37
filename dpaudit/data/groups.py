"""Turning table columns into groups."""

from itertools import pairwise

import numpy as np

from dpaudit.config import ColumnOptions
from dpaudit.data.column import MISSING, Column, name_key, tidy
from dpaudit.data.table import Table
from dpaudit.errors import InputError

MAX_GROUPS = 5000


def read_groups(table: Table, options: ColumnOptions, notes: list[str]) -> dict[str, Column]:
    """The --group columns, binned where asked. They are keyed as the user named them."""
    bins = {table.find(name, "--bin"): edges for name, edges in options.bin.items()}
    headers = {table.find(name, "--group"): name for name in [*options.group]}
    headers |= {header: header for header in bins if header not in headers}
    groups = {}
    for header, name in headers.items():
        if header in bins:
            groups[name] = _binned(table.numbers(header, "Only numeric columns take --bin."), bins[header], name)
        else:
            groups[name] = as_group(table.columns[header], name, options.keep_case, notes)
            _refuse_continuous(table, header, groups[name])
    return groups


def as_group(column: Column, name: str, keep_case: bool, notes: list[str]) -> Column:
    if len(column.names) > 20 * MAX_GROUPS:
        raise _too_many(name, len(column.names))
    group = tidy(column, f"column {name!r}", keep_case, notes)
    if len(group.names) > MAX_GROUPS:
        raise _too_many(name, len(group.names))
    if MISSING in group.names:
        marks = sorted({text.strip() or "blank" for text in column.names if name_key(text) == MISSING})
        notes.append(
            f"{group.counts()[-1]:,} rows have no {name!r} ({', '.join(marks)}); they form the group {MISSING}."
        )
    return group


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


def _binned(values: np.ndarray, spec: list[float], name: str) -> Column:
    """One whole number asks for that many quantiles, and 0 for no binning; anything else gives edges."""
    known = values[~np.isnan(values)]
    if spec == [0]:
        return as_group(Column.of(values), name, True, [])
    if not spec or not len(known):
        raise InputError(f"--bin {name} needs a count or edges, and a column with numbers in it.")
    if len(spec) == 1 and spec[0] % 1 == 0 and 2 <= spec[0] <= 10:
        shares = np.linspace(0, 1, int(spec[0]) + 1)[1:-1]
        edges = np.unique(np.quantile(known, shares, method="higher"))
        edges = edges[edges > known.min()] if edges.max() > known.min() else np.unique(known)[1:2]
    else:
        edges = np.unique(spec)
    if not len(edges):
        raise InputError(f"Column {name!r} holds one value only, so it cannot be binned. Leave it out.")
    spelt = [f"{edge:.12g}" for edge in edges]
    names = [f"< {spelt[0]}", *(f"{low} to < {high}" for low, high in pairwise(spelt)), f">= {spelt[-1]}"]
    codes = np.where(np.isnan(values), len(names), np.searchsorted(edges, values, side="right"))
    return Column(codes.astype(np.int32), (*names, *([MISSING] if len(known) < len(values) else [])))
