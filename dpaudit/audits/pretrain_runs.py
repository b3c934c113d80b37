"""Training the two arms of compare-pretrain."""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dpaudit.attacks.run import attack_rows
from dpaudit.audits.arms import Given, from_donor, pretrain
from dpaudit.audits.executor import execute_all
from dpaudit.audits.pretrain import PretrainResult
from dpaudit.audits.pretrain_figures import ArmRun, compare, turning_points
from dpaudit.audits.public_data import default_shifts, shifted, split_public
from dpaudit.audits.robustness import attacked_sample, default_radii
from dpaudit.config import Settings
from dpaudit.data.assemble import assemble, checked_for_training
from dpaudit.data.dataset import Dataset, Source
from dpaudit.data.splits import stratified_split
from dpaudit.errors import DivergedError, InputError
from dpaudit.evaluation.predict import predict
from dpaudit.models.classifier import Classifier
from dpaudit.training.devices import find_device
from dpaudit.training.inputs import Inputs
from dpaudit.training.run import plan_run, train_model
from dpaudit.training.transfer import Donor

# Multiples of the default rate. Weights that are good already want smaller steps.
_RATES = {False: (1 / 3, 1, 3), True: (1 / 9, 1 / 3, 1)}
_CAVEAT = "ε is for each run. It covers neither the public data nor the choice of learning rates."


@dataclass(frozen=True)
class _Shared:
    private: dict[float, Dataset]  # By shift.
    public: Dataset | None
    given: Given | None
    settings: Settings


class _Job(NamedTuple):
    is_pretrained: bool
    shift: float
    donor: Donor | None
    lr: float | None = None
    repeat: int = 0


def _model(shared: _Shared, job: _Job, settings: Settings) -> Classifier:
    if shared.given is None:
        return from_donor(shared.private[job.shift], job.donor, settings)
    return copy.deepcopy(shared.given.start.model) if job.is_pretrained else shared.given.scratch(settings, job.repeat)


def _pretrain(shared: _Shared, shift: float) -> Donor:
    assert shared.public is not None
    return pretrain(shared.public, shared.settings, shift)


def _tune(shared: _Shared, job: _Job) -> float:
    """The best of three learning rates, on training rows held out for validation."""
    settings, data = shared.settings.replace(lr=None, seed=shared.settings.audit_seed), shared.private[job.shift]
    model, device = _model(shared, job, settings), find_device(settings.device)
    Inputs(model.to(device), data.train, device).warm()
    kept, held = stratified_split(data.train.y, 0.15, settings.split_seed, stream=2)
    data = replace(data, train=data.train.take(kept), test=data.train.take(held if len(held) else kept))
    default = plan_run(model, data, settings, [])[0].lr or 0.0
    scores = {}
    for lr in (float(f"{default * factor:.3g}") for factor in _RATES[job.is_pretrained and not model.spec.head_only]):
        try:
            trained = train_model(data, settings.replace(lr=lr), copy.deepcopy(model))
        except DivergedError:
            continue
        examples = predict(trained.model, data.test, device)
        scores[lr] = examples.correct.mean(), -np.mean(examples.loss if examples.loss is not None else 0)
    return max(scores, key=scores.__getitem__, default=default)


def _run(shared: _Shared, job: _Job) -> ArmRun:
    settings, data = shared.settings.for_repeat(job.repeat).replace(lr=job.lr), shared.private[job.shift]
    inherited = shared.given.start.inherited if shared.given and job.is_pretrained else None
    trained = train_model(data, settings, _model(shared, job, settings), inherited)
    device = find_device(settings.device)
    examples = predict(trained.model, data.test, device)
    count = settings.attack_rows or (50 if settings.backbone else 500)
    sample = data.test.take(attacked_sample(len(data.test), settings.replace(attack_rows=count)))
    radius = max(settings.radius or default_radii(data.layout, settings.norm)[1:2])
    try:
        clean = predict(trained.model, sample, device)
        attacked = attack_rows(trained.model, sample, clean, [radius], settings.replace(accuracy_only=True))[0]
    except InputError as error:
        return ArmRun(examples, None, radius, trained.privacy, [*trained.warnings, f"No attack was run. {error}"])
    masked = [f"Robust accuracy may be too high: {attacked.masking}."] if attacked.masking else []
    return ArmRun(examples, attacked.examples, radius, trained.privacy, trained.warnings + masked)


def _prepare(source: Source, settings: Settings, notes: list[str]) -> _Shared:
    if settings.no_privacy or settings.has_users or settings.hidden_state or settings.seeds == 1:
        raise InputError(
            "compare-pretrain compares DP-SGD runs over two or more --seeds, so it takes none of "
            "--no-privacy, --user, --simulate-users and --hidden-state."
        )
    if not (settings.init or settings.backbone):
        private, public = split_public(checked_for_training(assemble(source, settings)), settings)
        shifts = sorted(settings.shift, key=abs) or default_shifts(private.layout, settings)
        for shift in shifts:  # Fails before any training, if the shift cannot apply.
            shifted(public.train.take(np.arange(1)), public.layout, shift, settings)
        return _Shared(dict.fromkeys(shifts, private), public, None, settings)
    if settings.public_data:
        raise InputError("--public-data and pre-trained weights exclude each other; give only one.")
    given = Given.load(source, settings, notes)
    if given.start.inherited and given.start.inherited.spent:
        raise InputError(
            "The --init model has spent ε on these rows, so the arms would not be equal. Use a public one."
        )
    shifts = sorted(settings.shift, key=abs) or [0.0]
    return _Shared({shift: given.dataset(shift, settings) for shift in shifts}, None, given, settings)


def compare_pretraining(source: Source, settings: Settings) -> PretrainResult:
    """A shift applies to the public data where there is any, so that the user's own task stays the same."""
    find_device(settings.device)
    notes: list[str] = []
    shared = _prepare(source, settings, notes)
    shifts = list(shared.private)
    private, public = shared.private[shifts[0]], shared.public
    donors = execute_all(_pretrain, shared, shifts, settings, "Pre-training") if public else [None] * len(shifts)
    arms = [_Job(False, shift, None) for shift in (shifts[:1] if public else shifts)]
    arms += [_Job(True, shift, donor) for shift, donor in zip(shifts, donors, strict=True)]
    rates = {False: settings.scratch_lr, True: settings.lr}
    untuned = [arm for arm in arms if arm.shift == shifts[0] and rates[arm.is_pretrained] is None]
    for arm, lr in zip(untuned, execute_all(_tune, shared, untuned, settings, "Tuning both arms"), strict=True):
        rates[arm.is_pretrained] = lr
    seeds = settings.seeds or (5 if private.layout.kind == "patches" else 3)
    jobs = [arm._replace(lr=rates[arm.is_pretrained], repeat=repeat) for arm in arms for repeat in range(seeds)]
    runs = execute_all(_run, shared, jobs, settings, "Training both arms")
    by_arm = {arm[:2]: runs[index * seeds : (index + 1) * seeds] for index, arm in enumerate(arms)}
    results = [compare(shift, by_arm[False, shifts[0] if public else shift], by_arm[True, shift]) for shift in shifts]
    setup = {"data": private.name, "training rows": f"{len(private.train):,}", "test rows": f"{len(private.test):,}"}
    setup["public"] = (
        f"{public.name} ({len(public.train):,} rows)" if public else settings.backbone or settings.init or ""
    )
    return PretrainResult(
        seeds=seeds,
        shift_kind=settings.shift_kind,
        scratch_lr=rates[False],
        pretrained_lr=rates[True],
        norm=settings.norm,
        radius=runs[0].radius,
        results=results,
        **turning_points(results),
        privacy=runs[-1].privacy.with_caveat(_CAVEAT),
        warnings=list(dict.fromkeys([*private.warnings, *notes, *(text for run in runs for text in run.warnings)])),
        setup=setup,
    )
