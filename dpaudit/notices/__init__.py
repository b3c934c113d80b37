"""Warnings and caveats, as data: a code and its fields. Their English is in `english.py`.

    with notices.collect() as found:
        notices.warn("batch-capped", units=900, unit="rows")
    found[0].text  # "The batch size was capped at the 900 training rows."

A warning goes to the nearest `collect` above it. A caveat limits an ε, so it travels with the privacy record.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from string import Formatter
from typing import Any

from dpaudit.errors import listing
from dpaudit.notices.english import CAVEATS, WARNINGS
from dpaudit.record import Record

_MOST_NAMES = 20  # A field can list a whole column's values, and a notice keeps only the first.


class Notice(Record):
    """Programs should match on `code`. `text` is for people, and may be reworded."""

    code: str
    details: dict[str, Any]
    text: str


_collected: ContextVar[list[Notice] | None] = ContextVar("collected", default=None)


def warn(code: str, **fields: Any) -> None:
    """Give the warning with this code to whoever is collecting."""
    repeat([_notice(code, WARNINGS[code], fields)])


def caveat(code: str, **fields: Any) -> Notice:
    """The caveat with this code, for a privacy record."""
    return _notice(code, CAVEATS[code], fields)


def reworded(warning: Notice, changes: dict[str, Any]) -> Notice:
    """The same warning, with other values in some of its fields."""
    return _notice(warning.code, WARNINGS[warning.code], warning.details | changes)


def repeat(warnings: Iterable[Notice]) -> None:
    """Pass on warnings that were collected elsewhere, as in a worker or an earlier run."""
    found = _collected.get()
    if found is not None:
        found.extend(warnings)


@contextmanager
def collect() -> Iterator[list[Notice]]:
    """Gather the warnings given inside this block. They go no further unless they are repeated."""
    found: list[Notice] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def ignored() -> AbstractContextManager[object]:
    """Drop the warnings given inside this block, for trial work whose result the user never sees."""
    return collect()


def distinct(found: Iterable[Notice]) -> list[Notice]:
    """Each notice once, in order."""
    return list({notice.text: notice for notice in found}.values())


def _notice(code: str, template: str, fields: dict[str, Any]) -> Notice:
    details = {name: _plain(value) for name, value in fields.items()}
    return Notice(code=code, details=details, text=_Wording().format(template, **fields))


def _plain(value: Any) -> Any:
    """A field as JSON can hold it."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value[:_MOST_NAMES]]
    if hasattr(value, "item"):  # A NumPy scalar.
        return value.item()
    return value if isinstance(value, str | int | float) else str(value)


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("list"):
            return listing(value, int(format_spec.removeprefix("list")))
        if format_spec == "counts":
            rest = f" and {len(value) - 8:,} more" if len(value) > 8 else ""
            return ", ".join(f"{count:,} in {name!r}" for name, count in value[:8]) + rest
        if format_spec == "and":
            return " and ".join(value)
        return format(value, format_spec)
