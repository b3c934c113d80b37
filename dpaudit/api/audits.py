"""The functions that ask one question of a model, a recipe, a data set or a script."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from dpaudit.api.call import Call, File, Model, Split, calling
from dpaudit.api.options import GATED, GATED_ON_ACCURACY, OPENING, OPTIONS, STATED_RECIPE, takes
from dpaudit.config.commands import (
    AttackOptions,
    BaselineOptions,
    BudgetOptions,
    CanaryOptions,
    DisparityOptions,
    ExposureOptions,
    HidingOptions,
    MembershipOptions,
    PredictionOptions,
    RunOptions,
    ScriptOptions,
)
from dpaudit.config.run import DATA, TRAINING, WorkerOptions
from dpaudit.config.settings import Settings, flag_of
from dpaudit.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from dpaudit.api import keywords
    from dpaudit.audits.attack import AttackResult
    from dpaudit.audits.budget import BudgetResult
    from dpaudit.audits.canary import CanaryResult
    from dpaudit.audits.disparity import DisparityResult
    from dpaudit.audits.exposure import ExposureResult
    from dpaudit.audits.fnr import FnrResult
    from dpaudit.audits.membership import MembershipResult
    from dpaudit.audits.noisy.published import NoisyReport
    from dpaudit.evaluation.examples import Examples
    from dpaudit.evaluation.subject import Subject
    from dpaudit.results import Check
    from dpaudit.verify.result import VerifyResult

_FOR_PREDICTIONS = ("prediction", "baseline_prediction", "score", "baseline_score")
_FOR_A_MODEL = ("arch", "test_data", "twin_lr", "accept_guess", "show_images")


@takes(
    HidingOptions,
    BaselineOptions,
    *STATED_RECIPE,
    DisparityOptions,
    PredictionOptions,
    *OPENING,
    "account",
    *GATED_ON_ACCURACY,
)
def disparity(
    model: Model | None = None,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    train: Split | None = None,
    accountant: Any = None,
    transformer: Any = None,
    trainer: Any = None,
    config: File | None = None,
    **options: Unpack[keywords.Disparity],
) -> DisparityResult:
    """Accuracy by class and group on the test rows `x` and `y`, or in the table that `predictions=` names.

        dpaudit.disparity(net, x, y, groups={"sex": sex}).by_group

    `twin=True` adds the cost of privacy, and needs `train=(x, y)` or `train=(x, y, groups)`.
    """
    with calling("disparity", options, config, model, accountant, trainer) as call:
        noisy = call.begin_noisy_report()
        call.use_test_rows(x, y, groups, train, transformer)
        from dpaudit.audits.figures import Figures

        result = (_disparity_of_predictions if call.settings.predictions else _disparity_of_model)(call, noisy)
        return call.finish(result, Figures(result.privacy, disparity=result))


def _disparity_of_predictions(call: Call, noisy: NoisyReport | None) -> DisparityResult:
    from dpaudit.audits.predictions import disparity_of_predictions

    settings = call.settings
    if call.model is not None or call.rows:
        raise InputError("Give either a model and its rows, or --predictions, not both.")
    if settings.twin or settings.baseline:
        raise InputError("--twin and --baseline need a model. With --predictions, use --baseline-prediction COL.")
    _refuse(settings, _FOR_A_MODEL, "needs a model, and has no use with --predictions")
    if noisy:
        from dpaudit.audits.noisy.published import disparity_of_table

        return disparity_of_table(noisy)
    return disparity_of_predictions(settings)


def _disparity_of_model(call: Call, noisy: NoisyReport | None) -> DisparityResult:
    settings = call.settings
    _refuse(settings, _FOR_PREDICTIONS, "names a column of --predictions, and has no use with a model")
    subject = _open_for_costs(call)
    from dpaudit.audits.disparity import DisparityResult, check_options, full_disparity_of

    if noisy:
        from dpaudit.audits.noisy.published import disparity_of_subject

        found, common = disparity_of_subject(subject, settings, noisy)
        return DisparityResult(**found.fields(), **common)
    check_options(subject, settings)
    found = full_disparity_of(subject, settings, _measured_baseline(call, subject))
    return DisparityResult(**found.fields(), **subject.common())


def _refuse(settings: Settings, names: tuple[str, ...], why: str) -> None:
    """A config may serve both forms of the command, so only flags count."""
    if given := [name for name in names if name in settings.flags and getattr(settings, name)]:
        raise InputError(f"{flag_of(given[0])} {why}. Leave it out.")


def _open_for_costs(call: Call) -> Subject:
    """The model given, unless an account has no room for the runs that a cost rule would train."""
    if call.settings.account and call.policy.needs_spread and (call.settings.twin or call.settings.baseline):
        from dpaudit.studies.retraining import SPREAD_RUNS

        call.require_room(SPREAD_RUNS - 1)
    return call.open()


def _measured_baseline(call: Call, subject: Subject) -> Examples | None:
    """Attach the baseline. If the policy limits a cost, also train again, and return the table of all the runs."""
    from dpaudit.evaluation.opening import attach_baseline
    from dpaudit.studies.retraining import SPREAD_RUNS, table_of_recipe

    attach_baseline(subject, call.settings)
    return table_of_recipe(subject, SPREAD_RUNS, call.settings.twin_lr) if call.policy.needs_spread else None


@takes("min_cell", *TRAINING, *GATED)
def fnr(
    model: Model | None = None,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    test: Split | None = None,
    accountant: Any = None,
    transformer: Any = None,
    config: File | None = None,
    **options: Unpack[keywords.Fnr],
) -> FnrResult:
    """Feature-to-noise ratios of the training rows `x` and `y`. Without a model, before training."""
    with calling("fnr", options, config, model, accountant) as call:
        call.require_classes()
        call.use_training_rows(x, y, groups, test, transformer, holds_out=False)
        source = call.source() if model is None else None
        from dpaudit.audits.figures import Figures
        from dpaudit.audits.fnr import FnrResult, measure_fnr
        from dpaudit.studies.forecast import fnr_before_training

        if source is None:
            subject = call.open()
            ratios = measure_fnr(subject, what_if=True)
        else:
            ratios, subject = fnr_before_training(source, call.settings.run_config())
        result = FnrResult(**ratios.fields(), **subject.common())
        rows = subject.dataset.train if len(subject.dataset.train) else subject.dataset.test
        return call.finish(result, Figures(result.privacy, fnr=result, groups=rows.groups))


@takes(
    "min_cell",
    AttackOptions,
    *OPENING,
    BaselineOptions,
    *STATED_RECIPE,
    "positive",
    "min_robust_accuracy",
    "account",
    *GATED_ON_ACCURACY,
)
def attack(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    train: Split | None = None,
    accountant: Any = None,
    transformer: Any = None,
    trainer: Any = None,
    config: File | None = None,
    **options: Unpack[keywords.Attack],
) -> AttackResult:
    """Robust accuracy on the test rows `x` and `y`, at each `radius`."""
    with calling("attack", options, config, model, accountant, trainer) as call:
        call.use_test_rows(x, y, groups, train, transformer)
        subject = _open_for_costs(call)
        from dpaudit.audits.attack import AttackResult, measure_robustness
        from dpaudit.audits.disparity import disparity_of
        from dpaudit.audits.figures import Figures

        subject.examples.task.require_label("dpaudit attack")  # Before any twin is trained.
        clean = disparity_of(subject, call.settings, _measured_baseline(call, subject))
        robustness = measure_robustness(subject, call.settings)
        result = AttackResult(**robustness.fields(), **subject.common())
        return call.finish(result, Figures(subject.privacy, disparity=clean, attack=robustness))


@takes("min_cell", MembershipOptions, *OPENING, "sigma", "clip", "lr", *STATED_RECIPE, WorkerOptions, "account", *GATED)
def membership(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    train: Split | None = None,
    accountant: Any = None,
    transformer: Any = None,
    trainer: Any = None,
    config: File | None = None,
    **options: Unpack[keywords.Membership],
) -> MembershipResult:
    """Membership inference, with the test rows `x` and `y` as non-members and `train=(x, y)` as members."""
    with calling("membership", options, config, model, accountant, trainer) as call:
        call.require_room(call.settings.references_trained)
        call.use_test_rows(x, y, groups, train, transformer)
        subject = call.open(retrains=True)
        from dpaudit.audits.figures import Figures
        from dpaudit.audits.membership import MembershipResult, measure_membership

        found = measure_membership(subject, call.settings)
        result = MembershipResult(**found.fields(), **subject.common())
        return call.finish(result, Figures(result.privacy, membership=result, groups=subject.dataset.test.groups))


@takes(CanaryOptions, *TRAINING, "account", *GATED)
def canary(
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    test: Split | None = None,
    model: nn.Module | None = None,
    config: File | None = None,
    **options: Unpack[keywords.Canary],
) -> CanaryResult:
    """A lower bound on the ε of a training recipe, from one run on the training rows `x` and `y`.

    `model=` is a module of your own to train a copy of. With `task="next-token"` the canaries are made-up secrets,
    and the result's `secrets` says how many the model gives away. The trained model is never kept.
    """
    with calling("canary", options, config, model) as call:
        if call.settings.task != "next-token":
            call.require_classes()
        call.use_training_rows(x, y, groups, test)
        with call.reserving(call.settings, saves=False):
            source = call.source()
            from dpaudit.audits.canary import audit_with_canaries
            from dpaudit.audits.figures import Figures

            result = audit_with_canaries(source, call.settings.run_config(), call.settings, call.model)
        return call.finish(result, Figures(result.privacy))


@takes(ExposureOptions, *DATA, "user", "device", RunOptions)
def exposure(
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    test: Split | None = None,
    config: File | None = None,
    **options: Unpack[keywords.Exposure],
) -> ExposureResult:
    """The leave-one-out distinguishability of the training rows `x` and `y`. It needs no model."""
    with calling("exposure", options, config) as call:
        call.require_classes()
        call.use_training_rows(x, y, groups, test, holds_out=False)
        from dpaudit.data.loading import training_dataset

        run = call.settings.run_config()
        dataset = training_dataset(call.source(), run.data)
        from dpaudit.audits.exposure import measure_exposure

        return call.finish(measure_exposure(dataset, call.settings, run))


@takes(
    *("sigma", "epsilon", "delta", "clip", "epochs", "steps", "batch_size", "lr", "momentum", "width"),
    BudgetOptions,
    "records",
    "account",
    *DATA,
    *GATED,
)
def budget(kind: str, config: File | None = None, **options: Unpack[keywords.Budget]) -> BudgetResult:
    """What a mechanism costs. `kind` is dpsgd, tuning, hidden-state, shuffle, random-init, init or account.

    For example, `dpaudit.budget("dpsgd", sigma=1, sample_rate=0.01, steps=1000).privacy.epsilon`.
    """
    with calling("budget", options, config, kind=kind) as call:
        if call.settings.given("data"):
            call.require_classes()
        from dpaudit.api.judging import policy_of
        from dpaudit.audits.budget import measure_budget
        from dpaudit.audits.figures import Figures

        offered = [name for name in OPTIONS["budget"] if name not in GATED]
        result = measure_budget(str(kind), call.settings, offered)
        if result.kind == "account" and "max_epsilon" in call.settings.flags:  # It is the cap, and no rule.
            call.policy = policy_of(call.settings.replace(max_epsilon=None))
        return call.finish(result, Figures(result.privacy))


@takes(
    ScriptOptions,
    *("sigma", "sample_rate", "steps", "epochs", "delta", "clip", "records", "policy", "max_epsilon"),
    *("trust", "as_json", "report", "quiet"),
)
def verify(
    script: File | None = None,
    args: Sequence[str] | None = None,
    *,
    config: File | None = None,
    **options: Unpack[keywords.Verify],
) -> VerifyResult:
    """Measure a training script, and judge it against the ε that it claims.

    For example, `assert dpaudit.verify("train.py", ["--lr=1"]).verdict == "pass"`. The script may be a notebook, and
    `module=` names a module in its place.
    """
    # The script stands in the model's place, so that no report overwrites it.
    with calling("verify", {"args": args, **options}, config, script) as call:
        from dpaudit.audits.figures import Figures
        from dpaudit.results import worst_verdict
        from dpaudit.verify.launch import name_of
        from dpaudit.verify.run import judge, observe

        name = name_of(call.model, call.settings)
        result = judge(name, observe(name, call.settings), call.settings)
        checks = [*result.checks, *(_bounded(each, result) for each in call.policy.judge(Figures(result.privacy)))]
        return call.finish(result.replace(checks=checks, verdict=worst_verdict([each.verdict for each in checks])))


def _bounded(check: Check, result: VerifyResult) -> Check:
    """A script's ε can break a limit, but a few steps cannot show that it keeps to one."""
    if check.rule != "max_epsilon":
        return check
    epsilon = result.measured.implied_epsilon or result.claimed.epsilon
    if result.measured.noise_multiplier == 0:
        return check.replace(verdict="fail", reason="the script has no privacy")
    if epsilon is not None and epsilon > check.limit:
        return check.replace(verdict="fail", value=epsilon, reason="the implied ε is above the limit")
    return check
