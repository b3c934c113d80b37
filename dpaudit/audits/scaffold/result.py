"""The result of `scaffold`."""

from typing import ClassVar, Literal

from dpaudit.results import Result


class ScaffoldResult(Result):
    """The answer of `scaffold`."""

    command: Literal["scaffold"] = "scaffold"
    config: str
    policy: str
    guesses: list[str]  # What the user should check.
    shows_private_data: ClassVar[bool] = False
