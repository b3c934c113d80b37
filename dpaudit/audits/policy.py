"""The gate: reading a policy, and judging figures by it."""

from pydantic import TypeAdapter, ValidationError

from dpaudit.audits.results import Check, Verdict
from dpaudit.audits.rules import RULES, Figures, Measure
from dpaudit.config import Settings
from dpaudit.config.values import NonNegative
from dpaudit.config.yaml_file import read_mapping
from dpaudit.errors import InputError, suggest

_LIMIT = TypeAdapter(NonNegative)
_SPELLINGS = {"max_equalised_odds_gap": "max_equalized_odds_gap"}


def read_policy(settings: Settings) -> dict[str, float]:
    """The limit of each rule in --policy and the shorthand flags. Call it before the work, to fail early."""
    policy = {}
    if settings.policy:
        written = read_mapping(settings.policy)
        if not written:
            raise InputError(f"The policy {settings.policy} has no rules. Add one, such as `max_epsilon: 3`.")
        for rule, text in written.items():
            rule = _SPELLINGS.get(rule, rule)
            if rule not in RULES:
                raise InputError(f"{settings.policy} has an unknown rule {rule!r}. {suggest(rule, RULES)}")
            try:
                policy[rule] = _LIMIT.validate_python(text)
            except ValidationError:
                raise InputError(f"In {settings.policy}, {rule} needs a number of 0 or more; got {text!r}.") from None
            if RULES[rule].is_share and policy[rule] > 1:
                raise InputError(
                    f"In {settings.policy}, {rule} is a fraction, so {text} is too large. Write 0.05 or 5%."
                )
    shorthand = {rule: getattr(settings, rule) for rule in ("max_epsilon", "min_accuracy", "min_robust_accuracy")}
    return policy | {rule: limit for rule, limit in shorthand.items() if limit is not None}


def judge(policy: dict[str, float], figures: Figures, settings: Settings) -> list[Check]:
    if settings.max_gap is not None:
        has_groups = figures.disparity and figures.disparity.gaps.group
        policy = policy | dict.fromkeys(["max_class_gap", *(["max_group_gap"] if has_groups else [])], settings.max_gap)
    return [
        _check(rule, limit, RULES[rule].measure(figures), settings.point_estimates) for rule, limit in policy.items()
    ]


def _check(rule: str, limit: float, measure: Measure, point_estimates: bool) -> Check:
    """A rule passes if its whole interval is within the limit, and fails if the whole of it is beyond."""
    verdict: Verdict = "fail" if measure.fails else "inconclusive"
    reason = measure.doubt
    if measure.value is not None:
        ends = (measure.value,) if point_estimates or measure.ci is None else measure.ci
        slack = 1e-12 * limit  # 0.8 - 0.7 is a hair above 0.1 in floating point.
        within = [end <= limit + slack if rule.startswith("max_") else end >= limit - slack for end in ends]
        if not any(within):
            verdict = "fail"
        elif all(within) and not reason:
            verdict = "pass"
        else:
            reason = reason or "the interval spans the limit; more test rows would decide it"
    notes = {key: text for key, text in (("subject", measure.subject), ("reason", reason)) if text}
    return Check(rule=rule, limit=limit, value=measure.value, ci=measure.ci, verdict=verdict, **notes)
