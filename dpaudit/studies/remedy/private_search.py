"""Choosing a remedy within ε: a short, very noisy run of each recipe, judged by noisy counts of its mistakes.

Every run and every count goes into the final model's ledger, and that model is trained with what is left.
"""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np

from dpaudit import notices
from dpaudit.attacks.spec import AttackSpec
from dpaudit.audits.repair.result import Candidate
from dpaudit.data.splits import JUDGED, draws
from dpaudit.data.survey import unit_weights
from dpaudit.errors import InputError
from dpaudit.evaluation.predict import predict
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.gaussian import gaussian_epsilon
from dpaudit.privacy.ledger import Ledger
from dpaudit.privacy.looks import Allowance, Look
from dpaudit.privacy.randomness import keyed
from dpaudit.studies.remedy.candidates import TUNED, UNCHANGED, Remedy, remedies_for
from dpaudit.studies.remedy.noisy_scores import NoisySlices, Score
from dpaudit.studies.remedy.search import Attempt, Choice
from dpaudit.studies.remedy.spec import RemedySpec
from dpaudit.studies.remedy.trials import short_steps, usual_plan
from dpaudit.training.adversarial import Adversary
from dpaudit.training.balance import CLIPPED, LOOKS, balancing_shift, count_classes
from dpaudit.training.building import new_model
from dpaudit.training.centring import wanted_centring
from dpaudit.training.devices import find_device
from dpaudit.training.encoding.learning import encoded_by, learn_privately
from dpaudit.training.fit import fit
from dpaudit.training.inputs import Inputs
from dpaudit.training.plan import FitSpec, Tasks, budget_for, plan_fit, prepared, schedule_fit
from dpaudit.training.spec import TrainingSpec
from dpaudit.training.stages import Inheritance
from dpaudit.training.start import Start

# Of μ²: for each short run, for each balancing of one, and for all scores together.
_RUN_SHARE, _BALANCE_SHARE, _SCORES_SHARE = 0.04, 0.02, 0.05
_ATTACKED_UNITS, _ATTACK_STEPS = 1500, 10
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

    def __init__(self, start: Start, spec: RemedySpec, attack: AttackSpec | None) -> None:
        self.spec, self.attack, asked = spec, attack, spec.training
        self.rows, self.device = start.dataset.train, find_device(asked.compute.device)
        start = replace(start, model=copy.deepcopy(start.model))
        self.plan = usual_plan(start, asked)
        self.allowance = Allowance(
            budget_for(self.plan, asked).after(start.dataset.ledger),
            keyed(self.plan.keyed_seed(asked.seed), spec.goal, spec.data.group, spec.data.bin, attack),
        )
        if start.model.spec.preprocessing == "pending":
            model = learn_privately(start.model, self.rows, self.plan.mechanism.units, self.allowance, asked.seed)
            start = replace(start, model=model)
        self.start, self.weights = start, unit_weights(self.rows)
        self.counts = count_classes(self.rows.y, self.weights, len(start.dataset.layout.classes), self.allowance)
        self.runs: Ledger = ()
        self.trained: dict[str, tuple[FitSpec, float]] = {}

    def choose(self) -> Choice:
        """Run the whole search."""
        remedies = [UNCHANGED, *self._remedies()]
        slices = NoisySlices(self.rows, self.weights, self.counts, self.spec.data, self.allowance, not self.attack)
        histograms = slices.histograms + bool(self.attack)
        look = self.allowance.look("search: scores", _SCORES_SHARE, histograms, times=len(remedies))
        unchanged, *tried = (self._tried(remedy, slices, look) for remedy in remedies)
        if unchanged.score is None:
            raise InputError(str(unchanged.error))
        least_accuracy = unchanged.score.accuracy - self.spec.max_accuracy_loss
        winner = _winner(unchanged.score, tried, least_accuracy)
        candidates = [_described(unchanged, "unchanged")]
        candidates += [_described(each, _status(each, winner, least_accuracy)) for each in tried]
        chosen = Attempt(winner.remedy, 1.0) if winner else None
        return Choice(chosen, candidates, None, len(self.rows), self._ledger(), len(self.trained))

    def final(self, remedy: Remedy) -> tuple[Start, FitSpec]:
        """The start and plan of the model to keep. Its noise is set so that it and the search together cost ε."""
        asked = remedy.applied_to(self.spec.training)
        start = self._start_for(asked)
        start = replace(start, dataset=replace(start.dataset, ledger=self._ledger()))
        plan = plan_fit(start, asked.with_recipe(lr=None), self.counts)
        return start, self._at_its_rate(plan, asked, remedy)

    def _ledger(self) -> Ledger:
        return *self.start.dataset.ledger, *self.allowance.ledger, *self.runs

    def _remedies(self) -> list[Remedy]:
        asked = self.spec.training
        radius = self.attack.radii[0] if self.attack else 0.0
        found = remedies_for(self.spec.goal, None, self.plan, asked, radius, self.counts)
        if abs(math.log(self._rate_factor(asked))) < math.log(2):
            found.remove(TUNED)
        if self.counts.max() > _LOPSIDED * self.counts.min() and not (self.attack or asked.recipe.balance):
            found = [each for each in found if each == TUNED or {"balance", "class_weight"} & set(each.options)]
        return found

    def _rate_factor(self, asked: TrainingSpec) -> float:
        """The user's learning rate, as a multiple of the default. Under other noise, that multiple is kept."""
        if asked.recipe.lr is None or asked.code.optimizer:
            return 1.0
        with notices.ignored():
            usual = usual_plan(self._start_for(asked), asked.with_recipe(lr=None)).recipe.lr
        assert usual is not None
        return asked.recipe.lr / usual

    def _at_its_rate(self, plan: FitSpec, asked: TrainingSpec, remedy: Remedy) -> FitSpec:
        assert plan.recipe.lr is not None
        factor = 1.0 if remedy == TUNED else self._rate_factor(asked)
        return plan.with_recipe(lr=float(f"{factor * plan.recipe.lr:.3g}"))

    def _start_for(self, asked: TrainingSpec) -> Start:
        if asked.model == self.spec.training.model:
            return replace(self.start, model=copy.deepcopy(self.start.model))
        model = new_model(self.start.dataset, asked)
        if model.spec.preprocessing == "pending":
            model = encoded_by(model, self.start.model.spec.layout, asked.seed)
        return replace(self.start, model=model)

    def _tried(self, remedy: Remedy, slices: NoisySlices, look: Look) -> _Tried:
        asked = remedy.applied_to(self.spec.training)
        try:
            with notices.ignored():  # The final run gives the same warnings.
                plan, epsilon = self._short_run(asked, remedy)
        except InputError as error:
            return _Tried(remedy, error=str(error))
        plan.model.set_shift(None)
        if asked.recipe.balance:
            self._balance(plan)
        score = slices.score(~predict(plan.model, self.rows, self.device).correct, look)
        return _Tried(remedy, self._under_attack(plan.model, score, look) if self.attack else score, epsilon)

    def _short_run(self, asked: TrainingSpec, remedy: Remedy) -> tuple[FitSpec, float]:
        """Balance mostly shifts the logits after training, so it is tried on the run that lacks it."""
        start = self._start_for(asked)
        centring = wanted_centring(start, asked)
        plain = asked.with_recipe(balance=False)
        key = repr((plain.model, plain.recipe, remedy == TUNED))
        if key not in self.trained:
            budget = self.allowance.budget
            budget = replace(
                budget, epsilon=gaussian_epsilon(budget.mu * math.sqrt(_RUN_SHARE), budget.delta), spent=()
            )
            steps = short_steps(usual_plan(start, plain).recipe.steps)
            short = replace(plain, centring="always" if centring else "never")
            short = short.with_recipe(steps=steps, epochs=None, lr=None)
            target = replace(asked.target, epsilon=budget.epsilon, delta=budget.delta)
            plan = replace(schedule_fit(start, short), preprocessing=(), inherited=Inheritance())
            plan = prepared(plan, budget, keyed(asked.seed, "short run"), Tasks(False, centring is not None, None))
            plan = replace(plan, mechanism=plan.mechanism.with_noise(target, plan.model.spec, plan.preprocessing))
            plan = self._at_its_rate(plan, asked, remedy)
            # Entered first, since a run that fails has been seen too.
            for entry in (*plan.preprocessing, plan.mechanism.entry()):
                self.runs += (entry.replace(name=f"search: {entry.name}, {remedy.name}", is_preprocessing=True),)
            fit(plan, f"Trying {remedy.name}")
            self.trained[key] = plan, budget.epsilon
        return self.trained[key]

    def _balance(self, plan: FitSpec) -> None:
        look = self.allowance.look("search: class balance", _BALANCE_SHARE, times=LOOKS)
        shift = balancing_shift(plan.inputs().logits(), self.rows.y, self.weights, self.counts, look, CLIPPED)
        plan.model.set_shift(shift.tolist())

    def _under_attack(self, model: Classifier, score: Score, look: Look) -> Score:
        """The share of a sample that survives. Each row's own key says whether it is in the sample."""
        assert self.attack is not None
        keys = self.start.dataset.train_keys
        keys = np.arange(len(self.rows), dtype=np.uint64) if keys is None else keys
        share = (self.attack.rows or _ATTACKED_UNITS) / self.plan.mechanism.units
        sample = np.flatnonzero(draws(keys, self.spec.data.split_seed, JUDGED) < share)
        inputs = Inputs(model.eval(), self.rows.take(sample), self.device)
        # An audit's attack goes by each column's exact extremes. This one knows only what the model's file holds.
        inputs.perturb = Adversary(model, None, self.attack.radii[0], self.device, _ATTACK_STEPS)
        survives = inputs.logits().argmax(1) == inputs.rows.y if len(sample) else np.zeros(0, bool)
        broken, survived = look(np.bincount(survives, self.weights[sample], 2))
        total = max(broken + survived, look.deviation)
        return Score(float(np.clip(survived / total, 0, 1)), look.deviation / total, score.accuracy)


def _winner(unchanged: Score, tried: list[_Tried], least_accuracy: float) -> _Tried | None:
    """Of the remedies that beat the recipe and cannot be told from the best, the most accurate.

    Those that balance come first, since the final run finds its shift with far less noise.
    """

    def lead(score: Score, other: Score) -> float:
        return (score.value - other.value) / math.hypot(score.deviation, other.deviation, _RUN_SPREAD)

    scored = [(each, each.score) for each in tried if each.score and each.score.accuracy >= least_accuracy]
    better = [(each, score) for each, score in scored if lead(score, unchanged) > 1]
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
