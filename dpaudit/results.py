"""What every result has in common."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from pydantic import Field

from dpaudit.notices import Notice, distinct
from dpaudit.privacy.statement import Privacy, ReportPrivacy
from dpaudit.record import Interval, Record

Verdict = Literal["pass", "fail", "inconclusive"]
EXIT_CODES = {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}


def worst_verdict(verdicts: Sequence[str]) -> Verdict | None:
    """A failure outweighs an undecided rule, which outweighs a pass."""
    order: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
    return next((verdict for verdict in order if verdict in verdicts), None)


class Check(Record):
    """One rule, judged."""

    rule: str
    limit: float
    value: float | None
    ci: Interval | None
    verdict: Verdict
    subject: str | None = None  # The slice or radius that the value belongs to.
    reason: str | None = None
    scope: str | None = None  # The one column or slice that the policy set this limit for.
    left_out: list[str] | None = None  # The slices under the policy's least size.
    more_rows: int | None = None  # About so many more test rows would decide it.
    paired: bool | None = None  # Against an earlier report: whether the two were compared row by row.


class Problem(Record):
    """What went wrong. Programs should match on `code`."""

    code: Literal["bad-input", "out-of-memory", "interrupted", "rank-failed", "internal"]
    message: str


class ErrorResult(Record):
    """What --json prints when a command cannot answer."""

    schema_version: Literal[1] = 1
    command: str
    error: Problem
    exit_code: int


class Result(Record):
    """The answer of a command."""

    schema_version: Literal[1] = 1
    command: str
    warnings: list[str] = Field(default_factory=list)
    notices: list[Notice] = Field(default_factory=list)  # The same warnings, with their codes.
    privacy: Privacy
    setup: dict[str, str] = Field(default_factory=dict)  # What was audited and how, for readers.
    checks: list[Check] = Field(default_factory=list)
    from_private_data: bool | None = None  # Its figures were computed from the rows without noise.
    report_privacy: ReportPrivacy | None = None  # They were computed with noise, for --report-epsilon.
    min_cell: int | None = None
    hidden_slices: int | None = None  # Those under `min_cell`, and others that would give them away.
    shows_private_data: ClassVar[bool] = True

    @property
    def gate(self) -> Verdict | None:
        """The worst verdict of all checks, or None without any."""
        return worst_verdict([check.verdict for check in self.checks])

    @property
    def exit_code(self) -> int:
        """What the command line would exit with."""
        return EXIT_CODES[self.gate]

    def with_warnings(self, found: Sequence[Notice]) -> Self:
        """A copy that lists each of these warnings once."""
        unique = distinct(found)
        return self.replace(notices=unique, warnings=[notice.text for notice in unique])
