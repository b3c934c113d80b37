"""The functions that join several audits or train many models, and `scaffold`, which sets such work up."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from dpaudit.api.call import Call, File, Model, Split, calling
from dpaudit.api.options import GATED, GATED_ON_ACCURACY, OPENING, STATED_RECIPE, takes
from dpaudit.config.commands import (
    AttackOptions,
    AuditOptions,
    BaselineOptions,
    DisparityOptions,
    GateOptions,
    HidingOptions,
    MembershipOptions,
    PretrainOptions,
    SaveOptions,
    SearchOptions,
    SweepOptions,
)
from dpaudit.config.run import TRAINING, DecisionOptions, WorkerOptions
from dpaudit.errors import InputError
from dpaudit.files import write_atomically

if TYPE_CHECKING:
    from dpaudit.api import keywords
    from dpaudit.evaluation.subject import Subject
    from dpaudit.studies.audit import AuditResult
    from dpaudit.studies.compare_pretrain import PretrainResult
    from dpaudit.studies.explain import ExplainResult
    from dpaudit.studies.remedy.result import RemedyResult, Repair
    from dpaudit.studies.scaffold import ScaffoldResult
    from dpaudit.studies.sweep import SweepResult


@takes(
    HidingOptions,
    AuditOptions,
    "seeds",
    SearchOptions,
    *TRAINING,
    SaveOptions,
    BaselineOptions,
    DisparityOptions,
    AttackOptions,
    MembershipOptions,
    WorkerOptions,
    "account",
    GateOptions,
    *GATED,
)
def audit(
    model: Model | None = None,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    train: Split | None = None,
    test: Split | None = None,
    accountant: Any = None,
    transformer: Any = None,
    trainer: Any = None,
    config: File | None = None,
    **options: Unpack[keywords.Audit],
) -> AuditResult:
    """Disparity with a twin, feature-to-noise ratios and an attack, on the test rows `x` and `y`.

        result = dpaudit.audit("model.pt", policy="policy.yaml")
        print(result.gate, *result.findings)

    Without a model, one is trained first, and `x` and `y` are its training rows unless `train=` gives those.
    """
    with calling("audit", options, config, model, accountant, trainer) as call:
        noisy = call.begin_noisy_report()
        if model is None and train is None:
            call.use_training_rows(x, y, groups, test, transformer)
        elif test is None:
            call.use_test_rows(x, y, groups, train, transformer)
        else:
            raise InputError("x and y are the test rows here, so `test=` has no use. Leave it out.")
        settings, earlier = call.settings, None
        if settings.against:
            from dpaudit.gate.comparison import read_report, regressions

            earlier = read_report(settings.against)
        if settings.account and not noisy:
            from dpaudit.studies.audit import further_runs

            call.require_room(further_runs(settings, call.policy.needs_spread))
        trained = call.train() if model is None else None
        retrains = bool(settings.membership or settings.explain or settings.seeds)
        subject = trained.subject if trained else call.open(retrains)
        from dpaudit.studies.audit import audit_subject, noisy_audit
        from dpaudit.studies.train import describe_training

        if noisy:
            return call.finish(*noisy_audit(subject, settings, noisy, is_new=trained is not None))
        training = describe_training(trained, call.saving) if trained else None
        find_repair = partial(_unsaved_repair, call, subject) if settings.remedy else None
        result, figures = audit_subject(subject, settings, call.policy.needs_spread, training, find_repair)
        if earlier:
            result = result.replace(checks=regressions(earlier, figures))
        return call.finish(result, figures)


def _unsaved_repair(call: Call, subject: Subject) -> Repair:
    from dpaudit.studies.remedy.options import with_stored_options
    from dpaudit.studies.remedy.run import find_remedy

    settings = call.settings if call.model is None else with_stored_options(call.model_path(), call.settings)
    with call.reserving(settings, saves=False):
        return find_remedy(call.source(settings), settings, SaveOptions(), subject)[0]


@takes(
    "min_cell", "seeds", "twin_lr", *OPENING, "sigma", "clip", "lr", *STATED_RECIPE, WorkerOptions, "account", *GATED
)
def explain(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    train: Split | None = None,
    accountant: Any = None,
    transformer: Any = None,
    config: File | None = None,
    **options: Unpack[keywords.Explain],
) -> ExplainResult:
    """Split each slice's cost on the test rows `x` and `y` into clipping and noise, by training again on `train=`."""
    with calling("explain", options, config, model, accountant) as call:
        call.use_test_rows(x, y, groups, train, transformer)
        from dpaudit.audits.figures import Figures
        from dpaudit.audits.fnr import measure_fnr
        from dpaudit.studies.explain import CAUSE_RUNS, ExplainResult, measure_cause

        call.require_room((call.settings.seeds or CAUSE_RUNS) - 1)
        subject = call.open(retrains=True)
        subject.fit_spec()  # It refuses a model without training rows before anything is measured.
        has_ratios = subject.privacy.max_grad_norm and subject.examples.task.has_classes
        ratios = measure_fnr(subject, what_if=False) if has_ratios and not subject.model.spec.takes_tokens else None
        cause = measure_cause(subject, call.settings.seeds or CAUSE_RUNS, call.settings.twin_lr, ratios)
        result = ExplainResult(**cause.fields(), **subject.common())
        return call.finish(result, Figures(subject.privacy, fnr=ratios, groups=subject.dataset.test.groups))


@takes(
    SearchOptions,
    *TRAINING,
    *("out", "release", "public_data", "radius", "attack_steps", "attack_rows", "hold"),
    DecisionOptions,
    WorkerOptions,
    "account",
    *GATED_ON_ACCURACY,
)
def remedy(
    model: Model | None = None,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    test: Split | None = None,
    accountant: Any = None,
    transformer: Any = None,
    config: File | None = None,
    **options: Unpack[keywords.Remedy],
) -> RemedyResult:
    """Improve on the checkpoint at the path `model`, or on a recipe for the training rows `x` and `y`.

    `model` may also be a module to train, as for `train`. Nothing is saved unless `out=` is given.
    """
    with calling("remedy", options, config, model, accountant) as call:
        call.use_training_rows(x, y, groups, test, transformer)
        settings, saving = call.settings, call.saving
        config_path = saving.out and str(Path(saving.out).with_suffix(".config.yaml"))
        call.claim(*call.model_files(), config_path)
        is_trained = isinstance(call.model, str)
        if is_trained:
            from dpaudit.studies.remedy.options import with_stored_options

            settings = with_stored_options(call.model, settings)
        # Without a trained model, the unchanged recipe is trained too, to compare with.
        with call.reserving(settings.replace(out=saving.out), runs=1 if is_trained else 2):
            before = call.open(retrains=True, reuses_options=True) if is_trained else None
            source = call.source(settings)
            from dpaudit.studies.remedy.run import find_remedy

            repair, subject, trained = find_remedy(source, settings, saving, before, None if is_trained else call.model)
        from dpaudit.audits.disparity import disparity_of
        from dpaudit.audits.figures import Figures
        from dpaudit.studies.remedy.options import config_text
        from dpaudit.studies.remedy.result import RemedyResult

        if trained:
            call.hold_release(trained)
        if repair.checkpoint and config_path:
            write_atomically(config_path, config_text(settings, repair).encode())
            repair = repair.replace(config=config_path)
        figures = Figures(subject.privacy, disparity=disparity_of(subject, call.settings))
        return call.finish(RemedyResult(**repair.fields(), **subject.common()), figures)


@takes(
    PretrainOptions,
    *TRAINING,
    *("radius", "norm", "strength", "attack_steps", "attack_rows", "hold"),
    WorkerOptions,
    "account",
    *GATED,
)
def compare_pretrain(
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    test: Split | None = None,
    config: File | None = None,
    **options: Unpack[keywords.ComparePretrain],
) -> PretrainResult:
    """Private fine-tuning against private training from scratch, on the training rows `x` and `y`."""
    with calling("compare-pretrain", options, config) as call:
        call.require_classes()
        call.use_training_rows(x, y, groups, test)
        untuned_arms = [call.settings.lr, call.settings.scratch_lr].count(None)
        call.require_room(2 * (call.settings.seeds or 3) + 3 * untuned_arms)  # At the least, with one shift.
        source = call.source()
        from dpaudit.audits.figures import Figures
        from dpaudit.studies.compare_pretrain import compare_pretraining

        result = compare_pretraining(source, call.settings)
        return call.finish(result, Figures(result.privacy))


@takes(
    SweepOptions,
    "seeds",
    WorkerOptions,
    *TRAINING,
    AttackOptions,
    MembershipOptions,
    *("twin_lr", "positive", "public_data", "public_fraction", "shift", "shift_kind"),
    "account",
    GateOptions,
    *GATED,
)
def sweep(config: File | None = None, **options: Unpack[keywords.Sweep]) -> SweepResult:
    """Quality against ε and against the number of rows; or with `grid=` or `methods=`, any grid of runs.

    result = dpaudit.sweep(data="adult.csv", label="Salary", policy="policy.yaml")
    print(result.choice.conclusion)
    dpaudit.sweep(data="digits", grid={"clip": [0.1, 1]}, workers=2)
    """
    with calling("sweep", options, config) as call:
        from dpaudit.studies.sweep import run_sweep

        return call.finish(run_sweep(call.settings, call.policy))


@takes(
    *("data", "test_data", "task", "label", "group", "user", "out", "account", "max_epsilon"),
    *("columns", "separator", "decimal", "encoding", "sheet", "keep_case", "as_json", "quiet"),
)
def scaffold(config: File | None = None, **options: Unpack[keywords.Scaffold]) -> ScaffoldResult:
    """Write config.yaml, policy.yaml and account.json for `data=`, here or in the folder `out=`. No file is replaced.

    `max_epsilon=` is the account's cap. `account=` names another account, which may exist already.
    """
    with calling("scaffold", options, config) as call:
        from dpaudit.studies.scaffold import scaffold as write_scaffold

        return call.finish(write_scaffold(call.settings))
