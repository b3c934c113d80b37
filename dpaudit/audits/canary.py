"""Is the claimed ε believable? One training run with canaries gives a lower bound on the true ε."""

from dataclasses import replace
from typing import Literal

import numpy as np

from dpaudit.audits.references import confidence
from dpaudit.audits.results import Check, Result
from dpaudit.audits.subject import Subject
from dpaudit.audits.train import starting_point
from dpaudit.config import Settings
from dpaudit.data.dataset import Rows, Source
from dpaudit.errors import InputError
from dpaudit.privacy.one_run import best_bound
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.canaries import gradient_canary_scores
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Trainer
from dpaudit.training.non_private import train_non_private
from dpaudit.training.run import compute_of, plan_run

CONFIDENCE = 0.95


class CanaryResult(Result):
    command: Literal["canary"] = "canary"
    epsilon_lower_bound: float
    confidence: float
    verdict: Literal["refuted", "not refuted", "no claim"]
    kind: Literal["gradient", "input"]
    canaries: int
    guesses: int
    right_guesses: int
    strategies: int  # The ways of guessing that were tried, and corrected for.


def audit_with_canaries(source: Source, settings: Settings) -> CanaryResult:
    if settings.has_users or settings.hidden_state or settings.init:
        raise InputError("canary audits one run of DP-SGD on records: leave out --user, --hidden-state and --init.")
    notes: list[str] = []
    start, compute, randomness = (
        starting_point(source, settings, notes),
        compute_of(settings),
        Randomness(settings.seed),
    )
    model, train, test = start.model.to(compute.device), start.dataset.train, start.dataset.test
    recipe, plan, privacy = plan_run(model, start.dataset, settings, notes)
    rng, is_gradient = randomness.generator(), settings.canary_kind == "gradient"
    count = settings.canaries or (10_000 if is_gradient else min(1000, len(test)))
    included = rng.random(count) < 0.5
    # The rate, steps and noise are those claimed. Only the divisor grows, by the canaries expected.
    plan = plan and plan.model_copy(update={"records": len(train) + count // 2})
    if is_gradient:
        if plan is None:
            raise InputError("Gradient canaries need a private recipe. With --no-privacy, pass --canary-kind input.")
        scores = gradient_canary_scores(model, train, included, recipe, plan, randomness, compute)
    else:
        if count > len(test):
            raise InputError(
                f"Input canaries are mislabelled test rows, of which there are {len(test):,}. Lower --canaries."
            )
        classes, canaries = len(start.dataset.layout.classes), test.take(rng.permutation(len(test))[:count])
        canaries = replace(canaries, y=(canaries.y + rng.integers(1, classes, count)) % classes)
        rows = Rows(np.concatenate([train.x, canaries.x[included]]), np.concatenate([train.y, canaries.y[included]]))
        inputs = Inputs(model, rows, compute.device)
        if plan:
            Trainer(model, inputs, recipe, plan, randomness, compute).run("Training with canaries")
        else:
            train_non_private(model, inputs, recipe, settings.seed, compute, "Training with canaries", Trainer)
        scores = confidence(model, canaries, compute.device)
    found = best_bound(scores, included, privacy.delta or settings.delta or 1e-5, 1 - CONFIDENCE)
    checks = []
    if privacy.epsilon is not None and found.epsilon > privacy.epsilon:
        checks = [Check(rule="claimed_epsilon", limit=privacy.epsilon, value=found.epsilon, ci=None, verdict="fail")]
    return CanaryResult(
        epsilon_lower_bound=found.epsilon,
        confidence=CONFIDENCE,
        verdict="no claim" if privacy.epsilon is None else "refuted" if checks else "not refuted",
        kind=settings.canary_kind,
        canaries=count,
        guesses=found.guesses,
        right_guesses=found.right,
        strategies=found.strategies,
        checks=checks,
        **Subject("trained for this audit", model, start.dataset, privacy, settings, recipe, notes).common(),
    )
