"""Feature-to-noise ratios, for a trained model or before training."""

import math
from dataclasses import replace

import numpy as np

from dpaudit import notices
from dpaudit.audits.fnr.advice import advice_for
from dpaudit.audits.fnr.meter import Meter, NoiseLevel
from dpaudit.audits.fnr.result import Fnr, Signal
from dpaudit.data.dataset import Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError
from dpaudit.subject.subject import Subject
from dpaudit.training.defaults import DEFAULT_CLIP
from dpaudit.training.fit import fit
from dpaudit.training.inputs import Inputs
from dpaudit.training.plan import plan_fit
from dpaudit.training.spec import TrainingSpec
from dpaudit.training.stages import Inheritance
from dpaudit.training.start import starting_point

PILOT_STEPS = 100


def piloted_subject(source: Source, data: DataSpec, asked: TrainingSpec) -> Subject:
    """A stand-in for the model that `train` would make: that run's privacy and recipe, and a short pilot's weights.

    Clip factors are measured on those weights. Like every audit figure, they are outside ε.
    """
    start = starting_point(source, data, replace(asked, seed=asked.audit_seed))
    spec = plan_fit(start, replace(asked, seed=asked.audit_seed))
    privacy = replace(spec, seed=None).privacy()
    if asked.is_private and not kind_of(start.dataset.layout).has_known_features:
        pilot = spec.with_recipe(steps=min(spec.recipe.steps, PILOT_STEPS), average=0.9, freeze=0.0)
        fit(replace(pilot, seed=asked.audit_seed, inherited=Inheritance()), "Pilot run")
    return Subject("not trained yet", spec.model, start.dataset, privacy, asked, spec.recipe)


def measure_fnr(subject: Subject, what_if: bool) -> Fnr:
    """With `what_if`, the noise, clip norm and batch size that the user states overrule the recorded ones."""
    rows = subject.dataset.train
    if not len(rows):
        rows = subject.dataset.test
        notices.warn("features-from-test-rows")
    noise = _noise_level(subject, what_if)
    meter = Meter(Inputs(subject.model.to(subject.device), rows, subject.device), noise)
    by_class = meter.signals(meter.partitions.classes)
    cell_tables = [meter.signals(cells) for cells in meter.partitions.cells.values()]
    advice = []
    for table in cell_tables or [by_class]:
        advice += advice_for(table, noise.multiplier, meter.measures_gradients)
    return Fnr(
        sigma_n=noise.sigma_n,
        noise_multiplier=noise.multiplier,
        feature=meter.feature_description,
        clip_factors_from="gradients" if meter.measures_gradients else "input norms",
        by_class=_weakest_first(by_class),
        by_cell=_weakest_first([signal for table in cell_tables for signal in table]),
        advice=sorted(advice, key=lambda each: each.sigma)[:3],
    )


def _noise_level(subject: Subject, what_if: bool) -> NoiseLevel:
    privacy, stated = subject.privacy, subject.stated
    recorded = {
        "--sigma": privacy.noise_multiplier,
        "--clip": DEFAULT_CLIP if privacy.is_non_private else privacy.max_grad_norm,
        "--batch-size": _recorded_batch_size(subject),
    }
    values = dict(recorded)
    if what_if:
        given = {"--sigma": stated.target.sigma, "--clip": stated.target.clip, "--batch-size": stated.recipe.batch_size}
        values |= {flag: value for flag, value in given.items() if value is not None}
    multiplier, clip, batch_size = values.values()
    if multiplier == 0:
        return NoiseLevel(0.0, np.inf, 1.0)
    if multiplier is None or clip is None or batch_size is None:
        unknown = " and ".join(flag for flag, value in values.items() if value is None)
        raise InputError(f"The noise in this model's training is not fully known. State {unknown}.")
    if any(old is not None and not math.isclose(old, values[flag] or 0) for flag, old in recorded.items()):
        notices.warn("ratios-what-if")
    return NoiseLevel(multiplier, clip, batch_size)


def _recorded_batch_size(subject: Subject) -> float | None:
    privacy, records = subject.privacy, len(subject.dataset.train)
    if privacy.batch_size:
        return privacy.batch_size
    if subject.recipe:
        return subject.recipe.batch_size
    return privacy.sample_rate * records if privacy.sample_rate and records else None


def _weakest_first(signals: list[Signal]) -> list[Signal]:
    def weakness(signal: Signal) -> tuple[bool, float, float]:
        # Without noise there is no ratio, and the share times the feature stands in.
        return signal.feature_norm is None, signal.effective_fnr or 0, signal.share * (signal.feature_norm or 0)

    return sorted(signals, key=weakness)
