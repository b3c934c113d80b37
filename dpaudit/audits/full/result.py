"""The result of `audit`."""

from typing import Literal

from dpaudit.audits.cause.result import Cause
from dpaudit.audits.disparity.result import Disparity
from dpaudit.audits.fnr.result import Fnr
from dpaudit.audits.membership.result import Membership
from dpaudit.audits.repair.result import Repair
from dpaudit.audits.robustness.result import Robustness
from dpaudit.audits.train.result import Training
from dpaudit.results import Result


class AuditResult(Result):
    """A section that could not run is null, and `skipped` says why."""

    command: Literal["audit"] = "audit"
    findings: list[str]
    train: Training | None = None
    disparity: Disparity
    fnr: Fnr | None
    attack: Robustness | None
    membership: Membership | None = None
    explain: Cause | None = None
    remedy: Repair | None = None
    skipped: dict[str, str]
