"""`compare-pretrain`: private fine-tuning against private training from scratch, at equal ε."""

import copy
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dpaudit import notices, stats
from dpaudit.audits.attack.run import study_radii
from dpaudit.config.commands import AttackOptions, PublicOptions
from dpaudit.config.run import RunConfig
from dpaudit.config.settings import Settings
from dpaudit.data.dataset import Dataset, Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.loading import training_dataset
from dpaudit.data.splits import stratified_split
from dpaudit.engine.devices import find_device
from dpaudit.errors import DivergedError, InputError
from dpaudit.evaluation.estimates import Estimator
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import Partition, partitions_of
from dpaudit.evaluation.predict import predict
from dpaudit.evaluation.slices import Slice, breakdown, large_enough, overall, worst_slice
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.charging import Price
from dpaudit.record import Interval, Record
from dpaudit.results import Result
from dpaudit.studies.measuring import Measure, Measured
from dpaudit.studies.public_data import default_shifts, pretraining, shifted, split_public, start_from_donor
from dpaudit.training.building import new_model, untrained_copy
from dpaudit.training.cache import Entry
from dpaudit.training.executor import Outcome
from dpaudit.training.fit import Fitted
from dpaudit.training.inputs import Inputs
from dpaudit.training.plan import plan_fit
from dpaudit.training.price import prices_of
from dpaudit.training.runs import Prepared, Run, run_many
from dpaudit.training.start import Donor, Start, starting_point

# Multiples of the default rate. Weights that are good already want smaller steps.
_FRESH_RATES = (1 / 3, 1, 3)
_FINE_TUNING_RATES = (1 / 9, 1 / 3, 1)
_VALIDATION_SHARE = 0.15


class AtShift(Record):
    """Accuracies are means over seeds. Intervals cover both the test rows and the spread between seeds."""

    shift: float
    scratch: Slice
    pretrained: Slice
    scratch_worst: Slice
    pretrained_worst: Slice
    scratch_robust: Slice | None
    pretrained_robust: Slice | None
    difference: float
    ci: Interval
    verdict: Literal["helps", "hurts", "unclear"]


class PretrainResult(Result):
    """The answer of `compare-pretrain`."""

    command: Literal["compare-pretrain"] = "compare-pretrain"
    seeds: int
    shift_kind: str
    scratch_lr: float
    pretrained_lr: float
    norm: str
    radius: float
    results: list[AtShift]
    stops_helping_at: float | None  # The first shift that does not help, after one that does.
    hurts_from: float | None  # The first shift that hurts.


@dataclass(frozen=True)
class _Arm:
    """One side of the comparison, at one shift. Its weights come from a `donor`, or are `given` by the user."""

    dataset: Dataset
    is_pretrained: bool
    donor: Donor | None = None
    given: Start | None = None

    def start(self, config: RunConfig, repeat: int) -> Start:
        if self.given is None:
            return start_from_donor(self.dataset, self.donor, config)
        model = self.given.model
        if self.is_pretrained:
            return replace(self.given, dataset=self.dataset, model=copy.deepcopy(model))
        # A backbone is too large to train privately from scratch, so it is compared with --arch.
        if model.spec.backbone or model.spec.pretrained:
            plain = config.with_options(backbone=None, init=None, tune=None, rank=None)
            return Start(self.dataset, new_model(self.dataset, plain))
        whole = Classifier(model.spec.replace(head_only=False), model.steps, model.net)
        return Start(self.dataset, untrained_copy(whole, repeat).requires_grad_())


_Arms = dict[float, tuple[_Arm, _Arm]]  # By shift: the arm from scratch, and the pre-trained one.


def compare_pretraining(source: Source, settings: Settings) -> PretrainResult:
    """Private fine-tuning against private training from scratch, at each shift.

    --lr is the pre-trained arm's learning rate, and --scratch-lr the other's. A rate that is not given is tuned.
    """
    config = settings.run_config()
    find_device(config.runtime.device)
    if not config.is_private or config.mechanism != "records" or settings.seeds == 1:
        raise InputError(
            "compare-pretrain compares DP-SGD runs over two or more --seeds, so it takes none of "
            "--no-privacy, --user, --simulate-users and --hidden-state."
        )
    if public := config.model.backbone or config.model.init:
        arms = _arms_of_given_weights(source, config, settings)
    else:
        arms, public = _arms_of_public_data(source, config, settings)
    first = next(iter(arms.values()))
    private = first[0].dataset
    rates = _rates(first, (settings.scratch_lr, config.training.lr), config)
    # The synthetic data is quick to train on.
    seeds = settings.seeds or (5 if kind_of(private.layout).has_known_features else 3)
    attack = settings.section(AttackOptions).replace(
        radius=[max(study_radii(settings, private.layout))],
        attack_rows=settings.attack_rows or (50 if config.model.backbone else 500),
        accuracy_only=True,
    )
    measure = Measure(privacy=True, attack=attack, attack_may_fail=True)
    runs = [
        _ArmRun(arm=arm, config=config.with_options(lr=lr), repeat=repeat, measure=measure)
        for pair in arms.values()
        for arm, lr in zip(pair, rates, strict=True)
        for repeat in range(seeds)
    ]
    found = _measured(runs, config)
    by_arm = [found[start : start + seeds] for start in range(0, len(found), seeds)]
    results = [_compare(*each) for each in zip(arms, by_arm[::2], by_arm[1::2], strict=True)]
    sizes = {"training rows": f"{len(private.train):,}", "test rows": f"{len(private.test):,}"}
    return PretrainResult(
        seeds=seeds,
        shift_kind=settings.shift_kind,
        scratch_lr=rates[0],
        pretrained_lr=rates[1],
        norm=attack.norm,
        radius=attack.radius[0],
        results=results,
        stops_helping_at=_first_not_helping(results),
        hurts_from=_first_hurting(results),
        privacy=found[-1].privacy.limited_by(notices.caveat("each-run")),
        setup={"data": private.name, **sizes, "public": public},
    )


def _arms_of_public_data(source: Source, config: RunConfig, options: PublicOptions) -> tuple[_Arms, str]:
    """The arms, and the public data in words. A shift applies to that data, so the user's own task stays the same."""
    private, public = split_public(training_dataset(source, config.data), config.data, options)
    shifts = sorted(options.shift, key=abs) or default_shifts(options, private.layout)
    for shift in shifts:  # Fails before any training, if the shift cannot apply.
        shifted(public.train.take(np.arange(1)), public.layout, shift, options, config.data)
    runs = [
        _Pretraining(public=public, shift=shift, options=options, config=config, measure=_donor) for shift in shifts
    ]
    donors = [each.value for each in run_many(runs, config.runtime, "Pre-training", cached=False)]
    scratch = _Arm(private, is_pretrained=False)  # Its runs are equal at every shift, so they are made once.
    arms = {shift: (scratch, _Arm(private, True, donor)) for shift, donor in zip(shifts, donors, strict=True)}
    return arms, f"{public.name} ({len(public.train):,} rows)"


def _arms_of_given_weights(source: Source, config: RunConfig, options: PublicOptions) -> _Arms:
    """Their own data is out of reach, so shifts apply to the private data."""
    if options.public_data:
        raise InputError("--public-data and pre-trained weights exclude each other; give only one.")
    given = starting_point(source, config.with_options(arch=None) if config.model.backbone else config)
    if given.inherited.spent:
        raise InputError(
            "The --init model has spent ε on these rows, so the arms would not be equal. Use a public one."
        )
    dataset, arms = given.dataset, {}
    for shift in sorted(options.shift, key=abs) or [0.0]:
        train, test = (
            shifted(rows, dataset.layout, shift, options, config.data) for rows in (dataset.train, dataset.test)
        )
        private = replace(dataset, train=train, test=test)
        arms[shift] = _Arm(private, False, given=given), _Arm(private, True, given=given)
    return arms


@dataclass(frozen=True, kw_only=True)
class _Pretraining(Run):
    public: Dataset
    shift: float
    options: PublicOptions
    config: RunConfig

    def prepare(self) -> Prepared:
        rows = shifted(self.public.train, self.public.layout, self.shift, self.options, self.config.data)
        return pretraining(replace(self.public, train=rows), self.config)


def _donor(prepared: Prepared, fitted: Fitted) -> Donor:
    return Donor.of(prepared.plan.model)


@dataclass(frozen=True, kw_only=True)
class _Tuning(Run):
    """A run at one of an arm's three learning rates, which is judged on training rows that it holds out."""

    arm: _Arm
    config: RunConfig
    rung: int

    def prepare(self) -> Prepared:
        start = self.arm.start(self.config, repeat=0)
        model, rows, device = start.model, start.dataset.train, find_device(self.config.runtime.device)
        Inputs(model.move_to(device), rows, device).warm()  # Costly features are kept with the whole rows.
        kept, held = stratified_split(rows.y, _VALIDATION_SHARE, self.config.data.split_seed, stream=2)
        dataset = replace(start.dataset, train=rows.take(kept), test=rows.take(held if len(held) else kept))
        plan = plan_fit(Start(dataset, model), self.config)
        factors = _FINE_TUNING_RATES if self.arm.is_pretrained and not model.spec.head_only else _FRESH_RATES
        lr = float(f"{(plan.recipe.lr or 0.0) * factors[self.rung]:.3g}")
        return Prepared(plan.with_recipe(lr=lr), dataset, self.config)

    def prices(self) -> list[Price]:
        return prices_of(self.config, "study")


def _rates(arms: tuple[_Arm, _Arm], given: tuple[float | None, float | None], config: RunConfig) -> list[float]:
    """Each arm's learning rate: as given, or else the best of three."""
    config = config.with_options(seed=config.audit_seed, lr=None)
    untuned = [arm for arm, lr in zip(arms, given, strict=True) if lr is None]
    runs = [_Tuning(arm=arm, config=config, rung=rung, measure=_validation) for arm in untuned for rung in range(3)]
    outcomes = run_many(runs, config.runtime, "Tuning both arms", tolerated=DivergedError)
    tuned = (_best_rate(outcomes[start : start + 3]) for start in range(0, len(outcomes), 3))
    return [lr or next(tuned) for lr in given]


def _validation(prepared: Prepared, fitted: Fitted) -> Entry:
    plan, dataset, config = prepared
    examples = predict(plan.model, dataset.test, find_device(config.runtime.device))
    return {
        "lr": np.array(fitted.recipe.lr),
        "score": np.array([examples.correct.mean(), -np.asarray(examples.loss).mean()]),
    }


def _best_rate(outcomes: list[Outcome]) -> float:
    """By accuracy, and then by loss."""
    trained = [each.value for each in outcomes if not each.error]
    if not trained:
        raise DivergedError("An arm diverged at every learning rate tried. Set --lr and --scratch-lr.")
    return float(max(trained, key=lambda each: each["score"].tolist())["lr"])


@dataclass(frozen=True, kw_only=True)
class _ArmRun(Run):
    arm: _Arm
    config: RunConfig
    repeat: int

    def prepare(self) -> Prepared:
        config = self.config.for_repeat(self.repeat)
        return Prepared.of(self.arm.start(config, self.repeat), config)

    def prices(self) -> list[Price]:
        return prices_of(self.config, "study")


def _measured(runs: list[_ArmRun], config: RunConfig) -> list[Measured]:
    found = []
    for run, outcome in zip(runs, run_many(runs, config.runtime, "Training both arms"), strict=True):
        notices.repeat(outcome.warnings)
        measured = Measured.of(outcome, run.arm.dataset)
        if reason := measured.facts.attack_error:
            notices.warn("attack-not-run", reason=reason)
        elif reason := measured.attacked[0].masking:
            notices.warn("robust-accuracy-too-high", reason=reason)
        found.append(measured)
    return found


def _compare(shift: float, scratch: list[Measured], pretrained: list[Measured]) -> AtShift:
    """Both arms at one shift, paired by seed and by test row."""
    ours, theirs = (Examples.of_runs([run.examples for run in arm]) for arm in (pretrained, scratch))
    gain = Estimator(theirs.beside(ours), Partition.whole(len(ours))).cost(ours.task.headline)
    (difference,), (ci,) = gain.listed()
    assert ci is not None
    return AtShift(
        shift=shift,
        scratch=_mean([overall(run.examples) for run in scratch]),
        pretrained=_mean([overall(run.examples) for run in pretrained]),
        scratch_worst=_worst(scratch),
        pretrained_worst=_worst(pretrained),
        scratch_robust=_robust(scratch),
        pretrained_robust=_robust(pretrained),
        difference=difference,
        ci=ci,
        verdict=_verdict(ci),
    )


def _verdict(gain: Interval) -> Literal["helps", "hurts", "unclear"]:
    if stats.clearly_above(gain, 0):
        return "helps"
    return "hurts" if stats.clearly_below(gain, 0) else "unclear"


def _mean(by_seed: list[Slice]) -> Slice:
    first, accuracies = by_seed[0], [each.accuracy or 0.0 for each in by_seed]
    n = min(each.evidence[1] for each in by_seed)
    low, high = stats.proportion_limits(np.mean(accuracies) * n, n)
    return first.replace(
        accuracy=float(np.mean(accuracies)),
        ci=stats.widen_for_seeds((float(low), float(high)), accuracies, least=0),
        loss=None if first.loss is None else float(np.mean([each.loss or 0.0 for each in by_seed])),
    )


def _worst(runs: list[Measured]) -> Slice:
    by_run = [breakdown(run.examples, partitions_of(run.examples)).measured_slices for run in runs]
    return worst_slice(large_enough([_mean(list(by_seed)) for by_seed in zip(*by_run, strict=True)]))


def _robust(runs: list[Measured]) -> Slice | None:
    attacked = [overall(run.attacked[0].examples) for run in runs if run.attacked]
    return _mean(attacked) if attacked else None


def _first_not_helping(results: list[AtShift]) -> float | None:
    """The first shift that does not help, after one that does."""
    has_helped = False
    for each in results:
        if has_helped and each.verdict != "helps":
            return each.shift
        has_helped |= each.verdict == "helps"
    return None


def _first_hurting(results: list[AtShift]) -> float | None:
    """The first shift at which pre-training hurts."""
    return next((each.shift for each in results if each.verdict == "hurts"), None)
