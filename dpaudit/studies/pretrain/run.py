"""Tuning and training the two arms."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dpaudit import notices
from dpaudit.attacks.run import attack_rows
from dpaudit.data.dataset import Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.splits import stratified_split
from dpaudit.errors import DivergedError, InputError
from dpaudit.evaluation.predict import predict
from dpaudit.runs.executor import execute_all
from dpaudit.studies.arms import pretrain
from dpaudit.studies.pretrain.figures import ArmRun, compare, first_hurting, first_not_helping
from dpaudit.studies.pretrain.result import PretrainResult
from dpaudit.studies.pretrain.setting import Arm, Setting, prepare
from dpaudit.studies.pretrain.spec import PretrainSpec
from dpaudit.subject.training import train_from
from dpaudit.training.devices import find_device
from dpaudit.training.inputs import Inputs
from dpaudit.training.plan import plan_fit
from dpaudit.training.start import Start
from dpaudit.training.transfer import Donor

# Multiples of the default rate. Weights that are good already want smaller steps.
_FRESH_RATES = (1 / 3, 1, 3)
_FINE_TUNING_RATES = (1 / 9, 1 / 3, 1)


class _Job(NamedTuple):
    arm: Arm
    lr: float
    repeat: int


def compare_pretraining(source: Source, spec: PretrainSpec) -> PretrainResult:
    """Private fine-tuning against private training from scratch, at each shift."""
    find_device(spec.training.compute.device)
    setting = prepare(source, spec)
    shifts = list(setting.private)
    scratch_arms, pretrained_arms = _arms(setting, shifts)
    scratch_lr, pretrained_lr = _rates(setting, scratch_arms[0], pretrained_arms[0])
    # The synthetic data is quick to train on.
    seeds = spec.seeds or (5 if kind_of(setting.private[shifts[0]].layout).has_known_features else 3)
    jobs = [_Job(arm, scratch_lr, repeat) for arm in scratch_arms for repeat in range(seeds)]
    jobs += [_Job(arm, pretrained_lr, repeat) for arm in pretrained_arms for repeat in range(seeds)]
    runs = execute_all(_run, setting, jobs, spec.executor, "Training both arms")
    by_arm: dict[tuple[bool, float], list[ArmRun]] = {}
    for job, run in zip(jobs, runs, strict=True):
        by_arm.setdefault((job.arm.is_pretrained, job.arm.shift), []).append(run)
    results = []
    for shift in shifts:
        scratch = by_arm[False, shifts[0] if setting.public else shift]
        results.append(compare(shift, scratch, by_arm[True, shift]))
    return PretrainResult(
        seeds=seeds,
        shift_kind=spec.public.shift_kind,
        scratch_lr=scratch_lr,
        pretrained_lr=pretrained_lr,
        norm=spec.attack.norm,
        radius=runs[0].radius,
        results=results,
        stops_helping_at=first_not_helping(results),
        hurts_from=first_hurting(results),
        privacy=runs[-1].privacy.limited_by(notices.caveat("each-run")),
        setup=_setup(setting),
    )


def _arms(setting: Setting, shifts: list[float]) -> tuple[list[Arm], list[Arm]]:
    """The arms from scratch, and the pre-trained ones. Shifting the public data does not touch the first."""
    if setting.public is None:
        return [Arm(False, shift) for shift in shifts], [Arm(True, shift) for shift in shifts]
    donors = execute_all(_pretrain, setting, shifts, setting.spec.executor, "Pre-training")
    return [Arm(False, shifts[0])], [Arm(True, shift, donor) for shift, donor in zip(shifts, donors, strict=True)]


def _rates(setting: Setting, scratch: Arm, pretrained: Arm) -> list[float]:
    """Each arm's learning rate, as given or as tuned."""
    given = [setting.spec.scratch_lr, setting.spec.training.recipe.lr]
    untuned = [arm for arm, lr in zip((scratch, pretrained), given, strict=True) if lr is None]
    tuned = iter(execute_all(_tune, setting, untuned, setting.spec.executor, "Tuning both arms"))
    return [lr or next(tuned) for lr in given]


def _setup(setting: Setting) -> dict[str, str]:
    private, choice = next(iter(setting.private.values())), setting.spec.training.model
    public = choice.backbone or choice.init or ""
    if setting.public:
        public = f"{setting.public.name} ({len(setting.public.train):,} rows)"
    sizes = {"training rows": f"{len(private.train):,}", "test rows": f"{len(private.test):,}"}
    return {"data": private.name, **sizes, "public": public}


def _pretrain(setting: Setting, shift: float) -> Donor:
    public, spec = setting.public, setting.spec
    assert public is not None
    rows = spec.public.shifted(public.train, public.layout, shift, spec.data)
    return pretrain(replace(public, train=rows), spec.training)


def _tune(setting: Setting, arm: Arm) -> float:
    """The best of three learning rates, on training rows held out for validation."""
    asked = replace(setting.spec.training, seed=setting.spec.training.audit_seed).with_recipe(lr=None)
    with notices.ignored():  # They would be about the smaller set of rows.
        start = setting.start(arm, asked, repeat=0)
        model, rows, device = start.model, start.dataset.train, find_device(asked.compute.device)
        Inputs(model.to(device), rows, device).warm()
        kept, held = stratified_split(rows.y, 0.15, setting.spec.data.split_seed, stream=2)
        dataset = replace(start.dataset, train=rows.take(kept), test=rows.take(held if len(held) else kept))
        default = plan_fit(Start(dataset, model), asked).recipe.lr or 0.0
        scores = {}
        for factor in _FINE_TUNING_RATES if arm.is_pretrained and not model.spec.head_only else _FRESH_RATES:
            lr = float(f"{default * factor:.3g}")
            try:
                examples = train_from(Start(dataset, copy.deepcopy(model)), asked.with_recipe(lr=lr)).subject.examples
            except DivergedError:
                continue
            scores[lr] = examples.correct.mean(), -np.asarray(examples.loss).mean()
    return max(scores, key=scores.__getitem__, default=default)


def _run(setting: Setting, job: _Job) -> ArmRun:
    asked = setting.spec.training.for_repeat(job.repeat).with_recipe(lr=job.lr)
    subject = train_from(setting.start(job.arm, asked, job.repeat), asked).subject
    attack = setting.spec.attack
    rows = attack.rows or (50 if asked.model.backbone else 500)
    attack = replace(attack, rows=rows, accuracy_only=True, seed=asked.audit_seed)
    sample = subject.dataset.test.take(attack.sample(len(subject.dataset.test)))
    radius = max(attack.radii_for_study(subject.dataset.layout))
    try:
        clean = predict(subject.model, sample, subject.device)
        (attacked,) = attack_rows(subject.model, sample, clean, [radius], attack, subject.device)
    except InputError as error:
        notices.warn("attack-not-run", reason=str(error))
        return ArmRun(subject.examples, None, radius, subject.privacy)
    if attacked.masking:
        notices.warn("robust-accuracy-too-high", reason=attacked.masking)
    return ArmRun(subject.examples, attacked.examples, radius, subject.privacy)
