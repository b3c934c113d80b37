"""A policy, and judging figures by it."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dpaudit.audits.disparity import LabelDisparity
from dpaudit.audits.figures import Figures
from dpaudit.data.names import name_key
from dpaudit.data.table import header_key
from dpaudit.errors import InputError, suggest
from dpaudit.evaluation.slices import Keyed, Slice
from dpaudit.gate.doubts import loose_delta
from dpaudit.gate.measures import NO_FAVOURABLE, Measure, level_objection
from dpaudit.gate.rules import RULES, Rule
from dpaudit.gate.variants import as_whole, enlarged, without
from dpaudit.privacy.statement import Privacy
from dpaudit.results import Check, Verdict
from dpaudit.tasks.metric import Metric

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
