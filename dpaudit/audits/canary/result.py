"""The result of `canary`."""

from typing import Literal

from dpaudit.results import Result


class CanaryResult(Result):
    """The answer of `canary`."""

    command: Literal["canary"] = "canary"
    epsilon_lower_bound: float
    confidence: float
    verdict: Literal["refuted", "not refuted", "no claim"]
    kind: Literal["gradient", "input"]
    canaries: int
    guesses: int
    right_guesses: int
    strategies: int  # The ways of guessing that were tried, and corrected for.
