"""The result of `canary`."""

from typing import Literal

from dpaudit.results import Result


class CanaryResult(Result):
    """The answer of `canary`."""

    command: Literal["canary"] = "canary"
    epsilon_lower_bound: float
    mu_lower_bound: float | None = None  # If the mechanism is taken as Gaussian. It is no bound on ε.
    curve_refuted: bool | None = None  # Whether the guesses beat the accountant's whole trade-off curve.
    confidence: float
    verdict: Literal["refuted", "not refuted", "no claim"]
    kind: Literal["gradient", "input"]
    canaries: int
    guesses: int
    right_guesses: int
    strategies: int  # The ways of guessing that were tried, and corrected for.
