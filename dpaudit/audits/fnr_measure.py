"""Computing feature-to-noise ratios, for a trained model or before training."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit import progress
from dpaudit.audits.clip_factors import clip_factor, gradient_lengths, input_lengths
from dpaudit.audits.features import Rivals, distance, summarise
from dpaudit.audits.fnr import Advice, Fnr, FnrResult, Signal
from dpaudit.audits.subject import Subject
from dpaudit.audits.train import starting_point
from dpaudit.config import Settings
from dpaudit.data.dataset import Source
from dpaudit.errors import InputError
from dpaudit.evaluation.partitions import Partition, Partitions
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.inputs import Inputs
from dpaudit.training.recipe import DEFAULT_CLIP
from dpaudit.training.run import TRAINERS, compute_of, plan_run

PILOT_STEPS = 100


@dataclass(frozen=True)
class Noise:
    multiplier: float
    clip: float
    batch_size: float

    @property
    def sigma_n(self) -> float:
        return self.multiplier * self.clip / self.batch_size if self.multiplier else 0.0


def fnr_before_training(source: Source, settings: Settings) -> FnrResult:
    """The ratios that `train` with these settings would meet.

    Clip factors come from a short pilot run, which is thrown away. Like every audit figure, they are outside ε.
    """
    warnings: list[str] = []
    start = starting_point(source, settings.replace(seed=settings.audit_seed), warnings)
    model, dataset, compute = start.model, start.dataset, compute_of(settings)
    recipe, plan, privacy = plan_run(model, dataset, settings.replace(seed=None), warnings, start.inherited)
    if plan and dataset.layout.kind != "patches":
        short = {"steps": min(plan.steps, PILOT_STEPS)}
        pilot = recipe.model_copy(update=short | {"average": 0.9, "freeze": 0.0}), plan.model_copy(update=short)
        inputs = Inputs(model.to(compute.device), dataset.train, compute.device)
        TRAINERS[recipe.batches](model, inputs, *pilot, Randomness(settings.audit_seed), compute).run("Pilot run")
    subject = Subject("not trained yet", model, dataset, privacy, settings, recipe, warnings)
    return FnrResult(**measure_fnr(subject, what_if=False).fields(), **subject.common())


def measure_fnr(subject: Subject, what_if: bool = True) -> Fnr:
    rows = subject.dataset.train
    if not len(rows):
        rows = subject.dataset.test
        subject.warnings.append("The training rows are not at hand, so features and shares come from the test rows.")
    noise = _noise(subject, what_if)
    meter = _Meter(Inputs(subject.model.to(subject.device), rows, subject.device), noise)
    subject.warnings += [warning for warning in meter.partitions.warnings if warning.startswith("Class")]
    tables = [meter.signals(partition) for partition in (meter.partitions.classes, *meter.partitions.cells.values())]
    advice = [each for table in tables[1:] or tables for each in _advice(table, noise.multiplier, meter.is_measured)]
    return Fnr(
        sigma_n=noise.sigma_n,
        noise_multiplier=noise.multiplier,
        feature="the mean of the patches' sum"
        if meter.is_patches
        else "the distance to the nearest other class's mean",
        clip_factors_from="gradients" if meter.is_measured else "input norms",
        by_class=_weakest_first(tables[0]),
        by_cell=_weakest_first([signal for table in tables[1:] for signal in table]),
        advice=sorted(advice, key=lambda each: each.sigma)[:3],
    )


def _noise(subject: Subject, what_if: bool) -> Noise:
    """As stated, or else as recorded."""
    privacy, settings, records = subject.privacy, subject.settings, len(subject.dataset.train)
    recorded = privacy.batch_size or (subject.recipe.batch_size if subject.recipe else None)
    if recorded is None and privacy.sample_rate and records:
        recorded = privacy.sample_rate * records
    known = (privacy.noise_multiplier, DEFAULT_CLIP if privacy.is_non_private else privacy.max_grad_norm, recorded)
    stated = (settings.sigma, settings.clip, settings.batch_size) if what_if else (None, None, None)
    z, clip, batch_size = values = [old if new is None else new for old, new in zip(known, stated, strict=True)]
    if z == 0:
        return Noise(0.0, np.inf, 1.0)
    if z is None or clip is None or batch_size is None:
        flags = [flag for flag, value in zip(("--sigma", "--clip", "--batch-size"), values, strict=True) if not value]
        raise InputError(f"The noise in this model's training is not fully known. State {' and '.join(flags)}.")
    if any(old is not None and not math.isclose(old, new or 0) for old, new in zip(known, values, strict=True)):
        subject.warnings.append("These ratios are for the options given, not for those that the model was trained by.")
    return Noise(z, clip, batch_size)


class _Meter:
    def __init__(self, inputs: Inputs, noise: Noise) -> None:
        self.inputs, self.rows, self.noise, self.layout = inputs, inputs.rows, noise, inputs.model.spec.layout
        self.is_patches = self.layout.kind == "patches"
        self.partitions = Partitions.of(self.rows.y, self.layout.classes, self.rows.groups)
        members = enumerate(self.partitions.classes.members())
        self.classes = {label: summarise(self.vectors, rows) for label, rows in members if len(rows) > 1}
        self.rivals = None if self.is_patches else Rivals(self.classes)
        # The patch data keeps the paper's own clip factor, C over the input's norm.
        measured = None if self.is_patches or not noise.multiplier else gradient_lengths(inputs)
        self.is_measured, self.lengths = measured is not None, measured or input_lengths(self.vectors)

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        x = self.inputs.get(rows)[0].float()
        # A record's patches come in random order, but their sum is always feature plus noise.
        x = x.reshape(len(x), *self.layout.shape).sum(1) if self.is_patches else x.reshape(len(x), -1)
        return x.cpu().numpy()

    def signals(self, partition: Partition) -> list[Signal]:
        found = []
        with progress.task("Measuring features", len(partition.keys)) as update:
            for key, rows in zip(partition.keys, partition.members(), strict=True):
                blank = dict.fromkeys(("feature_norm", "fnr", "ci", "clip_factor", "effective_fnr"))
                counts = {"n": len(rows), "share": len(rows) / len(self.rows)}
                found.append(Signal.model_validate(key | counts | blank | self._figures(rows, "group" in key)))
                update(len(found), "")
        return found

    def _figures(self, rows: np.ndarray, is_cell: bool) -> dict[str, Any]:
        if len(rows) < 2 or (self.rivals and len(self.classes) < 2):
            return {"reason": "too few training rows to estimate a feature"}
        label, sigma_n = self.rows.y[rows[0]], self.noise.sigma_n
        own = summarise(self.vectors, rows) if is_cell else self.classes[label]
        norm, (low, high) = distance(self.vectors, own, self.rivals.nearest(own, label) if self.rivals else None)
        factor = clip_factor(self.lengths(own.sample), self.noise.clip)
        figures = {"feature_norm": norm, "clip_factor": factor}
        if not sigma_n:
            return figures | {"reason": "there is no noise without privacy; state --sigma to ask what if"}
        effective = len(rows) / len(self.rows) * factor * norm / sigma_n
        return figures | {"fnr": norm / sigma_n, "ci": (low / sigma_n, high / sigma_n), "effective_fnr": effective}


def _weakest_first(signals: list[Signal]) -> list[Signal]:
    return sorted(
        signals, key=lambda s: (s.feature_norm is None, s.effective_fnr or 0, s.share * (s.feature_norm or 0))
    )


def _advice(signals: list[Signal], noise_multiplier: float, is_measured: bool) -> list[Advice]:
    """What would lift each weak slice to the median: the effective ratio goes as its records over σ."""
    signals = [each for each in signals if each.effective_fnr]
    ratios = np.array([each.effective_fnr for each in signals], float)
    # A measured clip factor recovers by itself once a slice has enough records to be learnt.
    needs = ratios / np.array([each.clip_factor for each in signals], float) if is_measured else ratios
    advice = []
    for each, ratio, need in zip(signals, ratios, needs, strict=True):
        if ratio < 0.8 * np.median(ratios) and need < np.median(needs) and each.n >= 10:
            key = {name: value for name, value in each.fields().items() if name in ("class_name", "group")}
            steps = {
                "target": np.median(ratios),
                "sigma": noise_multiplier * ratio / np.median(ratios),
                "added_records": math.ceil(each.n * (np.median(needs) / need - 1)),
            }
            advice.append(Advice.model_validate(key | steps))
    return advice
