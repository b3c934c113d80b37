"""Feature-to-noise ratios of a subject."""

import math

import numpy as np

from dpaudit import notices
from dpaudit.audits.fnr.advice import advice_for
from dpaudit.audits.fnr.meter import Meter, NoiseLevel
from dpaudit.audits.fnr.result import Fnr, Signal
from dpaudit.errors import InputError
from dpaudit.subject.subject import Subject
from dpaudit.training.defaults import DEFAULT_CLIP
from dpaudit.training.inputs import Inputs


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
    advised = cell_tables[0] if meter.has_known_features and cell_tables else by_class
    return Fnr(
        sigma_n=noise.sigma_n,
        noise_multiplier=noise.multiplier,
        feature=meter.feature_description,
        clip_factors_from="gradients" if meter.measures_gradients else "input norms",
        by_class=_weakest_first(by_class),
        by_cell=_weakest_first([signal for table in cell_tables for signal in table]),
        advice=advice_for(advised, subject.privacy, noise.multiplier, meter.has_known_features),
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
