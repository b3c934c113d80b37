"""The result of `export`."""

from typing import ClassVar, Literal

from dpaudit.results import Result


class ExportResult(Result):
    """The answer of `export`. `release` is null if a gate kept it from being written."""

    command: Literal["export"] = "export"
    shows_private_data: ClassVar[bool] = False
    release: str | None
