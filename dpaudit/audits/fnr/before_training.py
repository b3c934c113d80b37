"""`fnr` for a run that has not been made."""

from dataclasses import replace

import numpy as np

from dpaudit.audits.fnr.forecast import Forecast, forecast_costs
from dpaudit.audits.fnr.measure import measure_fnr
from dpaudit.audits.fnr.result import Fnr, Signal
from dpaudit.data.dataset import Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.spec import DataSpec
from dpaudit.evaluation.slices import Keyed
from dpaudit.subject.subject import Subject
from dpaudit.training.fit import fit
from dpaudit.training.plan import plan_fit
from dpaudit.training.spec import TrainingSpec
from dpaudit.training.stages import Inheritance
from dpaudit.training.start import starting_point

_PILOT_STEPS = 100


def fnr_before_training(source: Source, data: DataSpec, asked: TrainingSpec) -> tuple[Fnr, Subject]:
    """The ratios and the forecast, and a stand-in for the model: that run's privacy and recipe, a short run's weights.

    Clip factors are measured on those weights. Like every audit figure, they are outside ε.
    """
    seeded = replace(asked, seed=asked.audit_seed)
    start = starting_point(source, data, seeded)
    plan = plan_fit(start, seeded)
    subject = Subject(
        "not trained yet", plan.model, start.dataset, replace(plan, seed=None).privacy(), asked, plan.recipe
    )
    if not asked.is_private:
        return measure_fnr(subject, what_if=False), subject
    plan = replace(plan, inherited=Inheritance())
    # Neither kind of step can be made longer: one must contract, and the other fits a head at each.
    has_miniature = not (plan.mechanism.replaces or plan.mechanism.has_heads)
    forecast = forecast_costs(plan, asked.audit_seed + 1000) if has_miniature else None
    if forecast:
        subject.model = forecast.model
    elif not kind_of(start.dataset.layout).has_known_features:
        fit(plan.with_recipe(steps=min(plan.recipe.steps, _PILOT_STEPS), average=0.9, freeze=0.0), "Pilot run")
    fnr = measure_fnr(subject, what_if=False)
    return _with_forecast(fnr, forecast) if forecast else fnr, subject


def _with_forecast(fnr: Fnr, forecast: Forecast) -> Fnr:
    partitions = forecast.partitions()
    finest = list(partitions.cells.values()) or [partitions.classes]
    by_title = {}
    for partition in (partitions.classes, *partitions.cells.values()):
        for key, value in zip(partition.keys, forecast.by_slice(partition).mean(0).tolist(), strict=True):
            by_title[Keyed(**key).title] = None if np.isnan(value) else value

    def filled(signals: list[Signal]) -> list[Signal]:
        return [each.replace(forecast=by_title[each.title]) for each in signals]

    too_alike = not any(map(forecast.can_rank, finest))
    return fnr.replace(by_class=filled(fnr.by_class), by_cell=filled(fnr.by_cell), too_alike=too_alike)
