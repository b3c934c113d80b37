"""Reading a policy, and judging figures by it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dpaudit.audits.figures import Figures
from dpaudit.config.values import NonNegative
from dpaudit.config.yaml_file import read_mapping
from dpaudit.errors import InputError, suggest
from dpaudit.gate.measures import Measure
from dpaudit.gate.rules import RULES
from dpaudit.notices import Notice
from dpaudit.notices.caveats import CAVEATS
from dpaudit.privacy.statement import Privacy
from dpaudit.results import Check, Verdict

FORBID = "forbid_caveats"
_ROWS_MAY_BE_MISSING = {"rows-unexplained", "quotes-suspect", "dash-labels"}
_NOT_ABOUT_ROWS = {"max_epsilon", "max_delta", "max_epsilon_rise", FORBID}
_SPELLINGS = {"max_equalised_odds_gap": "max_equalized_odds_gap"}


@dataclass(frozen=True)
class Policy:
    """The limit of each rule. `max_gap` stands for the gap between classes and, if there are groups, between those."""

    limits: Mapping[str, float] = field(default_factory=dict)
    max_gap: float | None = None
    point_estimates: bool = False
    forbidden: tuple[str, ...] = ()  # The codes of caveats.

    def judge(self, figures: Figures) -> list[Check]:
        """One check for each rule."""
        limits = dict(self.limits)
        if self.max_gap is not None:
            limits["max_class_gap"] = self.max_gap
            if figures.disparity and figures.disparity.gaps.group:
                limits["max_group_gap"] = self.max_gap
        checks = [self._check(rule, limit, RULES[rule].measure(figures)) for rule, limit in limits.items()]
        return [*checks, self._check_caveats(figures.privacy)] if self.forbidden else checks

    def _check_caveats(self, privacy: Privacy) -> Check:
        """A model without an ε has no caveats, which is no merit."""
        check = Check(rule=FORBID, limit=0, value=None, ci=None, verdict="pass")
        if privacy.epsilon is None:
            return check.replace(verdict="fail" if privacy.is_non_private else "inconclusive", reason=privacy.reason)
        found = sorted({each.code for each in privacy.notices} & set(self.forbidden))
        if found:
            return check.replace(value=len(found), verdict="fail", reason=f"it bears {', '.join(found)}")
        return check.replace(value=0)

    def _check(self, rule: str, limit: float, measure: Measure) -> Check:
        verdict, reason = self._verdict(rule, limit, measure)
        check = Check(rule=rule, limit=limit, value=measure.value, ci=measure.ci, verdict=verdict)
        return check.with_known(subject=measure.subject, reason=reason)

    def _verdict(self, rule: str, limit: float, measure: Measure) -> tuple[Verdict, str | None]:
        """A rule passes if its whole interval is within the limit, and fails if the whole of it is beyond."""
        if measure.value is None:
            return "fail" if measure.fails else "inconclusive", measure.doubt
        ends = (measure.value,) if self.point_estimates or measure.ci is None else measure.ci
        slack = 1e-12 * limit  # 0.8 - 0.7 is a hair above 0.1 in floating point.
        if rule.startswith("max_"):
            within = [end <= limit + slack for end in ends]
        else:
            within = [end >= limit - slack for end in ends]
        if not any(within):
            return "fail", measure.doubt
        if all(within) and not measure.doubt:
            return "pass", None
        return "inconclusive", measure.doubt or "the interval spans the limit; more test rows would decide it"


def doubted(checks: list[Check], warnings: list[Notice]) -> list[Check]:
    """While rows may be missing for no known reason, nothing that was measured on the rest can pass."""
    if not any(warning.code in _ROWS_MAY_BE_MISSING for warning in warnings):
        return checks
    undecided = {"verdict": "inconclusive", "reason": "some rows may have been left out wrongly; see the warnings"}
    return [
        check.replace(**undecided) if check.verdict == "pass" and check.rule not in _NOT_ABOUT_ROWS else check
        for check in checks
    ]


def read_policy(path: str) -> tuple[dict[str, float], list[str]]:
    """The limit of each rule in a policy file, and the caveats that it forbids."""
    written = read_mapping(path)
    if not written:
        raise InputError(f"The policy {path} has no rules. Add one, such as `max_epsilon: 3`.")
    forbidden = _codes(written.pop(FORBID), path) if FORBID in written else []
    limits = {}
    for spelling, text in written.items():
        rule = _SPELLINGS.get(spelling, spelling)
        if rule not in RULES:
            raise InputError(f"{path} has an unknown rule {rule!r}. {suggest(rule, [*RULES, FORBID])}")
        if rule in limits:
            raise InputError(f"{path} sets {rule} twice, in two spellings. Keep one.")
        limits[rule] = _limit(rule, text, path)
    return limits, forbidden


def _codes(written: Any, path: str) -> list[str]:
    items = written.split(",") if isinstance(written, str) else written
    if not isinstance(items, list) or not items:
        raise InputError(f"In {path}, {FORBID} needs a list of codes, such as [seeded, columns-from-data].")
    codes = [str(item).strip().lower().replace("_", "-") for item in items]
    for code in codes:
        if code not in CAVEATS:
            raise InputError(f"In {path}, {FORBID} names an unknown caveat {code!r}. {suggest(code, CAVEATS)}")
    return codes


def _limit(rule: str, text: Any, path: str) -> float:
    try:
        limit = TypeAdapter(NonNegative).validate_python(text)
    except ValidationError:
        raise InputError(f"In {path}, {rule} needs a number of 0 or more; got {text!r}.") from None
    if RULES[rule].is_share and limit > 1:
        raise InputError(f"In {path}, {rule} is a fraction, so {text} is too large. Write 0.05 or 5%.")
    return limit
