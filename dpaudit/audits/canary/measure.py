"""Training once with canaries, and guessing which of them were included."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from torch import nn

from dpaudit.audits.canary.gradient import gradient_canary_scores
from dpaudit.audits.canary.mechanism import WithCanaries
from dpaudit.audits.canary.result import CanaryResult
from dpaudit.data.dataset import Dataset, Rows, Source
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError
from dpaudit.evaluation.predict import predict
from dpaudit.privacy.accounting import privacy_curve
from dpaudit.privacy.one_run import best_bound, guess
from dpaudit.privacy.one_run_curve import curve_of, mu_lower_bound, refutes
from dpaudit.privacy.randomness import Randomness
from dpaudit.results import Check
from dpaudit.subject.subject import Subject
from dpaudit.training.devices import find_device
from dpaudit.training.fit import fit
from dpaudit.training.mechanisms import MECHANISMS, PoissonRecords
from dpaudit.training.plan import FitSpec, plan_fit
from dpaudit.training.spec import TrainingSpec
from dpaudit.training.start import starting_point

CONFIDENCE = 0.95
_GRADIENT_CANARIES = 40_000  # With a quarter as many, halved noise at ε 8 often goes unnoticed.


@dataclass(frozen=True)
class CanarySpec:
    """The kind of canary, and how many."""

    kind: Literal["gradient", "input"] = "gradient"
    count: int | None = None


def audit_with_canaries(
    source: Source, data: DataSpec, asked: TrainingSpec, spec: CanarySpec, net: nn.Module | None = None
) -> CanaryResult:
    """A lower bound on the true ε of the recipe, beside the one that it claims. It trains a copy of any `net`."""
    if MECHANISMS[asked.mechanism] is not PoissonRecords:
        raise InputError("canary audits one run of DP-SGD on records: leave out --user and --hidden-state.")
    start = starting_point(source, data, asked, net)
    if start.inherited.spent:
        raise InputError(
            "The starting weights' own training counts towards ε here, and it had no canaries, so that ε cannot be "
            "tested. Start from fresh weights, or from ones trained on other rows."
        )
    plan = plan_fit(start, asked)
    privacy = plan.privacy()
    rng = Randomness(asked.seed).generator()
    if spec.kind == "gradient":
        included = rng.random(spec.count or _GRADIENT_CANARIES) < 0.5
        scores = gradient_canary_scores(plan, included)
    else:
        included = rng.random(spec.count or min(1000, len(start.dataset.test))) < 0.5
        scores = _input_canary_scores(plan, start.dataset, included, rng)
    found = best_bound(scores, included, privacy.delta or asked.target.delta or 1e-5, 1 - CONFIDENCE)
    tallies = guess(scores, included)
    risk = (1 - CONFIDENCE) / len(tallies)
    result = CanaryResult(
        mu_lower_bound=max(mu_lower_bound(len(included), *tally, risk) for tally in tallies),
        epsilon_lower_bound=found.epsilon,
        confidence=CONFIDENCE,
        verdict="no claim",
        kind=spec.kind,
        canaries=len(included),
        guesses=found.guesses,
        right_guesses=found.right,
        strategies=found.strategies,
        **Subject("trained for this audit", start.model, start.dataset, privacy, asked, plan.recipe).common(),
    )
    if privacy.epsilon is None or privacy.history is None or privacy.delta is None:
        return result
    curve = curve_of(privacy_curve(privacy.history, privacy.delta))
    result = result.replace(curve_refuted=any(refutes(curve, len(included), *tally, risk) for tally in tallies))
    # Both tests are thresholds on the same counts. Either refuting is the lower threshold's test, at the same risk.
    if found.epsilon <= privacy.epsilon and not result.curve_refuted:
        return result.replace(verdict="not refuted")
    failed = Check(rule="claimed_epsilon", limit=privacy.epsilon, value=found.epsilon, ci=None, verdict="fail")
    if found.epsilon <= privacy.epsilon:
        failed = failed.replace(reason="the guesses are better than the accountant's trade-off curve allows")
    return result.replace(verdict="refuted", checks=[failed])


def _input_canary_scores(plan: FitSpec, dataset: Dataset, included: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Canaries are mislabelled test rows, and a score is the final model's confidence in the wrong label."""
    train, test, count = dataset.train, dataset.test, len(included)
    if count > len(test):
        raise InputError(
            f"Input canaries are mislabelled test rows, of which there are {len(test):,}. Lower --canaries."
        )
    classes = len(dataset.layout.classes)
    canaries = test.take(rng.permutation(len(test))[:count])
    canaries = canaries.relabelled((canaries.y + rng.integers(1, classes, count)) % classes)
    rows = Rows(np.concatenate([train.x, canaries.x[included]]), np.concatenate([train.y, canaries.y[included]]))
    mechanism = WithCanaries(plan.recipe, plan.mechanism.units, plan.mechanism.noise, expected_canaries=count // 2)
    fit(replace(plan, rows=rows, mechanism=mechanism), "Training with canaries")
    return predict(plan.model, canaries, find_device(plan.compute.device)).confidence
