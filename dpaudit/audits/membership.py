"""What leaks in practice, and about whom? The records; `membership_runs` computes them."""

from typing import Literal

from pydantic import Field

from dpaudit.audits.results import Result
from dpaudit.evaluation.roc import Separation
from dpaudit.record import Interval, Record


class MembershipAttack(Separation):
    attack: str = Field(alias="name")
    by_class: list[Separation]
    by_group: list[Separation]
    roc: list[Interval]


class Membership(Record):
    references: int
    population: int
    attacks: list[MembershipAttack]


class MembershipResult(Membership, Result):
    command: Literal["membership"] = "membership"
