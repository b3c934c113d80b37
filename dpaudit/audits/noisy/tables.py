"""Which groups a noisy report may name, which tables of sums it asks for, and each table's share of the budget.

A table crosses some axes: the group columns, and the class if there are more than two. A row is in one cell of each
table, so more slices cost nothing, and more tables do.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpaudit.audits.noisy.sums import Sums
from dpaudit.data.names import DASHES, MISSING, Column, Groups, name_key, sort_names, trimmed
from dpaudit.data.table_source import MAX_GROUPS
from dpaudit.errors import InputError
from dpaudit.evaluation.partitions import MAX_CELLS, OTHER_GROUPS
from dpaudit.privacy.ledger import Ledger, Query
from dpaudit.tasks.classes import one_of_each

CLASS = None  # The title of the classes' axis, which no column can have.
Titles = tuple[str | None, ...]
Key = Mapping[str, Any]  # Of a slice, as in a `Partition`.

_NAMES_SHARE, _NAMES_DELTA_SHARE = 0.06, 0.05
_AIMED_ROWS = 300  # A larger slice hardly feels the noise, and a much smaller one is past help.
_LEAST_NEED, _LEAST_CLASS_NEED, _CROSSINGS_NEED = 0.1, 0.3, 0.06
_OTHERS_VISIBLE = 2.8  # In deviations of the noise on their count.


class Axis(NamedTuple):
    """Each row's slice. The names and the rough sizes may be published."""

    column: Column
    sizes: np.ndarray


def named_axes(groups: Mapping[str, Column], public: Mapping[str, Sequence[str]], ledger: Ledger) -> dict[Any, Axis]:
    """Each column with its declared and `public` names, and those that enough rows hold. The rest form one group."""
    if not groups:
        return {}
    query = ledger.query("report: group names", _NAMES_SHARE, len(groups), delta_share=_NAMES_DELTA_SHARE)
    return {title: _named(as_written(column), public.get(title, ()), query) for title, column in groups.items()}


def as_written(column: Column) -> Groups:
    """A built-in data set's groups have only one spelling."""
    return column if isinstance(column, Groups) else Groups(column.codes, column.names, column)


def refuse_quantiles(groups: Mapping[str, Column]) -> None:
    """Their edges are single people's values."""
    for title, column in groups.items():
        if as_written(column).is_by_quantile:
            raise quantiles_refused(title)


def quantiles_refused(title: str) -> InputError:
    """For a group column that is binned by them."""
    return InputError(
        f"The quantiles of {title!r} come from the exact rows, which --report-epsilon cannot cover. "
        f"Give --bin edges that you would have chosen without a look, as in --bin {title}=25,45,65."
    )


def _named(groups: Groups, public: Sequence[str], query: Query) -> Axis:
    """Spellings are counted apart, since which of them is the commonest could turn on one row."""
    keep_case = groups.keep_case
    known = one_of_each(groups.declared, keep_case)
    cells = groups.written.rename(lambda name: MISSING if name_key(name) == MISSING else trimmed(name))
    position = cells.match(known, keep_case)
    counts = dict(zip(cells.names, cells.take(np.flatnonzero(position < 0)).counts().tolist(), strict=True))
    # A declared name needs only its size. A head start takes it past the threshold.
    start = 2 * query.threshold
    counts |= dict(zip(known, start + np.bincount(position[position >= 0], minlength=len(known)), strict=True))
    sizes = query.common(counts)
    sizes |= {name: sizes.get(name, start) - start for name in known}
    # A model holds its names in lower case, so the rows' own spelling goes first.
    public = () if groups.is_binned else public
    names = one_of_each([*known, *sorted(sizes, key=lambda name: -sizes[name]), *public], keep_case)
    if "+" not in names and not DASHES.intersection(known):
        cells = cells.rename(lambda name: MISSING if name in DASHES else name)
        sizes |= {MISSING: sizes.get(MISSING, 0) + sum(sizes.get(dash, 0) for dash in sorted(DASHES))}
        names = list(dict.fromkeys(MISSING if name in DASHES else name for name in names))
    names = [name for name in (names if groups.is_binned else sort_names(set(names))) if name != OTHER_GROUPS]
    position = cells.match(names, keep_case)
    column = Column(np.where(position < 0, len(names), position), (*names, OTHER_GROUPS))
    return Axis(column, np.array([sizes.get(name, query.threshold / 2) for name in names]))


def class_axis(label: np.ndarray, classes: list[str], rows: int) -> Axis:
    """The classes' sizes are not worth a query, so they count as even."""
    size = min(rows / len(classes), _AIMED_ROWS / _LEAST_CLASS_NEED)
    return Axis(Column(label, tuple(classes)), np.full(len(classes), size))


def table_needs(axes: Mapping[Any, Axis], rows: int, bearable: float) -> dict[Titles, float]:
    """The tables to ask for. Shares in proportion to these needs widen each table's worst interval alike.

    A slice of 300 rows has a need of 1. A crossing is summed to give its axes' slices, if their need is `bearable`.
    """
    if not axes:
        return {(): max(_LEAST_NEED, min(1.0, _AIMED_ROWS / rows))}
    own = {title: _need(axis.sizes) for title, axis in axes.items()}
    needs: dict[Titles, float] = {(title,): max(_LEAST_NEED, need) for title, need in own.items()}
    crossings = _crossings(axes)
    for titles in crossings:
        cells = math.prod(len(axes[title].column.names) for title in titles)
        summed = max(own[title] * cells / len(axes[title].column.names) for title in titles)
        if summed <= bearable and all((title,) in needs for title in titles):
            apart = sum(needs.pop((title,)) for title in titles)
            needs[titles] = max(summed, apart)
        else:
            needs[titles] = max(_CROSSINGS_NEED, (1 - sum(own.values())) / 2) / len(crossings)
    return needs


def _need(sizes: np.ndarray) -> float:
    relative = np.maximum(sizes, 1) / _AIMED_ROWS
    return float(np.minimum(relative, 1 / relative).max(initial=0))


def _crossings(axes: Mapping[Any, Axis]) -> list[Titles]:
    """The intersection of the groups, and class × group. One that `Partitions` finds too large is not asked for."""
    named = {title: len(axis.sizes) for title, axis in axes.items() if title is not CLASS}
    found: list[Titles] = (
        [tuple(named)] if len(named) > 1 and math.prod(n + 1 for n in named.values()) <= MAX_GROUPS else []
    )
    if CLASS in axes:
        found += [(CLASS, title) for title, n in named.items() if len(axes[CLASS].sizes) * (n + 1) <= MAX_CELLS]
    return found


def cells_of(axes: Mapping[Any, Axis], titles: Titles, rows: int) -> tuple[np.ndarray, int]:
    """Each row's cell in the table that crosses these axes, and the number of cells."""
    codes, size = np.zeros(rows, int), 1
    for title in titles:
        column = axes[title].column
        codes, size = codes * len(column.names) + column.codes, size * len(column.names)
    return codes, size


@dataclass(frozen=True)
class Tables:
    """Tables of noisy sums, with the names along each axis. It holds nothing else of the rows."""

    names: dict[Any, Sequence[str]]
    sums: dict[Titles, Sums]

    @classmethod
    def ask(
        cls,
        axes: Mapping[Any, Axis],
        shares: Mapping[Titles, float],
        ledger: Ledger,
        subject: str,
        measure: Callable[[Query, Titles], Sums],
        times: int = 1,
    ) -> "Tables":
        """One query for each table, which answers so many `times`. `subject` names them in the ledger."""
        sums = {}
        for titles, share in shares.items():
            by = " × ".join("class" if title is CLASS else title for title in titles)
            sums[titles] = measure(ledger.query(f"report: {subject}{by and f' by {by}'}", share, times=times), titles)
        return cls({title: axis.column.names for title, axis in axes.items()}, sums)

    def covers(self, key: Key) -> bool:
        """Whether some table gives this slice."""
        return any(set(self._place(key)) <= set(titles) for titles in self.sums)

    def of(self, keys: Sequence[Key]) -> Sums:
        """The sums of these slices, which are all on the same axes."""
        places = [self._place(key) for key in keys]
        titles = tuple(places[0])
        positions = {title: {name: index for index, name in enumerate(self.names[title])} for title in titles}
        along = [[positions[title][place[title]] for place in places] for title in titles]
        return self._margin(titles).take(self._raveled(titles, along, len(keys)))

    def shown(self, title: str) -> tuple[str, ...]:
        """A column's groups, with the rest as one more if there clearly are any."""
        margin, names = self._margin((title,)), tuple(self.names[title])
        has_others = margin.rows[-1] > max(0.5, _OTHERS_VISIBLE * margin.rows_deviation[-1])
        return names if has_others or len(names) == 1 else names[:-1]

    def _place(self, key: Key) -> dict[Any, str]:
        place = {CLASS: key["class_name"]} if "class_name" in key and CLASS in self.names else {}
        return place | key.get("group", {})

    def _margin(self, titles: Titles) -> Sums:
        """From the table that gives it with the least noise."""
        margins = []
        for crossed, sums in self.sums.items():
            if set(titles) <= set(crossed):
                shape = [len(self.names[title]) for title in crossed]
                along = dict(zip(crossed, np.indices(shape).reshape(len(shape), len(sums.totals)), strict=True))
                margins.append(sums.merged(self._raveled(titles, [along[each] for each in titles], len(sums.totals))))
        return min(margins, key=lambda sums: sums.rows_deviation[0])

    def _raveled(self, titles: Titles, along: Sequence[Any], count: int) -> np.ndarray:
        if not titles:
            return np.zeros(count, int)
        return np.asarray(np.ravel_multi_index(tuple(along), [len(self.names[title]) for title in titles]))


def shares_of(needs: Mapping[Titles, float], share: float) -> dict[Titles, float]:
    """`share` of the budget, divided by need."""
    return {titles: share * need / sum(needs.values()) for titles, need in needs.items()}
