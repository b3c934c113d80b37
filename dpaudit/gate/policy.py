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
from dpaudit.results import Check, Verdict

_ROWS_MAY_BE_MISSING = {"rows-unexplained", "quotes-suspect", "dash-labels"}
_NOT_ABOUT_ROWS = {"max_epsilon", "max_delta", "max_epsilon_rise"}
_SPELLINGS = {"max_equalised_odds_gap": "max_equalized_odds_gap"}


@dataclass(frozen=True)
class Policy:
    """The limit of each rule. `max_gap` stands for the gap between classes and, if there are groups, between those."""

    limits: Mapping[str, float] = field(default_factory=dict)
    max_gap: float | None = None
    point_estimates: bool = False

    def judge(self, figures: Figures) -> list[Check]:
        """One check for each rule."""
        limits = dict(self.limits)
        if self.max_gap is not None:
            limits["max_class_gap"] = self.max_gap
            if figures.disparity and figures.disparity.gaps.group:
                limits["max_group_gap"] = self.max_gap
        return [self._check(rule, limit, RULES[rule].measure(figures)) for rule, limit in limits.items()]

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


def read_limits(path: str) -> dict[str, float]:
    """The limit of each rule in a policy file."""
    written = read_mapping(path)
    if not written:
        raise InputError(f"The policy {path} has no rules. Add one, such as `max_epsilon: 3`.")
    limits = {}
    for spelling, text in written.items():
        rule = _SPELLINGS.get(spelling, spelling)
        if rule not in RULES:
            raise InputError(f"{path} has an unknown rule {rule!r}. {suggest(rule, RULES)}")
        if rule in limits:
            raise InputError(f"{path} sets {rule} twice, in two spellings. Keep one.")
        limits[rule] = _limit(rule, text, path)
    return limits


def _limit(rule: str, text: Any, path: str) -> float:
    try:
        limit = TypeAdapter(NonNegative).validate_python(text)
    except ValidationError:
        raise InputError(f"In {path}, {rule} needs a number of 0 or more; got {text!r}.") from None
    if RULES[rule].is_share and limit > 1:
        raise InputError(f"In {path}, {rule} is a fraction, so {text} is too large. Write 0.05 or 5%.")
    return limit
