"""Choosing a remedy on public data: every one briefly at three learning rates, and then the best in full."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import nn

from dpaudit.config.commands import AttackOptions, SearchOptions
from dpaudit.config.run import DataConfig, RunConfig
from dpaudit.data.dataset import Dataset, Source
from dpaudit.data.splits import stratified_split
from dpaudit.engine.devices import find_device
from dpaudit.errors import InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.privacy.ledger import Entries
from dpaudit.stats import clearly_above
from dpaudit.studies.explain import SliceCause, split_cost
from dpaudit.studies.measuring import Measure, Measured
from dpaudit.studies.remedy.candidates import UNCHANGED, Judge, Remedy, errors_for, goal_for, remedies_for
from dpaudit.studies.remedy.result import Candidate, Goal
from dpaudit.studies.retraining import Arm, Rerun, rerun_plan
from dpaudit.tasks import task_of
from dpaudit.training.building import new_model
from dpaudit.training.inputs import Inputs
from dpaudit.training.plan import FitSpec, as_if_chosen, plan_fit, schedule_fit
from dpaudit.training.runs import Prepared, Run, run_many
from dpaudit.training.start import Start, starting_point

_VALIDATION_SHARE = 0.2
_MOST_ATTACKED = 1000
# A short run takes a fifth of the steps, but no fewer than this, and makes up for them with a higher rate.
_SHORT_SHARE, _LEAST_STEPS = 0.2, 60
_LR_FACTORS = (0.4, 1.0, 2.5)
_FINALISTS = 3


@dataclass(frozen=True)
class Ground:
    """The data that runs are made on. `source` is kept only for --init, which encodes the rows its own way."""

    dataset: Dataset
    data: DataConfig
    source: Source | None = field(compare=False)
    attack: AttackOptions | None  # With one radius, if robustness is the goal.
    net: nn.Module | None = field(compare=False)  # The user's own, from Python.
    net_token: str | None  # A module's code cannot be told from another's, so for the cache each search has a new one.

    def start(self, config: RunConfig) -> Start:
        """A model before training, with all of the training rows."""
        if self.source is not None:
            return starting_point(self.source, replace(config, data=self.data))
        return Start(self.dataset, new_model(self.dataset, config, self.net))

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows to fit on, and those to judge on. A user's rows stay together."""
        rows, seed = self.dataset.train, self.data.split_seed
        if rows.users is None:
            kept, held = stratified_split(
                task_of(self.dataset.layout).strata(rows.y)[0], _VALIDATION_SHARE, seed, stream=5
            )
        else:
            users = np.unique(rows.users.codes)
            is_held = np.isin(
                rows.users.codes, users[stratified_split(0 * users, _VALIDATION_SHARE, seed, stream=5)[1]]
            )
            kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        if not len(held):
            raise InputError("There are too few training rows to set any aside for judging remedies.")
        if self.attack:
            held = np.sort(np.random.default_rng(seed).permutation(held)[: self.attack.attack_rows or _MOST_ATTACKED])
        return kept, held


@dataclass(frozen=True, kw_only=True)
class Trial(Run):
    """One run of the search. It trains on most of the training rows, and is scored on the rest.

    `lr_factor` multiplies the rate that `config` gives or defaults to.
    """

    ground: Ground
    config: RunConfig
    arm: Arm
    lr_factor: float
    is_short: bool
    is_charged = False

    def prepare(self) -> Prepared:
        kept, held = self.ground.split()
        start = self.ground.start(self.config)
        rows, device = start.dataset.train, find_device(self.config.runtime.device)
        if start.model.spec.preprocessing != "pending":  # Costly features are kept with the whole rows.
            Inputs(start.model.move_to(device).eval(), rows, device).warm()
        dataset = replace(start.dataset, train=rows.take(kept), test=rows.take(held))
        return Prepared(self._plan(replace(start, dataset=dataset)), dataset, self.config)

    def _plan(self, start: Start) -> FitSpec:
        config = self.config
        if self.arm == "twin":
            return as_if_chosen(schedule_fit(start, config), config).twin(config.audit_seed)
        usual = usual_plan(start, config).recipe
        assert usual.lr is not None
        steps = short_steps(usual.steps) if self.is_short else usual.steps
        lr = usual.lr * self.lr_factor * (usual.steps / steps) ** 0.5
        plan = plan_fit(start, config.with_options(steps=steps, epochs=None, lr=lr))
        return plan if self.arm == "private" else rerun_plan(plan, Rerun("clipped", 0), config.audit_seed, epsilon=0)


def short_steps(steps: int) -> int:
    """The steps of a short run of a recipe that has so many."""
    return min(steps, max(_LEAST_STEPS, round(_SHORT_SHARE * steps)))


def usual_plan(start: Start, config: RunConfig) -> FitSpec:
    """The plan with its defaults filled in, without a query of the rows. It is not for training."""
    plan = schedule_fit(start, config)
    return replace(plan, mechanism=plan.mechanism.with_noise(config.privacy, plan.model.spec, start.inherited.spent))


@dataclass(frozen=True)
class Attempt:
    """A remedy at one learning rate, and how it did. Without `values`, it failed."""

    remedy: Remedy
    lr_factor: float
    values: np.ndarray | None = None
    score: float = -np.inf
    accuracy: float = 0.0
    epsilon: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Choice:
    """What the search found. `winner` is None if nothing helped beyond chance."""

    goal: Goal
    winner: Attempt | None
    candidates: list[Candidate]
    cause: SliceCause | None
    validation_rows: int
    spent: Entries = ()  # On the private rows.
    private_runs: int = 0


class Search:
    """Holds the validation rows, and their judge."""

    def __init__(self, ground: Ground, config: RunConfig, options: SearchOptions) -> None:
        self.ground, self.config, self.options = ground, config, options
        rows = ground.dataset.train.take(ground.split()[1])
        self.validation = replace(ground.dataset, test=rows)
        layout = ground.dataset.layout
        self.blank = Examples(layout.classes, rows.y, rows.groups, rows.y, users=rows.users, task=task_of(layout))
        self.allowed_loss = options.max_accuracy_loss * (layout.amounts.scale if layout.amounts else 1)
        counts = np.bincount(self.blank.task.strata(ground.dataset.train.y)[0], minlength=len(layout.classes))
        self.options = options = options.replace(goal=goal_for(options, config, layout, counts))
        self.judge = Judge.of(options.goal, self.blank, smooth=True)

    def choose(self) -> Choice:
        """Run the whole search."""
        config = self.config
        (unchanged,) = self._attempts([(UNCHANGED, 1.0)], "Training the recipe as it is")
        if unchanged.values is None:
            raise InputError(str(unchanged.error))
        cause = None if self.options.goal in ("robustness", "auc") else self._cause()
        radius = self.ground.attack.radius[0] if self.ground.attack else 0.0
        plan = usual_plan(self.ground.start(config), config)
        counts = np.bincount(self.blank.task.strata(plan.rows.y)[0], minlength=len(self.blank.classes))
        remedies = remedies_for(self.options.goal, cause.culprit if cause else None, plan, config, radius, counts)
        pairs = [(remedy, factor) for remedy in remedies for factor in _LR_FACTORS]
        short = self._attempts(pairs, "Trying each remedy briefly", is_short=True)
        finalists = self._attempts(self._best_of(short), "Training the best in full")
        least_accuracy = unchanged.accuracy - self.allowed_loss
        winner = self._winner(unchanged, finalists, least_accuracy)
        candidates = [_described(unchanged, "unchanged")]
        for remedy in remedies:
            candidates.append(_outcome(remedy, short, finalists, winner, least_accuracy))
        return Choice(self.options.goal, winner, candidates, cause, len(self.blank))

    def _trial(
        self,
        config: RunConfig,
        arm: Arm = "private",
        lr_factor: float = 1.0,
        is_short: bool = False,
    ) -> Trial:
        if arm == "twin":
            config = config.with_options(clipping="flat", lr=None)
        measure = Measure(privacy=arm == "private", attack=self.ground.attack)
        return Trial(
            ground=self.ground, config=config, arm=arm, lr_factor=lr_factor, is_short=is_short, measure=measure
        )

    def _run(self, trials: list[Trial], title: str) -> list[Measured | str]:
        """Each trial's tables, or why its remedy cannot be used. Warnings are left to the final run."""
        found: list[Measured | str] = []
        for outcome in run_many(trials, self.config.runtime, title, tolerated=InputError):
            run = str(outcome.error) if outcome.error else Measured.of(outcome, self.validation)
            if isinstance(run, Measured) and run.attacked and run.attacked[0].masking:
                run = f"Its robustness cannot be measured, because {run.attacked[0].masking}."
            found.append(run)
        return found

    def _attempts(self, pairs: list[tuple[Remedy, float]], title: str, is_short: bool = False) -> list[Attempt]:
        trials = [self._trial(remedy.applied_to(self.config), "private", factor, is_short) for remedy, factor in pairs]
        runs = self._run(trials, title)
        twins: Sequence[Measured | str | None] = [None] * len(pairs)
        if self.options.goal == "cost-gap":
            twins = self._run([self._trial(trial.config, "twin") for trial in trials], "Training twins")
        return [self._attempt(*pair, run, twin) for pair, run, twin in zip(pairs, runs, twins, strict=True)]

    def _attempt(self, remedy: Remedy, factor: float, run: Measured | str, twin: Measured | str | None) -> Attempt:
        if isinstance(run, str):
            return Attempt(remedy, factor, error=run)
        if isinstance(twin, str):
            return Attempt(remedy, factor, error=twin)
        attacked = run.attacked[0].examples if run.attacked else None
        errors = errors_for(self.options.goal, run.examples, twin.examples if twin else None, attacked)
        overall = float(self.judge.goodness((errors if self.options.goal == "auc" else run.examples.errors).mean()))
        return Attempt(remedy, factor, errors, self.judge.score(errors), overall, run.privacy.epsilon)

    def _cause(self) -> SliceCause | None:
        """Of the slice that the goal is about. One run of each arm is enough to pick what to try."""
        arms: tuple[Arm, ...] = ("private", "clipped", "twin")
        runs = self._run([self._trial(self.config, arm) for arm in arms], "Measuring the cause")
        tables: dict[str, Examples] = {
            arm: run.examples for arm, run in zip(arms, runs, strict=True) if isinstance(run, Measured)
        }
        if len(tables) < len(arms):
            return None
        slices = [each for partition in self.judge.partitions for each in split_cost(tables, partition)]
        counted = [slices[index] for index in np.flatnonzero(self.judge.kept)]
        if self.options.goal == "cost-gap":
            return max(counted, key=lambda each: each.privacy_cost or 0)
        return counted[replace(self.judge, smooth=False).in_slices(tables["private"].errors).argmin()]

    def _best_of(self, short: list[Attempt]) -> list[tuple[Remedy, float]]:
        """The finalists. Short runs are held to the accuracy of the unchanged recipe's short run."""
        usable = [each for each in short if each.values is not None]
        usual = next((each for each in usable if not each.remedy.options and each.lr_factor == 1), None)
        least = (usual.accuracy if usual else -np.inf) - self.allowed_loss
        ranked = sorted(
            (each for each in usable if each is not usual), key=lambda each: (each.accuracy < least, -each.score)
        )
        # The best remedy goes on at two rates, and then each other one at its best.
        chosen: list[Attempt] = []
        for each in ranked:
            entries = sum(other.remedy == each.remedy for other in chosen)
            if entries < (2 if each.remedy == ranked[0].remedy else 1):
                chosen.append(each)
        return [(each.remedy, each.lr_factor) for each in chosen[:_FINALISTS]]

    def _winner(self, unchanged: Attempt, finalists: list[Attempt], least_accuracy: float) -> Attempt | None:
        assert unchanged.values is not None
        for each in sorted(finalists, key=lambda each: -each.score):
            if each.values is not None and each.accuracy >= least_accuracy:
                _, ci = self.judge.gain(unchanged.values, each.values, comparisons=len(finalists))
                if clearly_above(ci, 0):
                    return each
        return None


def _outcome(
    remedy: Remedy, short: list[Attempt], finalists: list[Attempt], winner: Attempt | None, least_accuracy: float
) -> Candidate:
    if winner and winner.remedy == remedy:
        return _described(winner, "chosen")
    in_full = [each for each in finalists if each.remedy == remedy]
    best = max(in_full or [each for each in short if each.remedy == remedy], key=lambda each: each.score)
    if best.values is None:
        return Candidate(name=remedy.name, options=remedy.options, status="failed", reason=best.error)
    if not in_full:
        return _described(best, "dropped early")
    return _described(best, "finalist" if best.accuracy >= least_accuracy else "costs too much accuracy")


def _described(attempt: Attempt, status: str) -> Candidate:
    figures = {name: getattr(attempt, name) for name in ("lr_factor", "score", "accuracy", "epsilon")}
    return Candidate.model_validate(
        {"name": attempt.remedy.name, "options": attempt.remedy.options, "status": status} | figures
    )
