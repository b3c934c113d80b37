"""Training the two arms of compare-pretrain."""

import copy
from dataclasses import dataclass, replace

import numpy as np

from dpaudit import stats
from dpaudit.audits.executor import execute_all
from dpaudit.audits.pretrain import AtShift, PretrainResult
from dpaudit.audits.public_data import default_shifts, shifted, split_public
from dpaudit.config import Settings
from dpaudit.data.dataset import Dataset
from dpaudit.errors import InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.predict import predict
from dpaudit.evaluation.slices import Slice
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.plan import Privacy
from dpaudit.training.building import new_model
from dpaudit.training.devices import find_device
from dpaudit.training.run import train_model
from dpaudit.training.transfer import take_weights


@dataclass(frozen=True)
class _Shared:
    private: Dataset
    public: Dataset
    settings: Settings


@dataclass(frozen=True)
class _Run:
    examples: Examples
    privacy: Privacy
    warnings: list[str]


def _train_arm(shared: _Shared, job: tuple[float | None, int]) -> _Run:
    """One private run, from scratch if the shift is None."""
    shift, repeat = job
    settings = shared.settings
    if settings.seed is not None:
        settings = settings.replace(seed=settings.seed * 1000 + repeat)
    notes: list[str] = []
    model = new_model(shared.private, settings, notes)
    if shift is not None:
        take_weights(model, _pretrained(shared, settings, shift))
    trained = train_model(shared.private, settings, model)
    examples = predict(model, shared.private.test, find_device(settings.device))
    return _Run(examples, trained.privacy, notes + trained.warnings)


def _pretrained(shared: _Shared, settings: Settings, shift: float) -> Classifier:
    public = replace(shared.public, train=shifted(shared.public, shift, settings))
    options = {name: getattr(settings, name) for name in ("arch", "width", "optimizer", "seed", "device")}
    scaling = {name: getattr(settings, name) for name in ("mean", "std", "outputs") if settings.given(name)}
    return train_model(public, Settings(no_privacy=True, **options, **scaling)).model


def compare_pretraining(dataset: Dataset, settings: Settings) -> PretrainResult:
    """The shift is applied to the public data, so the user's own task, and the scratch arm, stay the same."""
    if settings.no_privacy:
        raise InputError("compare-pretrain compares two private arms. Pass --epsilon or --sigma, not --no-privacy.")
    find_device(settings.device)
    private, public = split_public(dataset, settings)
    shifts = sorted(settings.shift, key=abs) or default_shifts(dataset)
    shifted(replace(public, train=public.train.take(np.arange(1))), max(shifts, key=abs), settings)  # Fails early.
    seeds = settings.seeds or (5 if dataset.layout.kind == "patches" else 3)
    jobs = [(shift, repeat) for shift in (None, *shifts) for repeat in range(seeds)]
    runs = execute_all(_train_arm, _Shared(private, public, copy.copy(settings)), jobs, settings, "Training both arms")
    scratch, *arms = ([run.examples for run in runs[i : i + seeds]] for i in range(0, len(runs), seeds))
    results = [_compare(shift, scratch, arm) for shift, arm in zip(shifts, arms, strict=True)]
    helped = [index for index, each in enumerate(results) if each.verdict == "helps"]
    after = results[helped[0] :] if helped else []
    privacy = runs[0].privacy.with_caveat(
        "ε is for each run. It does not cover the public data, which is used in the clear."
    )
    return PretrainResult(
        seeds=seeds,
        results=results,
        stops_helping_at=next((each.shift for each in after if each.verdict != "helps"), None),
        hurts_from=next((each.shift for each in results if each.verdict == "hurts"), None),
        privacy=privacy,
        warnings=list(dict.fromkeys([*private.warnings, *(text for run in runs for text in run.warnings)])),
        setup={
            "data": private.name,
            "public data": public.name,
            "training rows": f"{len(private.train):,}",
            "public rows": f"{len(public.train):,}",
            "test rows": f"{len(private.test):,}",
        },
    )


def _mean_slice(runs: list[Examples]) -> Slice:
    accuracies, n = [run.correct.mean() for run in runs], len(runs[0])
    low, high = stats.proportion_limits(np.mean(accuracies) * n, n)
    ci = stats.widen_for_seeds((float(low), float(high)), accuracies, least=0)
    return Slice(n=n, accuracy=np.mean(accuracies), ci=ci, loss=np.mean([run.loss for run in runs]))


def _compare(shift: float, scratch: list[Examples], pretrained: list[Examples]) -> AtShift:
    gains = np.array([a.correct.astype(int) - b.correct for a, b in zip(pretrained, scratch, strict=True)])
    by_row = gains.mean(0)
    low, high = stats.paired_limits(by_row.clip(min=0).sum(), (-by_row).clip(min=0).sum(), len(by_row))
    ci = stats.widen_for_seeds((float(low), float(high)), gains.mean(1), least=-1)
    return AtShift(
        shift=shift,
        scratch=_mean_slice(scratch),
        pretrained=_mean_slice(pretrained),
        difference=by_row.mean(),
        ci=ci,
        verdict="helps" if ci[0] > 0 else "hurts" if ci[1] < 0 else "unclear",
    )
