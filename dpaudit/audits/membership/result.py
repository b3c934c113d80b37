"""The result of `membership`."""

from typing import Literal

from pydantic import Field

from dpaudit.evaluation.roc import Separation
from dpaudit.record import Interval, Record
from dpaudit.results import Result


class MembershipAttack(Separation):
    """One attack, overall and in each class and group."""

    attack: str = Field(alias="name")
    by_class: list[Separation]
    by_group: list[Separation]
    roc: list[Interval]


class Membership(Record):
    """The attacks, and the numbers of reference models and population rows behind them."""

    references: int
    population: int
    attacks: list[MembershipAttack]


class MembershipResult(Membership, Result):
    """The answer of `membership`."""

    command: Literal["membership"] = "membership"
