"""A policy: reading it, and judging figures by it."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from dpaudit import notices
from dpaudit.audits.disparity import Disparity, Gaps, LabelDisparity, gaps_of
from dpaudit.audits.figures import Figures
from dpaudit.config.files import normal_key, read_mapping
from dpaudit.config.options import NonNegative
from dpaudit.data.names import name_key
from dpaudit.data.table import header_key
from dpaudit.errors import InputError, listing, suggest
from dpaudit.evaluation.partitions import partitions_of
from dpaudit.evaluation.slices import Breakdown, Keyed, Slice
from dpaudit.gate.measures import NO_FAVOURABLE, Measure, level_objection
from dpaudit.gate.rules import RULES, Rule
from dpaudit.notices import Notice
from dpaudit.notices.english import CAVEATS
from dpaudit.privacy.statement import USUAL_DELTA, Privacy
from dpaudit.results import Check, Verdict
from dpaudit.tasks.metric import Metric

# The figures that a rule sees: without small slices, for one column or slice, or as if there were more rows.


Gapped = TypeVar("Gapped", bound=Disparity)
Sliced = TypeVar("Sliced", bound=Breakdown)
_LISTS = ("by_class", "by_group", "by_cell")
_RATE_GAPS = ("demographic_parity", "equalized_odds", "demographic_parity_ratio", "equal_opportunity_ratio")


def without(figures: Figures, is_left_out: Callable[[Keyed], bool]) -> Figures:
    """The figures of the other slices alone, with the gaps between those."""

    def kept(slices: list[Any]) -> list[Any]:
        return [each for each in slices if not is_left_out(each)]

    figures = _with_each_breakdown(
        figures, lambda each: each.replace(**{name: kept(getattr(each, name)) for name in _LISTS})
    )
    if figures.fnr:
        figures = replace(
            figures, fnr=figures.fnr.replace(by_class=kept(figures.fnr.by_class), by_cell=kept(figures.fnr.by_cell))
        )
    return replace(figures, disparity=figures.disparity and with_gaps_anew(figures.disparity))


def with_gaps_anew(disparity: Gapped) -> Gapped:
    """With the gaps between the slices that now give the figure. A column with fewer than two such groups has none."""
    examples = disparity.table
    listed = [each for name in _LISTS for each in getattr(disparity, name)]
    if examples is None:
        titles = {each.title for each in listed}
        return disparity.replace(gaps=disparity.gaps_among(lambda key: Keyed(**key).title in titles))
    with notices.ignored():
        partitions = partitions_of(examples)
    positive = None if disparity.positive_class is None else examples.classes.index(disparity.positive_class)

    @cache
    def between(titles: frozenset[str]) -> Gaps:
        return gaps_of(examples, partitions.only(lambda key: Keyed(**key).title in titles), positive)

    def giving(field: str) -> Gaps:
        """--min-cell takes single figures out of a slice."""
        return between(
            frozenset(
                each.title
                for each in listed
                if field not in each.fields() or not each.n or getattr(each, field) is not None
            )
        )

    rates = {name: getattr(giving("selection_rate"), name) for name in _RATE_GAPS}
    return disparity.replace(gaps=giving("n").with_known(**rates, privacy_cost=giving("privacy_cost").privacy_cost))


def as_whole(figures: Figures, title: str) -> Figures:
    """The figures with the slice of this title in the place of all rows."""

    def promoted(each: Sliced) -> Sliced:
        own = next((one for name in _LISTS for one in getattr(each, name) if one.title == title), None)
        return each.replace(overall=own or each.overall.emptied())

    return _with_each_breakdown(figures, promoted)


def enlarged(figures: Figures, times: float) -> Figures:
    """The same estimates, with the intervals that so many times the test rows would give them."""

    def with_gaps(disparity: Gapped) -> Gapped:
        assert disparity.table is not None
        labels = disparity.by_label and list(map(with_gaps, disparity.by_label))
        return with_gaps_anew(
            disparity.replace(table=replace(disparity.table, times=times)).with_known(by_label=labels)
        )

    figures = with_each_slice(figures, lambda each: _enlarged(each, times))
    return replace(figures, disparity=figures.disparity and with_gaps(figures.disparity))


def with_each_slice(figures: Figures, change: Callable[[Slice], Slice]) -> Figures:
    """With this change made to all rows and to every slice, also under attack and of each label. Gaps stay."""

    def of_all(each: Sliced) -> Sliced:
        lists = {name: list(map(change, getattr(each, name))) for name in _LISTS}
        labels = [of_all(label) for label in getattr(each, "by_label", None) or ()]
        return each.replace(overall=change(each.overall), **lists).with_known(by_label=labels or None)

    return _with_each_breakdown(figures, of_all)


def _enlarged(each: Slice, times: float) -> Slice:
    changes: dict[str, Any] = {"effective_n": times * (each.effective_n or each.n)}
    for name, ci in each.fields().items():
        if name.endswith("_ci") and ci is not None:
            value = getattr(each, name.removesuffix("_ci"))
            changes[name] = tuple(value + (end - value) / times**0.5 for end in ci)
    return each.replace(**changes)


def _with_each_breakdown(figures: Figures, change: Callable[[Any], Any]) -> Figures:
    attack = figures.attack and figures.attack.replace(results=[change(at) for at in figures.attack.results])
    return replace(figures, disparity=figures.disparity and change(figures.disparity), attack=attack)


# Evidence that cannot support a pass, however good the figures look.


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


Limits = Mapping[str, float]
FORBID = "forbid_caveats"
TOTAL = "max_total_epsilon"
SPANS_LIMIT = "the interval spans the limit"
_ONE_DRAW = "it rests on one training run; `dpaudit audit` measures the spread between runs"
_MULTIPLES = [2 ** (step / 6) for step in range(1, 61)]  # Of the test rows, up to about a thousand times.


@dataclass(frozen=True)
class Policy:
    """The limit of each rule. `max_gap` stands for the gap between classes and, if there are groups, between those."""

    limits: Limits = field(default_factory=dict)
    max_gap: float | None = None
    point_estimates: bool = False
    forbidden: tuple[str, ...] = ()  # The codes of caveats.
    least_size: int = 0  # Slices with fewer test rows are left out.
    columns: Mapping[str, Limits] = field(default_factory=dict)  # Further limits, for one column's groups.
    slices: Mapping[str, Limits] = field(default_factory=dict)

    @property
    def needs_spread(self) -> bool:
        """Whether a rule limits a cost of privacy, and so must know how much that varies between training runs."""
        return self.needs_baseline and not self.point_estimates

    @property
    def needs_baseline(self) -> bool:
        """Whether a rule limits a cost of privacy."""
        return any(rule.is_cost for rule in self.rules)

    @property
    def rules(self) -> list[Rule]:
        """Those that `judge` applies, to any column or slice."""
        return [RULES[name] for each in self._all_limits for name in each if name != TOTAL]

    @property
    def has_rules(self) -> bool:
        """Whether it judges anything."""
        return bool(self.rules or self.forbidden) or self.max_gap is not None

    @property
    def judges_rows(self) -> bool:
        """Whether any rule is about more than the model's privacy record."""
        names = [name for each in self._all_limits for name in each]
        return self.max_gap is not None or any(RULES[name].section != "privacy" for name in names)

    @property
    def _all_limits(self) -> list[Limits]:
        return [self.limits, *self.columns.values(), *self.slices.values()]

    def judge(self, figures: Figures, counts_rows: bool = True) -> list[Check]:
        """One check for each rule. With `counts_rows`, an undecided one says how many more rows would decide it."""
        self.check_units(figures.headline)
        counts_rows = counts_rows and not figures.is_noisy
        if figures.disparity and figures.disparity.by_label:
            return self._judge_each_label(figures, figures.disparity.by_label, counts_rows)
        limits, sliced = {name: limit for name, limit in self.limits.items() if name != TOTAL}, figures.disparity
        if self.max_gap is not None and (sliced is None or sliced.by_class):
            limits["max_class_gap"] = self.max_gap
        if self.max_gap is not None and sliced and (sliced.gaps.group or not sliced.by_class):
            limits["max_group_gap"] = self.max_gap
        every = _slices_of(figures)
        # A noisy slice is left out only if it is surely small.
        small = [each for each in every if (each.n_ci[1] if each.n_ci else each.n) < self.least_size]
        titles = {each.title for each in small}
        kept = without(figures, lambda each: each.title in titles) if small else figures
        checks = self._checks(limits, kept, small, counts_rows)
        for name, own in self.columns.items():
            column = _column_named(name, every)
            narrowed = without(kept, lambda each: list(each.group or ()) != [column])  # noqa: B023
            left_out = [each for each in small if list(each.group or ()) == [column]]
            checks += [each.replace(scope=column) for each in self._checks(own, narrowed, left_out, counts_rows)]
        for name, own in self.slices.items():
            title = _slice_named(name, every, may_be_unnamed=figures.is_noisy)
            found = self._checks(own, as_whole(figures, title), [], counts_rows, _rows_of(figures))
            checks += [each.replace(scope=title) for each in found]
        return [*checks, self._check_caveats(figures.privacy)] if self.forbidden else checks

    def judge_total(self, privacy: Privacy) -> Check:
        """The rule on an account's total. `judge` leaves it out, since it is for a whole call, not for one model."""
        return self._checks({TOTAL: self.limits[TOTAL]}, Figures(privacy), [], counts_rows=False)[0]

    def check_units(self, headline: Metric | None) -> None:
        """Refuse a gap or cost of 5 for a task whose gaps are fractions, since 5% was surely meant."""
        limits = [("--max-gap", self.max_gap or 0)]
        limits += [
            (name, limit) for each in self._all_limits for name, limit in each.items() if RULES[name].is_share is None
        ]
        for name, limit in limits:
            if headline and headline.unit.is_share and limit > 1:
                raise InputError(f"{name} is a fraction here, so {limit:g} is too large. Write 0.05 or 5%.")

    def _judge_each_label(self, figures: Figures, labels: list[LabelDisparity], counts_rows: bool) -> list[Check]:
        """A mean over the labels would hide a rare one, so each must meet every rule on slices by itself."""

        def part(on_slices: bool) -> Policy:
            def kept(limits: Limits) -> Limits:
                return {
                    name: limit for name, limit in limits.items() if (RULES[name].section == "disparity") == on_slices
                }

            columns, slices = (
                {name: kept(each) for name, each in scopes.items() if kept(each)}
                for scopes in (self.columns, self.slices)
            )
            own = replace(self, limits=kept(self.limits), columns=columns, slices=slices)
            return replace(own, forbidden=()) if on_slices else replace(own, max_gap=None)

        assert figures.disparity is not None
        checks = part(False).judge(replace(figures, disparity=figures.disparity.replace(by_label=None)), counts_rows)
        for label in labels:
            for check in part(True).judge(Figures(figures.privacy, label), counts_rows):
                checks.append(check.replace(scope=": ".join(filter(None, [label.label, check.scope]))))
        return checks

    def _checks(
        self,
        limits: Limits,
        figures: Figures,
        small: list[Slice],
        counts_rows: bool,
        rows: Mapping[str, int] | None = None,
    ) -> list[Check]:
        checks = []
        for name, limit in limits.items():
            rule = RULES[name]
            measure, left_out = rule.measure(figures), [each.title for each in small if rule.concerns(each)]
            if name == "max_epsilon" and "max_delta" not in limits:
                measure = replace(measure, doubt=measure.doubt or loose_delta(figures.privacy))
            verdict, reason = self._verdict(name, limit, measure)
            check = Check(rule=name, limit=limit, value=measure.value, ci=measure.ci, verdict=verdict)
            if measure.value is None and left_out and reason != NO_FAVOURABLE and getattr(figures, rule.section):
                reason = f"too few slices have {self.least_size:,} test rows or more"
            elif verdict == "inconclusive" and reason is None:
                count = (rows or _rows_of(figures)).get(rule.section) if counts_rows else None
                more = count and self._more_rows(name, limit, figures, measure, count)
                check, reason = check.with_known(more_rows=more), _why_undecided(more, count, figures)
            checks.append(check.with_known(subject=measure.subject, reason=reason, left_out=left_out or None))
        return checks

    def _more_rows(self, rule: str, limit: float, figures: Figures, measure: Measure, rows: int) -> int | None:
        """To two figures, if the estimates stay as they are."""

        def decides(times: float) -> bool:
            assert measure.value is not None and measure.ci is not None
            if RULES[rule].section == "membership":
                low, high = (measure.value + (end - measure.value) / times**0.5 for end in measure.ci)
                return not low <= limit <= high
            return self._verdict(rule, limit, RULES[rule].measure(enlarged(figures, times)))[0] != "inconclusive"

        position = bisect_left(_MULTIPLES, True, key=decides)
        if position == len(_MULTIPLES):
            return None
        return max(1, math.ceil(float(f"{rows * (_MULTIPLES[position] - 1):.2g}")))

    def _check_caveats(self, privacy: Privacy) -> Check:
        """A model without an ε has no caveats, which is no merit."""
        check = Check(rule=FORBID, limit=0, value=None, ci=None, verdict="pass")
        if privacy.epsilon is None:
            return check.replace(verdict="fail" if privacy.is_non_private else "inconclusive", reason=privacy.reason)
        caveats = [*privacy.notices, *(privacy.account.notices if privacy.account else ())]
        found = sorted({each.code for each in caveats} & set(self.forbidden))
        if found:
            return check.replace(value=len(found), verdict="fail", reason=f"it bears {', '.join(found)}")
        return check.replace(value=0)

    def _verdict(self, rule: str, limit: float, measure: Measure) -> tuple[Verdict, str | None]:
        """A rule passes if its whole interval is within the limit, and fails if the whole of it is beyond."""
        if measure.value is None:
            return "fail" if measure.fails else "inconclusive", measure.doubt or "it could not be measured"
        if measure.is_one_draw and not self.point_estimates:
            return "inconclusive", measure.doubt or _ONE_DRAW
        is_off, objection = level_objection(measure.levels, limit, self.point_estimates)
        if is_off:
            return "fail", objection
        doubt = measure.doubt or objection
        ends = (measure.value,) if self.point_estimates or measure.ci is None else measure.ci
        slack = 1e-12 * limit  # 0.8 - 0.7 is a hair above 0.1 in floating point.
        if rule.startswith("max_"):
            within = [end <= limit + slack for end in ends]
        else:
            within = [end >= limit - slack for end in ends]
        if not any(within):
            return "fail", doubt
        if all(within) and not doubt:
            return "pass", None
        return "inconclusive", doubt


def _why_undecided(more: int | None, rows: int | None, figures: Figures) -> str:
    text = SPANS_LIMIT
    if more:
        return f"{text}; about {more:,} more test rows would decide it, if the estimates hold"
    if not rows:
        return text
    if figures.disparity and figures.disparity.runs > 1:
        return f"{text}, and more test rows alone would not decide it; raise --seeds"
    return f"{text}, which is too near the estimate for any likely number of test rows to decide it"


def _rows_of(figures: Figures) -> dict[str, int]:
    """The test rows behind each audit."""
    rows = {"disparity": figures.disparity.overall.n} if figures.disparity else {}
    if figures.attack:
        rows["attack"] = figures.attack.clean.n
    if figures.membership:
        rows["membership"] = figures.membership.attacks[0].non_members + figures.membership.population
    return rows


def _slices_of(figures: Figures) -> list[Slice]:
    found = figures.disparity
    return [*found.by_class, *found.by_group, *found.by_cell] if found else []


def _column_named(name: str, slices: list[Slice]) -> str:
    """Without slices, every rule about them is undecided anyway."""
    columns = list(dict.fromkeys(column for each in slices for column in each.group or ()))
    found = next((column for column in columns if header_key(column) == header_key(name)), None)
    if found is None and slices:
        hint = suggest(name, columns) if columns else "Pass it to --group."
        raise InputError(f"The policy sets limits for the column {name!r}, which is not a group. {hint}")
    return found or name


def _slice_named(name: str, slices: list[Slice], may_be_unnamed: bool) -> str:
    """The title of the slice that `sex=Female` or `class=>50K, sex=Female` means. A noisy report may lack it."""

    def spelt(text: str) -> list[str]:
        return sorted(name_key(part.replace("=", "").replace(" ", "")) for part in text.split(","))

    found = [each for each in slices if spelt(as_written(each)) == spelt(name)]
    found = [each for each in found if as_written(each) == name] or found
    if len(found) != 1 and slices and (found or not may_be_unnamed):
        hint = suggest(name, map(as_written, found or slices))
        raise InputError(f"The policy sets limits for {name!r}, which names {len(found) or 'no'} slices here. {hint}")
    return found[0].title if found else name


def as_written(each: Keyed) -> str:
    """A slice as a policy names it."""
    parts = {} if each.class_name is None else {"class": each.class_name}
    return ", ".join(f"{column}={value}" for column, value in (*parts.items(), *(each.group or {}).items()))


# Reading a policy file.


_LEAST, _COLUMNS, _SLICES = "min_slice_size", "columns", "slices"
_SPELLINGS = {"max_equalised_odds_gap": "max_equalized_odds_gap"}


def read_policy(path: str) -> Policy:
    """The policy that a file sets."""
    written = read_mapping(path)
    least = _least_size(written.pop(_LEAST), path) if _LEAST in written else 0
    if not written:
        raise InputError(f"The policy {path} has no rules. Add one, such as `max_epsilon: 3`.")
    forbidden = _codes(written.pop(FORBID), path) if FORBID in written else []
    for_columns = [name for name, rule in RULES.items() if rule.over in ("groups", "cells", "classes and groups")]
    columns = _scoped(written, _COLUMNS, for_columns, path)
    slices = _scoped(written, _SLICES, [name for name, rule in RULES.items() if rule.suits_one_slice], path)
    return Policy(_limits(written, path), forbidden=tuple(forbidden), least_size=least, columns=columns, slices=slices)


def _least_size(text: Any, path: str) -> int:
    if not re.fullmatch(r"\d{1,9}", str(text)):
        raise InputError(f"In {path}, {_LEAST} needs a whole number of test rows; got {text!r}.")
    return int(text)


def _scoped(written: dict[str, Any], key: str, allowed: list[str], path: str) -> dict[str, dict[str, float]]:
    """The limits under `columns` or `slices`, which are taken out of `written`."""
    if key not in written:
        return {}
    scopes = written.pop(key)
    if (
        not isinstance(scopes, dict)
        or not scopes
        or not all(isinstance(each, dict) and each for each in scopes.values())
    ):
        example = "sex: {max_group_gap: 0.1}" if key == _COLUMNS else "sex=Female: {min_accuracy: 0.8}"
        raise InputError(f"In {path}, `{key}` needs indented lines that each give a name and rules, as in `{example}`.")
    found = {name: _limits(rules, path) for name, rules in scopes.items()}
    for name, limits in found.items():
        if unsuited := [rule for rule in limits if rule not in allowed]:
            raise InputError(
                f"In {path}, {unsuited[0]} cannot be set for {name!r} alone. Choose from {listing(allowed, 20)}."
            )
    return found


def _limits(written: dict[str, Any], path: str) -> dict[str, float]:
    limits = {}
    for spelling, text in written.items():
        rule = _SPELLINGS.get(normal_key(spelling), normal_key(spelling))
        if rule not in RULES:
            raise InputError(
                f"{path} has an unknown rule {rule!r}. {suggest(rule, [*RULES, FORBID, _LEAST, _COLUMNS, _SLICES])}"
            )
        if rule in limits:
            raise InputError(f"{path} sets {rule} twice, in two spellings. Keep one.")
        limits[rule] = _limit(rule, text, path)
    return limits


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
        advice = "" if RULES[rule].is_share else " Write it with no unit or thousands separator, as in 1500.5."
        raise InputError(f"In {path}, {rule} needs a number of 0 or more; got {text!r}.{advice}") from None
    if RULES[rule].is_share and limit > 1:
        raise InputError(f"In {path}, {rule} is a fraction, so {text} is too large. Write 0.05 or 5%.")
    return limit
