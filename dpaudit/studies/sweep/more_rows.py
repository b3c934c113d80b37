"""A forecast of what more rows would buy at the same ε.

With k times the rows, each noisy sum holds k times the signal. So the rows at hand imitate that run, if they follow
its recipe with a k-th of its noise. That leaves out what any model learns from rows that it has not seen, which an
imitation on half of the rows measures. An imitation is not private at that ε: no model, and no ε, of one is kept.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpaudit.audits.figures import Figures
from dpaudit.config.run import RunConfig
from dpaudit.config.settings import Settings
from dpaudit.data.dataset import Rows
from dpaudit.evaluation.slices import Slice
from dpaudit.gate.doubts import doubted
from dpaudit.gate.policy import Policy
from dpaudit.gate.variants import enlarged, with_each_slice
from dpaudit.notices import Notice
from dpaudit.privacy.accounting import gaussian_epsilon, gaussian_mu
from dpaudit.privacy.charging import Price
from dpaudit.privacy.statement import Privacy, default_delta
from dpaudit.results import Check, Verdict
from dpaudit.studies.measuring import Measure
from dpaudit.studies.sweep.grid import TWIN, GridPoint, Repeat
from dpaudit.studies.sweep.points import Trial, try_points, verdict_of
from dpaudit.studies.sweep.quality import Quality, quality_of
from dpaudit.tasks import METRICS
from dpaudit.tasks.metric import Metric
from dpaudit.training.mechanisms import MECHANISMS
from dpaudit.training.mechanisms.base import Mechanism
from dpaudit.training.plan import FitSpec, plan_before_noise, with_own_code
from dpaudit.training.runs import Prepared, Run

_MOST_STEPS = 4  # As a multiple of those that the rows at hand get.
_LEAST_BATCH = 64
_LEAST_HALVED = 4  # At a smaller multiple of the rows, the noise hides what half of them lose.
_IMPROVED = ("accuracy", "auc", "rmse", "mae", "r2", "loss")  # By new rows. A gap or a cost of privacy need not be.
_MOST_GAIN = 0.5  # The share of its error that a model is ever forecast to shed by new rows alone.


class Forecast(Quality):
    """What a run at the same ε is expected to reach on so many `times` the rows. Its intervals cover only the seeds."""

    times: float
    from_new_rows: float | None = None  # The part of the overall figure that is not due to less noise.
    verdict: Verdict | None = None  # With as many times the test rows.
    unmet_rules: list[str] | None = None


def can_forecast(config: RunConfig) -> bool:
    """A hidden-state bound does not scale so, and a personal head learns from its own user's rows alone."""
    mechanism = MECHANISMS[config.mechanism]
    return not (mechanism.replaces or mechanism.has_heads)


@dataclass(frozen=True, kw_only=True)
class _Imitation(Repeat):
    """A run on so many `times` the rows. Like a twin, it protects nobody and is not charged, so it is seeded."""

    times: float
    on_half: bool = False
    is_charged = False

    def prices(self) -> list[Price]:
        return []

    def prepare(self) -> Prepared:
        config = replace(self.config, seed=self.config.audit_seed).for_repeat(self.repeat)
        epsilon, delta = config.privacy.epsilon, self.delta
        assert epsilon is not None
        # Every query's noise goes as 1/μ, and its thresholds follow its noise.
        roomy = gaussian_epsilon(self.times * gaussian_mu(epsilon, delta), delta)
        quieter = config.with_options(epsilon=roomy, delta=delta)
        start = self.data.start(quieter)
        plan = plan_before_noise(start, quieter)
        larger = _on_more_rows(plan, config.with_options(delta=delta), self.times)
        if self.on_half:
            plan = _halved(plan, self.repeat)
        return Prepared(replace(plan, mechanism=_imitating(larger, plan, quieter)), start.dataset, quieter)

    @property
    def units(self) -> int:
        """The rows or users of the run that is imitated."""
        at_hand = MECHANISMS[self.config.mechanism].count_units(self.data.dataset.train)
        return round(self.times * at_hand)

    @property
    def delta(self) -> float:
        """That run's δ."""
        return self.config.privacy.delta or default_delta(self.units)


@dataclass(frozen=True, kw_only=True)
class _ImitationsTwin(_Imitation):
    lr: float | None

    def prepare(self) -> Prepared:
        plan, dataset, config = super().prepare()
        return Prepared(plan.twin(self.config.audit_seed, self.lr), dataset, config)


def _on_more_rows(plan: FitSpec, config: RunConfig, times: float) -> Mechanism:
    """The recipe and the noise that so many times the rows would get, after queries like those of `plan`."""
    spec, units = plan.model.spec, round(times * plan.mechanism.units)
    mechanism = with_own_code(type(plan.mechanism).scheduled(config, spec, plan.rows, units), config.code)
    queries = (each.replace(noise_multiplier=times * each.noise_multiplier) for each in plan.preprocessing)
    return mechanism.with_noise(config.privacy, spec, (*plan.inherited.spent, *queries))


def _imitating(larger: Mechanism, plan: FitSpec, config: RunConfig) -> Mechanism:
    """That mechanism on the plan's rows, with the same ratio of signal to noise over the whole run.

    A longer run gets smaller batches and a limit on its steps, so that it takes about the time of the plan's own.
    """
    assert larger.noise is not None
    spec, own, wanted = plan.model.spec, plan.recipe, larger.recipe
    steps = min(wanted.steps, _MOST_STEPS * own.steps)
    batch_size = own.batch_size if spec.pretrained else wanted.batch_size  # A transformer's batch grows with the rows.
    batch_size = max(_LEAST_BATCH, round(batch_size * own.steps / steps))
    batch_size = min(batch_size, wanted.batch_size, plan.mechanism.units)
    sigma = larger.noise.multiplier * batch_size / wanted.batch_size * math.sqrt(steps / wanted.steps)
    mechanism = plan.mechanism.with_recipe(steps=steps, batch_size=batch_size)
    return mechanism.with_noise(config.privacy.replace(epsilon=None, sigma=sigma), spec, ())


def _halved(plan: FitSpec, seed: int) -> FitSpec:
    """The plan on a random half of its rows or users. Its encoding and its choice of model stay."""
    rows: Rows = plan.rows
    owners = np.arange(len(rows)) if rows.users is None else rows.users.codes
    kept = np.random.default_rng(seed).permutation(np.unique(owners))[::2]
    mechanism = replace(plan.mechanism, units=math.ceil(plan.mechanism.units / 2))
    return replace(plan, rows=rows.take(np.flatnonzero(np.isin(owners, kept))), mechanism=mechanism)


@dataclass
class Forecaster:
    """Forecasts for the runs of one `point`, whose own results are in `actual`."""

    point: GridPoint
    actual: Trial
    caveats: list[Notice]  # Of any private run, since the point's own may have been refused.
    on_reading: list[Notice]  # The warnings about the data.
    settings: Settings
    policy: Policy
    metric: Metric

    def __post_init__(self) -> None:
        self.trials: list[Trial] = []
        self.checks: dict[float, list[Check]] = {}
        self._found: dict[float, Forecast] = {}
        self._pairs: dict[float, tuple[Trial, Trial]] = {}  # The imitations on all rows, and on half of them.

    @property
    def forecasts(self) -> list[Forecast]:
        """All so far, from the fewest rows up."""
        return [self._found[times] for times in sorted(self._found)]

    def add(self, *multiples: float) -> None:
        """Forecast for these multiples of the rows."""
        wanted = [(times, False) for times in multiples]
        wanted += [(times, True) for times in multiples if times >= _LEAST_HALVED]
        trials = try_points([self._point(*each) for each in wanted], self.settings, "Forecasting")
        self.trials += trials
        found = dict(zip(wanted, trials, strict=True))
        self._pairs |= {times: (found[times, False], found[times, True]) for times, on_half in wanted if on_half}
        for times in multiples:
            self._found[times] = self._forecast(times, found[times, False])

    def _point(self, times: float, on_half: bool) -> GridPoint:
        first = self._imitation(times)
        common: dict[str, Any] = {"data": first.data, "config": first.config, "times": times}
        # No forecast holds membership, since an imitation leaks far more than the run that it stands for.
        measure = Measure() if on_half else replace(first.measure, privacy=first.measure.fnr, membership=None)
        runs: dict[str, Run] = {
            f"seed {repeat}": _Imitation(**common, repeat=repeat, on_half=on_half, measure=measure)
            for repeat in range(self.actual.seeds)
        }
        if self.policy.needs_baseline and not on_half:
            runs[TWIN] = _ImitationsTwin(**common, repeat=0, lr=self.settings.twin_lr, measure=Measure())
        return GridPoint({"method": f"the forecast for {times:g} times the rows"}, self.point.dataset, runs)

    def _imitation(self, times: float) -> _Imitation:
        run = next(iter(self.point.runs.values()))
        assert isinstance(run, Repeat)
        return _Imitation(data=run.data, config=run.config, repeat=0, measure=run.measure, times=times)

    def _forecast(self, times: float, whole: Trial) -> Forecast:
        # One pair differs much by chance, so those of the smaller multiples count too.
        pairs = [pair for multiple, pair in self._pairs.items() if multiple <= max(times, _LEAST_HALVED)]
        on_all, on_half = ([figures for pair in pairs for figures in pair[side].figures] for side in (0, 1))
        shares = _error_left(on_all, on_half, times)
        improved = [with_each_slice(figures, lambda each: _improved(each, shares)) for figures in whole.figures]
        forecast = Forecast(times=times, **quality_of(improved, self.metric))
        if forecast.overall:
            before = quality_of(whole.figures, self.metric)["overall"]
            forecast = forecast.replace(from_new_rows=forecast.overall.mean - before.mean)
        if not self.policy.has_rules:
            return forecast
        judged = replace(whole, figures=[self._as_if_real(each, times) for each in improved])
        policy = replace(self.policy, least_size=math.ceil(self.policy.least_size / times))
        self.checks[times] = doubted(judged.checks(policy), [*self.on_reading, *whole.warnings])
        verdict, unmet = verdict_of(self.checks[times])
        return forecast.replace(verdict=verdict, unmet_rules=unmet)

    def _as_if_real(self, figures: Figures, times: float) -> Figures:
        """For the gate alone: with more test rows too, and the privacy of the run that is imitated."""
        run = self._imitation(times)
        privacy = Privacy.of(epsilon=run.config.privacy.epsilon, delta=run.delta, batch_size=run.units, sample_rate=1)
        membership = self.actual.figures[0].membership if self.actual.figures else None
        return replace(enlarged(figures, times), privacy=privacy.with_caveats(*self.caveats), membership=membership)


def _perfect(metric: Metric) -> float:
    return metric.most if metric.better == "higher" else metric.least


def _error_left(whole: list[Figures], half: list[Figures], times: float) -> dict[str, float]:
    """For each metric, the share of its distance from a perfect score that is left after the new rows.

    The error that comes from having few rows is taken to go as c/N. Half of the rows then add c/N to it, and k times
    the rows take off (1 - 1/k) of that. Most networks gain somewhat more.
    """
    if not (whole and half):
        return {}
    overall = [[each.disparity.overall for each in side if each.disparity] for side in (whole, half)]
    shares = {}
    for metric in (METRICS[name] for name in _IMPROVED):
        values = [[getattr(each, metric.name) for each in side] for side in overall]
        if any(None in side for side in values):
            continue
        on_all, on_half = (abs(float(np.mean(side)) - _perfect(metric)) for side in values)
        gain = min(max(on_half / on_all - 1, 0), _MOST_GAIN) if on_all else 0
        shares[metric.name] = 1 - gain * (1 - 1 / times)
    return shares


def _improved(each: Slice, shares: dict[str, float]) -> Slice:
    """The slice with that share of each error. Its intervals move along."""
    for metric in each.metrics:
        found = each.estimate(metric)
        if metric.name in shares and found.value is not None:
            change = (1 - shares[metric.name]) * (_perfect(metric) - found.value)
            each = each.shifted(metric, change)
    return each
