"""Choosing a remedy within ε: a short, very noisy run of each recipe, judged by noisy counts of its mistakes.

Every run and every count goes into the final model's ledger, and that model is trained with what is left.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dpaudit import notices
from dpaudit.config.commands import AttackOptions, SearchOptions
from dpaudit.config.run import DataConfig, RunConfig
from dpaudit.data.dataset import Rows
from dpaudit.data.names import MISSING, Column, looks_missing, name_key
from dpaudit.data.splits import JUDGED, draws
from dpaudit.data.survey import unit_weights
from dpaudit.data.table_source import MAX_GROUPS, is_by_quantile
from dpaudit.engine.devices import find_device
from dpaudit.errors import InputError
from dpaudit.evaluation.predict import predict
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.accounting import gaussian_epsilon
from dpaudit.privacy.ledger import Entries, Ledger, Query, note_asked
from dpaudit.privacy.randomness import keyed
from dpaudit.studies.remedy.candidates import TUNED, UNCHANGED, Remedy, goal_for, remedies_for
from dpaudit.studies.remedy.public_search import Attempt, Choice, short_steps, usual_plan
from dpaudit.studies.remedy.result import Candidate
from dpaudit.tasks import task_of
from dpaudit.training.building import new_model
from dpaudit.training.calibration import BALANCE_ROUNDS, CLIPPED, balancing_shift, count_classes
from dpaudit.training.centring import wanted_centring
from dpaudit.training.encoding import encoded_by, learn_privately
from dpaudit.training.fit import fit
from dpaudit.training.inputs import Adversary, Inputs, Perturbed
from dpaudit.training.plan import FitSpec, Wanted, budget_for, choices_of, plan_fit, prepared, schedule_fit
from dpaudit.training.selection import choose_model
from dpaudit.training.stages import Inheritance
from dpaudit.training.start import Start

_CELLS_SHARE = 0.02  # Of μ².
_SLICE_SPREAD = 0.35  # How far a slice's accuracy is expected to lie from the overall one.


class Score(NamedTuple):
    """A goal's figure with its standard error, and the overall accuracy. Higher is better."""

    value: float
    deviation: float
    accuracy: float


class _Histogram(NamedTuple):
    """Each row's bin; and for each slice, the bins that make it up and its noisy size."""

    bins: np.ndarray
    slices: np.ndarray
    sizes: np.ndarray


class NoisySlices:
    """The classes; and for each group column its groups and cells, as far as they are common enough to be named."""

    def __init__(
        self,
        rows: Rows,
        labels: np.ndarray,
        weights: np.ndarray,
        counts: np.ndarray,
        data: DataConfig,
        ledger: Ledger,
        by_group: bool,
    ) -> None:
        self._weights, self._counts = weights, counts
        groups = _groups_fixed_by_each_row(rows, data) if by_group else []
        self._histograms = [_Histogram(labels, np.eye(len(counts)), counts)]
        if groups:
            cells_each = 1 if rows.users is None else len(counts) * MAX_GROUPS
            query = ledger.query("search: slices", _CELLS_SHARE, len(groups), delta_share=0.025, names_each=cells_each)
            self._histograms += filter(None, (self._by_group(labels, group, query) for group in groups))

    @property
    def histograms(self) -> int:
        """How many a score takes."""
        return len(self._histograms)

    def _by_group(self, labels: np.ndarray, group: Column, query: Query) -> _Histogram | None:
        codes, classes = group.codes * len(self._counts) + labels, range(len(self._counts))
        cells = Column(codes, tuple(f"{label} {name}" for name in group.names for label in classes))
        sizes = query.common(dict(zip(cells.names, np.bincount(codes, self._weights, len(cells.names)), strict=True)))
        if not sizes:
            return None
        position = {name: index for index, name in enumerate(sizes)}
        bins = np.array([position.get(name, len(sizes)) for name in cells.names])[codes]  # The last is never counted.
        names = np.array([name.partition(" ")[2] for name in sizes])
        slices = np.vstack([np.eye(len(sizes)), np.unique(names)[:, None] == names])
        return _Histogram(bins, slices, slices @ np.array(list(sizes.values())))

    def score(self, is_wrong: np.ndarray, query: Query) -> Score:
        """The accuracy of the slice that seems worst. A slice that the noise hides is taken to be like the rest."""
        errors, deviations = [], []
        for each in self._histograms:
            width = each.slices.shape[1]
            errors.append(each.slices @ query.histogram(each.bins, width, self._weights * is_wrong))
            deviations.append(query.deviation * np.sqrt(each.slices.sum(1)) / each.sizes)
        overall = float(np.clip(1 - errors[0].sum() / self._counts.sum(), 0, 1))
        seen = 1 - np.concatenate(errors) / np.concatenate([each.sizes for each in self._histograms])
        deviation = np.concatenate(deviations)
        trust = _SLICE_SPREAD**2 / (_SLICE_SPREAD**2 + deviation**2)
        accuracies = (overall + trust * (seen - overall)).clip(0, 1)
        worst = accuracies.argmin()
        return Score(float(accuracies[worst]), float(trust[worst] * deviation[worst]), overall)


def _groups_fixed_by_each_row(rows: Rows, data: DataConfig) -> list[Column]:
    """Quantiles depend on all rows, so one row could move many between such groups."""
    groups = []
    for title, group in sorted(rows.groups.items()):
        if is_by_quantile(title, data):
            notices.warn("search-ignores-group", column=title)
        else:
            groups.append(group.rename(lambda name: MISSING if looks_missing(name) else name_key(name, data.keep_case)))
    return groups


# Of μ²: for each short run, for each balancing of one, and for all scores together.
_RUN_SHARE, _BALANCE_SHARE, _SCORES_SHARE = 0.04, 0.02, 0.05
_ATTACKED_UNITS, _ATTACK_STEPS = 1500, 10
_MARGINS = np.linspace(-14, 14, 113)
_LOPSIDED = 5  # With classes this unequal, nothing helps the rarest much unless it rebalances them.
_RUN_SPREAD = 0.01  # What two short runs of one recipe differ by, beside the noise on their scores.


@dataclass(frozen=True)
class _Tried:
    remedy: Remedy
    score: Score | None = None
    epsilon: float | None = None
    error: str | None = None


class PrivateSearch:
    """Holds what all runs share: the encoding and the class counts, which are learnt once."""

    def __init__(self, start: Start, config: RunConfig, options: SearchOptions, attack: AttackOptions | None) -> None:
        self.config, self.options, self.attack = config, options, attack
        self.rows, self.device = start.dataset.train, find_device(config.runtime.device)
        start = replace(start, model=copy.deepcopy(start.model))
        self.plan = usual_plan(start, config)
        self.ledger = Ledger(
            budget_for(self.plan, config).after(start.dataset.ledger),
            keyed(self.plan.keyed_seed(config.seed), options.goal, config.data.group, config.data.bin, attack),
        )
        if start.model.spec.preprocessing == "pending":
            units, choices = self.plan.mechanism.units, choices_of(self.plan, config)
            model = learn_privately(start.model, self.rows, units, self.ledger, config.seed)
            model = choose_model(model, choices, self.rows, units, self.ledger, config.seed)
            start = replace(start, model=model)
        self.start, self.weights = start, unit_weights(self.rows)
        self.layout, self.task = start.dataset.layout, task_of(start.dataset.layout)
        if self.task.has_classes:
            self.labels = self.rows.y
            self.counts = count_classes(self.labels, self.weights, len(self.layout.classes), self.ledger)
        else:  # All rows are then as one class.
            self.labels, self.counts = np.zeros(len(self.rows), int), np.array([float(self.plan.mechanism.units)])
        self.options = options.replace(goal=goal_for(options, config, self.layout, self.counts))
        self.runs: Entries = ()
        self.trained: dict[str, tuple[FitSpec, float]] = {}

    def choose(self) -> Choice:
        """Run the whole search."""
        remedies = [UNCHANGED, *self._remedies()]
        has_own_score = self.options.goal in ("robustness", "auc")
        slices = NoisySlices(
            self.rows, self.labels, self.weights, self.counts, self.config.data, self.ledger, not has_own_score
        )
        histograms = slices.histograms + has_own_score
        query = self.ledger.query("search: scores", _SCORES_SHARE, histograms, times=len(remedies))
        unchanged, *tried = (self._tried(remedy, slices, query) for remedy in remedies)
        if unchanged.score is None:
            raise InputError(str(unchanged.error))
        is_for_auc = self.options.goal == "auc"  # Its runs' accuracy is not measured.
        least_accuracy = 0 if is_for_auc else unchanged.score.accuracy - self.options.max_accuracy_loss
        # Remedies move the AUC little, so a slight lead in it is most likely noise.
        winner = _winner(unchanged.score, tried, least_accuracy, least_lead=2 if is_for_auc else 1)
        candidates = [_described(unchanged, "unchanged")]
        candidates += [_described(each, _status(each, winner, least_accuracy)) for each in tried]
        chosen = Attempt(winner.remedy, 1.0) if winner else None
        return Choice(self.options.goal, chosen, candidates, None, len(self.rows), self._entries(), len(self.trained))

    def final(self, remedy: Remedy) -> tuple[Start, FitSpec]:
        """The start and plan of the model to keep. Its noise is set so that it and the search together cost ε."""
        config = remedy.applied_to(self.config)
        start = self._start_for(config)
        start = replace(start, dataset=replace(start.dataset, ledger=self._entries()))
        plan = plan_fit(start, config.with_options(lr=None), self.counts if self.task.has_classes else None)
        return start, self._at_its_rate(plan, config, remedy)

    def _entries(self) -> Entries:
        return *self.start.dataset.ledger, *self.ledger.entries, *self.runs

    def _remedies(self) -> list[Remedy]:
        config = self.config
        radius = self.attack.radius[0] if self.attack else 0.0
        found = remedies_for(self.options.goal, None, self.plan, config, radius, self.counts)
        if abs(math.log(self._rate_factor(config))) < math.log(2):
            found.remove(TUNED)
        if self.counts.max() > _LOPSIDED * self.counts.min() and not (
            self.options.goal in ("robustness", "auc") or config.training.balance
        ):
            found = [each for each in found if each == TUNED or {"balance", "class_weight"} & set(each.options)]
        return found

    def _rate_factor(self, config: RunConfig) -> float:
        """The user's learning rate, as a multiple of the default. Under other noise, that multiple is kept."""
        if config.training.lr is None or config.code.optimizer:
            return 1.0
        with notices.ignored():
            usual = usual_plan(self._start_for(config), config.with_options(lr=None)).recipe.lr
        assert usual is not None
        return config.training.lr / usual

    def _at_its_rate(self, plan: FitSpec, config: RunConfig, remedy: Remedy) -> FitSpec:
        assert plan.recipe.lr is not None
        factor = 1.0 if remedy == TUNED else self._rate_factor(config)
        return plan.with_recipe(lr=float(f"{factor * plan.recipe.lr:.3g}"))

    def _start_for(self, config: RunConfig) -> Start:
        if config.model == self.config.model:
            return replace(self.start, model=copy.deepcopy(self.start.model))
        model = new_model(self.start.dataset, config)
        if model.spec.preprocessing == "pending":
            model = encoded_by(model, self.start.model.spec.layout, config.seed)
        return replace(self.start, model=model)

    def _tried(self, remedy: Remedy, slices: NoisySlices, query: Query) -> _Tried:
        config = remedy.applied_to(self.config)
        try:
            with notices.ignored():  # The final run gives the same warnings.
                plan, epsilon = self._short_run(config, remedy)
        except InputError as error:
            return _Tried(remedy, error=str(error))
        plan.model.set_shift(None)
        if config.training.balance:
            self._balance(plan)
        if self.options.goal == "auc":
            return _Tried(remedy, self._auc(plan, query), epsilon)
        score = slices.score(self._mistakes(predict(plan.model, self.rows, self.device).errors), query)
        return _Tried(remedy, self._under_attack(plan.model, score, query) if self.attack else score, epsilon)

    def _auc(self, plan: FitSpec, query: Query) -> Score:
        """From a histogram of all rows' margins, and the sum of the rarer class's ranks among them."""
        rarer = int(self.counts.argmin())
        logits = plan.inputs().logits()
        margins = logits[:, rarer] - logits[:, 1 - rarer]
        counts = query.histogram(np.searchsorted(_MARGINS[1:-1], margins), len(_MARGINS) - 1, self.weights)
        below = np.cumsum([0, *np.where(counts > 2 * query.deviation, counts, 1e-9)])
        ranks = np.interp(margins, _MARGINS, below / below[-1])
        lead = query.count(self.weights @ ((2 * ranks - 1) * (self.labels == rarer)))
        pairs = 2 * self.counts[rarer] * (1 - self.counts[rarer] / self.counts.sum())
        auc = float(np.clip(0.5 + lead / pairs, 0, 1))
        return Score(auc, query.deviation / pairs, auc)

    def _mistakes(self, errors: np.ndarray) -> np.ndarray:
        """From 0 to 1 for each row. An amount is wholly wrong once it is out by the amounts' standard deviation."""
        return np.minimum(1, errors / self.layout.amounts.scale**2) if self.layout.amounts else errors

    def _short_run(self, config: RunConfig, remedy: Remedy) -> tuple[FitSpec, float]:
        """Balance mostly shifts the logits after training, so it is tried on the run that lacks it."""
        start = self._start_for(config)
        centring = wanted_centring(start, config)
        plain = config.with_options(balance=False)
        key = repr((plain.model, plain.training, remedy == TUNED))
        if key not in self.trained:
            budget = self.ledger.budget
            budget = replace(
                budget, epsilon=gaussian_epsilon(budget.mu * math.sqrt(_RUN_SHARE), budget.delta), spent=()
            )
            steps = short_steps(usual_plan(start, plain).recipe.steps)
            short = plain.with_options(centring="always" if centring else "never")
            short = short.with_options(steps=steps, epochs=None, lr=None)
            target = config.privacy.replace(epsilon=budget.epsilon, delta=budget.delta)
            plan = replace(schedule_fit(start, short), preprocessing=(), inherited=Inheritance())
            plan = prepared(plan, budget, keyed(config.seed, "short run"), Wanted(centring=centring is not None))
            plan = replace(plan, mechanism=plan.mechanism.with_noise(target, plan.model.spec, plan.preprocessing))
            plan = self._at_its_rate(plan, config, remedy)
            # Entered first, since a run that fails has been seen too.
            for entry in (*plan.preprocessing, plan.mechanism.entry()):
                self.runs += (entry.replace(name=f"search: {entry.name}, {remedy.name}", is_preprocessing=True),)
            note_asked(self.runs[-1])
            fit(plan, f"Trying {remedy.name}")
            self.trained[key] = plan, budget.epsilon
        return self.trained[key]

    def _balance(self, plan: FitSpec) -> None:
        query = self.ledger.query("search: class balance", _BALANCE_SHARE, times=BALANCE_ROUNDS)
        shift = balancing_shift(plan.inputs().logits(), self.rows.y, self.weights, self.counts, query, CLIPPED)
        plan.model.set_shift(shift.tolist())

    def _under_attack(self, model: Classifier, score: Score, query: Query) -> Score:
        """The share of a sample that survives. Each row's own key says whether it is in the sample."""
        assert self.attack is not None
        keys = self.start.dataset.train_keys
        keys = np.arange(len(self.rows), dtype=np.uint64) if keys is None else keys
        share = (self.attack.attack_rows or _ATTACKED_UNITS) / self.plan.mechanism.units
        sample = np.flatnonzero(draws(keys, self.config.data.split_seed, JUDGED) < share)
        # An audit's attack goes by each column's exact extremes. This one knows only what the model's file holds.
        adversary = Adversary(model, self.attack.radius[0], self.device, _ATTACK_STEPS)
        inputs = Perturbed(Inputs(model.move_to(self.device).eval(), self.rows.take(sample), self.device), adversary)
        y, mistakes = inputs.rows.y, np.zeros(0)
        if len(sample):
            mistakes = self._mistakes(self.task.errors(y, self.task.scored(inputs.logits(), y, self.layout).prediction))
        broken, survived = query.sum(np.array([mistakes, 1 - mistakes]) @ self.weights[sample])
        total = max(broken + survived, query.deviation)
        return Score(float(np.clip(survived / total, 0, 1)), query.deviation / total, score.accuracy)


def _winner(unchanged: Score, tried: list[_Tried], least_accuracy: float, least_lead: float) -> _Tried | None:
    """Of the remedies that lead by `least_lead` standard errors and cannot be told from the best, the most accurate.

    Those that balance come first, since the final run finds its shift with far less noise.
    """

    def lead(score: Score, other: Score) -> float:
        return (score.value - other.value) / math.hypot(score.deviation, other.deviation, _RUN_SPREAD)

    scored = [(each, each.score) for each in tried if each.score and each.score.accuracy >= least_accuracy]
    better = [(each, score) for each, score in scored if lead(score, unchanged) > least_lead]
    if not better:
        return None
    best = max((score for _, score in better), key=lambda score: score.value)
    tied = [pair for pair in better if lead(best, pair[1]) < 2]
    return max(tied, key=lambda pair: ("balance" in pair[0].remedy.options, pair[1].accuracy))[0]


def _status(tried: _Tried, winner: _Tried | None, least_accuracy: float) -> str:
    if tried.score is None:
        return "failed"
    if tried is winner:
        return "chosen"
    return "finalist" if tried.score.accuracy >= least_accuracy else "costs too much accuracy"


def _described(tried: _Tried, status: str) -> Candidate:
    known = {"name": tried.remedy.name, "options": tried.remedy.options, "status": status}
    if tried.score is None:
        return Candidate.model_validate(known | {"reason": tried.error})
    figures = {"score": tried.score.value, "accuracy": tried.score.accuracy, "epsilon": tried.epsilon}
    return Candidate.model_validate(known | figures | {"lr_factor": 1.0})
