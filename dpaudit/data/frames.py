"""A data frame as a table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import count
from typing import Any

import numpy as np

from dpaudit.data.column import Column
from dpaudit.data.spellings import cell_text
from dpaudit.data.table import Table, header_key
from dpaudit.errors import InputError

NAME = "the data frame"


def is_frame(value: Any) -> bool:
    """Whether this is a pandas DataFrame. pandas itself is not needed to tell."""
    return hasattr(value, "columns") and hasattr(value, "isna")


def is_numeric(frame: Any) -> bool:
    """Whether every column's type is one of numbers or truth values."""
    return all(_stored_type(dtype).kind in "buif" for dtype in frame.dtypes)


def array_of_frame(frame: Any) -> np.ndarray:
    """A frame of numbers as an array, with its columns in order."""
    if not is_numeric(frame):
        raise InputError(
            "The data frame holds text, and the model takes an array of numbers. Encode it as in training."
        )
    if frame.isna().to_numpy().any():
        raise InputError(
            "The data frame has blanks, and a frame of numbers is taken as an array. Fill them, or name the label "
            "with `label=` in training, so that it is read as a table."
        )
    array = np.asarray(frame)
    return array.astype(float) if array.dtype == object else array  # As for truth values beside numbers.


def _stored_type(dtype: Any) -> Any:
    """That of a categorical column's values, and NumPy's own for a nullable or sparse one."""
    dtype = dtype.categories.dtype if hasattr(dtype, "categories") else dtype
    return dtype.subtype if hasattr(dtype, "fill_value") else getattr(dtype, "numpy_dtype", dtype)


def table_of_frame(frame: Any, wanted: Sequence[str] = (), decimal: str | None = None) -> Table:
    """The frame as text, as its CSV would hold it. If it has all of `wanted`, no other column is read.

    `decimal` is the mark in its columns of text.
    """
    if not len(frame):
        raise InputError("The data frame has no rows. Check how it was made.")
    keys = set(map(header_key, wanted))
    has_all = keys and keys <= {header_key(str(title)) for title in frame.columns}
    columns: dict[str, Column] = {}
    for title, series in frame.items():
        if has_all and header_key(str(title)) not in keys:
            continue
        if (name := str(title).strip()) in columns:
            raise InputError(f"The data frame has two columns named {name!r}. Rename or drop one.")
        columns[name] = column_of_series(series, decimal)
    return Table(NAME, columns, np.arange(len(frame)), decimal or ".")


def column_of_series(series: Any, decimal: str | None = None) -> Column:
    """One of a frame's columns as text."""
    if series.dtype == object:  # Each cell has its own type. pandas would merge True with 1, whichever came first.
        return _column_of(cells_of_series(series), decimal)
    codes, distinct = series.factorize(use_na_sentinel=False)
    return _column_of(cells_of_series(distinct), decimal).take(codes)


def cells_of_series(series: Any) -> list[Any]:
    """Its values, with None where one is missing. A 32-bit 0.1 stays 0.1, and does not become 0.10000000149."""
    stored = _stored_type(series.dtype)
    # Adding zero makes -0 plain, as pandas takes the two for one value.
    values = series.to_numpy(dtype=stored, na_value=np.nan) + 0 if stored.kind == "f" else series.tolist()
    return [None if is_missing else _plain(value) for value, is_missing in zip(values, series.isna(), strict=True)]


def _plain(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.integer | np.bool_) else value


def _column_of(cells: Iterable[Any], decimal: str | None) -> Column:
    names: dict[str, int] = defaultdict(count().__next__)
    codes = np.array([names[_spelt(cell, decimal)] for cell in cells], np.int32)
    return Column(codes, tuple(names))


def _spelt(cell: Any, decimal: str | None) -> str:
    if isinstance(cell, float | Decimal):
        return str(cell).removesuffix(".0").replace(".", decimal or ".")
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell_text(cell)
