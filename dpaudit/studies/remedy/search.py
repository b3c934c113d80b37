"""Choosing a remedy on public data: every one briefly at three learning rates, and then the best in full."""

from dataclasses import dataclass, replace

import numpy as np

from dpaudit.audits.cause.measure import split_cost
from dpaudit.audits.cause.result import SliceCause
from dpaudit.audits.repair.result import Candidate
from dpaudit.errors import InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.privacy.ledger import Ledger
from dpaudit.runs import cache
from dpaudit.runs.executor import execute_cached
from dpaudit.stats import clearly_above
from dpaudit.studies.remedy.candidates import UNCHANGED, Remedy, remedies_for
from dpaudit.studies.remedy.scoring import Judge, values_of
from dpaudit.studies.remedy.spec import RemedySpec
from dpaudit.studies.remedy.trials import Ground, Trial, privacy_in, run_trial, usual_plan
from dpaudit.training.spec import TrainingSpec

_LR_FACTORS = (0.4, 1.0, 2.5)
_FINALISTS = 3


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

    winner: Attempt | None
    candidates: list[Candidate]
    cause: SliceCause | None
    validation_rows: int
    spent: Ledger = ()  # On the private rows.
    private_runs: int = 0


class Search:
    """Holds the validation rows, and every run made so far."""

    def __init__(self, ground: Ground, spec: RemedySpec) -> None:
        self.ground, self.spec, self.identity = ground, spec, ground.identity()
        rows = ground.dataset.train.take(ground.split()[1])
        self.blank = Examples(ground.dataset.layout.classes, rows.y, rows.groups, rows.y, users=rows.users)
        self.judge = Judge.of(spec.goal, self.blank, smooth=True)
        self.done: dict[str, cache.Entry] = {}

    def choose(self) -> Choice:
        """Run the whole search."""
        asked = self.spec.training
        (unchanged,) = self._attempts([(UNCHANGED, 1.0)], "Training the recipe as it is")
        if unchanged.values is None:
            raise InputError(str(unchanged.error))
        cause = None if self.spec.goal == "robustness" else self._cause()
        radius = self.ground.attack.radii[0] if self.ground.attack else 0.0
        plan = usual_plan(self.ground.start(asked), asked)
        counts = np.bincount(plan.rows.y, minlength=len(self.blank.classes))
        remedies = remedies_for(self.spec.goal, cause.culprit if cause else None, plan, asked, radius, counts)
        pairs = [(remedy, factor) for remedy in remedies for factor in _LR_FACTORS]
        short = self._attempts(pairs, "Trying each remedy briefly", is_short=True)
        finalists = self._attempts(self._best_of(short), "Training the best in full")
        least_accuracy = unchanged.accuracy - self.spec.max_accuracy_loss
        winner = self._winner(unchanged, finalists, least_accuracy)
        candidates = [_described(unchanged, "unchanged")]
        for remedy in remedies:
            candidates.append(_outcome(remedy, short, finalists, winner, least_accuracy))
        return Choice(winner, candidates, cause, len(self.blank))

    def _run(self, trials: list[Trial], title: str) -> list[cache.Entry]:
        keys = [trial.key(self.identity) for trial in trials]
        missing = {key: trial for key, trial in zip(keys, trials, strict=True) if key not in self.done}
        self.done |= zip(
            missing, execute_cached(run_trial, self.ground, missing, self.spec.executor, title), strict=True
        )
        return [self.done[key] for key in keys]

    def _attempts(self, pairs: list[tuple[Remedy, float]], title: str, is_short: bool = False) -> list[Attempt]:
        recipes = [remedy.applied_to(self.spec.training) for remedy, _ in pairs]
        trials = [Trial(asked, "private", pair[1], is_short) for asked, pair in zip(recipes, pairs, strict=True)]
        entries = self._run(trials, title)
        twins: list[cache.Entry] = [{} for _ in pairs]
        if self.spec.goal == "cost-gap":
            twins = self._run([_twin_of(asked) for asked in recipes], "Training twins")
        return [self._attempt(*pair, entry, twin) for pair, entry, twin in zip(pairs, entries, twins, strict=True)]

    def _attempt(self, remedy: Remedy, factor: float, entry: cache.Entry, twin: cache.Entry) -> Attempt:
        if "error" in entry or "error" in twin:
            return Attempt(remedy, factor, error=str((twin | entry)["error"]))
        label, privacy = self.blank.label, privacy_in(entry)
        assert privacy is not None
        correct = entry["prediction"] == label
        twin_correct = twin["prediction"] == label if twin else None
        survives = entry["attacked"] == label if "attacked" in entry else None
        values = values_of(self.spec.goal, correct, twin_correct, survives)
        return Attempt(remedy, factor, values, self.judge.score(values), float(correct.mean()), privacy.epsilon)

    def _cause(self) -> SliceCause | None:
        """Of the slice that the goal is about. One run of each arm is enough to pick what to try."""
        asked = self.spec.training
        trials = {"private": Trial(asked), "clipped": Trial(asked, "clipped"), "twin": _twin_of(asked)}
        entries = self._run(list(trials.values()), "Measuring the cause")
        if any("error" in entry for entry in entries):
            return None
        tables = {
            arm: replace(self.blank, prediction=entry["prediction"]) for arm, entry in zip(trials, entries, strict=True)
        }
        slices = [each for partition in self.judge.partitions for each in split_cost(tables, partition)]
        hits = np.concatenate([partition.count(tables["private"].correct) for partition in self.judge.partitions])
        counted = np.flatnonzero(self.judge.kept).tolist()
        if self.spec.goal == "cost-gap":
            return max((slices[index] for index in counted), key=lambda each: each.privacy_cost or 0)
        return slices[min(counted, key=lambda index: hits[index] / slices[index].n)]

    def _best_of(self, short: list[Attempt]) -> list[tuple[Remedy, float]]:
        """The finalists. Short runs are held to the accuracy of the unchanged recipe's short run."""
        usable = [each for each in short if each.values is not None]
        usual = next((each for each in usable if not each.remedy.options and each.lr_factor == 1), None)
        least = (usual.accuracy if usual else 0) - self.spec.max_accuracy_loss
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


def _twin_of(asked: TrainingSpec) -> Trial:
    return Trial(asked.with_recipe(clipping="flat", lr=None), "twin")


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
