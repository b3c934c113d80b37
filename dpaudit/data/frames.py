"""A data frame as a table."""

from typing import Any

import numpy as np

from dpaudit.data.column import Column
from dpaudit.data.table import Table, header_key


def is_frame(value: Any) -> bool:
    """Whether this is a pandas DataFrame. pandas itself is not needed to tell."""
    return hasattr(value, "columns") and hasattr(value, "isna")


def table_of_frame(frame: Any, wanted: list[str]) -> Table:
    """The `wanted` columns as text, as a file would hold them. If one is absent, all are kept for the error to list."""
    keys = set(map(header_key, wanted))
    titles = [title for title in frame.columns if header_key(str(title)) in keys]
    columns = {}
    for title in titles if len(titles) >= len(keys) else frame.columns:
        values = np.array(frame[title], object)
        values[np.asarray(frame[title].isna())] = None
        columns[str(title)] = Column.of(values)
    return Table("the data frame", columns, np.arange(len(frame)), ".")
