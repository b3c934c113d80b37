"""Evidence that cannot support a pass, however good the figures look."""

from dpaudit.gate.rules import RULES
from dpaudit.notices import Notice
from dpaudit.privacy.statement import USUAL_DELTA, Privacy
from dpaudit.results import Check

_ABOUT_EPSILON = {"max_epsilon", "max_delta", "max_epsilon_rise", "max_total_epsilon"}
_ROWS_MISSING = "some rows may have been left out wrongly; see the warnings"
# For each of these warnings, why no rule that is measured on the rows can pass.
_REASONS = {
    "rows-unexplained": _ROWS_MISSING,
    "quotes-suspect": _ROWS_MISSING,
    "dash-labels": _ROWS_MISSING,
    "dash-unclear": _ROWS_MISSING,
    "classes-unnamed": _ROWS_MISSING,
    "identifier-repeats": "{column!r} seems to name people who have several rows; pass it to --user, "
    "or to --categorical if it is a code",
    "training-rows-unknown": "the model may have been trained on these rows; pass held-out rows as --test-data",
    "test-rows-in-training": "many test rows are training rows too; pass held-out rows",
    "users-in-both-splits": "the model was trained on some of the test rows' users; hold whole users out",
}
_ABOUT_TEST_ROWS = {"training-rows-unknown", "test-rows-in-training", "users-in-both-splits"}
# A baseline that was trained on the test rows overstates a cost, but can move these ones either way.
_MOVED_EITHER_WAY = {"max_privacy_cost_gap", "max_calibration_error_cost", "max_bias_cost"}
_BASELINE_SAW_ROWS = "the baseline may have been trained on these rows; pass rows that it has not seen as --test-data"
_MOST_DELTA = 1e-3
_COUNT_SLACK = 1.1  # The number of records may be a noisy count.


def doubted(checks: list[Check], warnings: list[Notice]) -> list[Check]:
    """The checks, with each verdict undecided if a warning undermines it."""
    may_overstate_costs = any(each.code == "baseline-rows-unknown" for each in warnings)

    def judged(check: Check) -> Check:
        if may_overstate_costs and _could_be_overstated(check):
            return check.replace(verdict="inconclusive", reason=_BASELINE_SAW_ROWS)
        found = next((each for each in warnings if _undermines(each.code, check.rule)), None)
        if check.verdict != "pass" or found is None:
            return check
        return check.replace(verdict="inconclusive", reason=_REASONS[found.code].format(**found.details))

    return list(map(judged, checks))


def _could_be_overstated(check: Check) -> bool:
    """Whether too high a cost of privacy could have given this verdict."""
    if check.rule not in RULES or not RULES[check.rule].is_cost:
        return False
    return check.verdict == "fail" or (check.verdict == "pass" and check.rule in _MOVED_EITHER_WAY)


def _undermines(code: str, rule: str) -> bool:
    if code not in _REASONS or rule == "forbid_caveats":
        return False
    if rule in _ABOUT_EPSILON:
        return code == "identifier-repeats"  # ε is then for a row, and not for a person.
    return rule != "min_fnr" or code not in _ABOUT_TEST_ROWS


def loose_delta(privacy: Privacy) -> str | None:
    """Why ε says too little at this δ, if it does. From δ = 1/N on, a mechanism may publish whole records."""
    delta, advice = privacy.delta or 0, "lower --delta, or accept it with max_delta in the policy"
    if not (privacy.batch_size and privacy.sample_rate):
        if delta <= USUAL_DELTA:
            return None
        return f"δ = {delta:g} is above {USUAL_DELTA:g}, and the number of {privacy.unit}s is unknown; {advice}"
    units = privacy.batch_size / privacy.sample_rate
    if delta <= min(_MOST_DELTA, _COUNT_SLACK / units):
        return None
    return f"δ = {delta:g} is too large for about {float(f'{units:.2g}'):,.0f} {privacy.unit}s; {advice}"
