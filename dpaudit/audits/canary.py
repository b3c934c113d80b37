"""`canary`: training once with canaries, and guessing which of them were included."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.audits.secret_canaries import Memorisation, calibrated_scores, make_secrets, memorisation, recall
from dpaudit.config.commands import CanaryOptions
from dpaudit.config.run import RunConfig
from dpaudit.data.dataset import Dataset, Rows, Source
from dpaudit.data.names import Column
from dpaudit.disk import blocks_of, stacked
from dpaudit.engine.base import Batch, BatchedDataset, count_rows
from dpaudit.engine.chunks import split_evenly
from dpaudit.engine.devices import find_device
from dpaudit.engine.loop import PrivateLoop, Problem
from dpaudit.engine.mechanism import Workbench
from dpaudit.engine.transfers import to_device
from dpaudit.errors import InputError
from dpaudit.evaluation.predict import Network, predict
from dpaudit.evaluation.subject import Subject
from dpaudit.privacy.accounting import privacy_curve
from dpaudit.privacy.randomness import Randomness
from dpaudit.privacy.risk import best_bound, curve_of, mu_lower_bound, refutes, tally_guesses
from dpaudit.privacy.statement import USUAL_DELTA
from dpaudit.results import Check, Result
from dpaudit.tasks import task_of
from dpaudit.training.fit import fit
from dpaudit.training.mechanisms import MECHANISMS
from dpaudit.training.mechanisms.base import PoissonRecords, PoissonUsers
from dpaudit.training.plan import FitSpec, plan_fit
from dpaudit.training.start import starting_point

_TITLE = "Training with canaries"
_CONFIDENCE = 0.95
_GRADIENT_CANARIES = 40_000  # With a quarter as many, halved noise at ε 8 often goes unnoticed.
_SECRETS = 500  # Enough for a rate at 1% false positives. They share the little that an adapter can hold.
_GRADIENT_NORM = 1000  # A gradient canary's, in clip norms.


class CanaryResult(Result):
    """The answer of `canary`."""

    command: Literal["canary"] = "canary"
    epsilon_lower_bound: float
    mu_lower_bound: float | None = None  # If the mechanism is taken as Gaussian. It is no bound on ε.
    curve_refuted: bool | None = None  # Whether the guesses beat the accountant's whole trade-off curve.
    confidence: float
    verdict: Literal["refuted", "not refuted", "no claim"]
    kind: Literal["gradient", "input"]
    canaries: int
    guesses: int
    right_guesses: int
    strategies: int  # The ways of guessing that were tried, and corrected for.
    secrets: Memorisation | None = None  # For a language model's input canaries.


def audit_with_canaries(
    source: Source, config: RunConfig, options: CanaryOptions, net: nn.Module | None = None
) -> CanaryResult:
    """A lower bound on the true ε of the recipe, beside the one that it claims. It trains a copy of any `net`."""
    is_language_model = not task_of(config.data).has_label
    kind = options.canary_kind or ("input" if is_language_model else "gradient")
    plants_secrets = is_language_model and kind == "input"
    if MECHANISMS[config.mechanism] not in (PoissonRecords, PoissonUsers if plants_secrets else None):
        raise InputError(
            "canary audits one run of DP-SGD on records: leave out --user and --hidden-state. "
            "Only a language model's secrets can be planted as users."
        )
    start = starting_point(source, config, net)
    if start.inherited.spent:
        raise InputError(
            "The starting weights' own training counts towards ε here, and it had no canaries, so that ε cannot be "
            "tested. Start from fresh weights, or from ones trained on other rows."
        )
    plan = plan_fit(start, config)
    privacy = plan.privacy()
    rng = Randomness(config.seed).generator()
    if plants_secrets:
        secrets = make_secrets(plan.model, options.canaries or _SECRETS, rng)
        included = rng.random(len(secrets.texts)) < 0.5
        device = find_device(plan.runtime.device)
        before = recall(plan.model, secrets, device)
        _fit_with_canaries(plan, secrets.rows(), included)
        after = recall(plan.model, secrets, device)
        scores = calibrated_scores(secrets, before, after)
    elif kind == "gradient":
        included = rng.random(options.canaries or _GRADIENT_CANARIES) < 0.5
        scores = _gradient_canary_scores(plan, included)
    else:
        included = rng.random(options.canaries or min(1000, len(start.dataset.test))) < 0.5
        scores = _input_canary_scores(plan, start.dataset, included, rng)
    found = best_bound(scores, included, privacy.delta or config.privacy.delta or USUAL_DELTA, 1 - _CONFIDENCE)
    tallies = tally_guesses(scores, included)
    significance = (1 - _CONFIDENCE) / len(tallies)
    result = CanaryResult(
        mu_lower_bound=max(mu_lower_bound(len(included), *tally, significance) for tally in tallies),
        epsilon_lower_bound=found.epsilon,
        confidence=_CONFIDENCE,
        verdict="no claim",
        kind=kind,
        canaries=len(included),
        guesses=found.guesses,
        right_guesses=found.right,
        strategies=found.strategies,
        **Subject(
            "trained for this audit", Network.on(start.model, config), start.dataset, privacy, config, plan.recipe
        ).common(),
    )
    if plants_secrets:
        result = result.replace(secrets=memorisation(scores, after, included, found.epsilon))
    if privacy.epsilon is None or privacy.history is None or privacy.delta is None:
        return result
    curve = curve_of(privacy_curve(privacy.history, privacy.delta))
    result = result.replace(curve_refuted=any(refutes(curve, len(included), *tally, significance) for tally in tallies))
    # Both tests are thresholds on the same counts. Either refuting is the lower threshold's test, at the same level.
    if found.epsilon <= privacy.epsilon and not result.curve_refuted:
        return result.replace(verdict="not refuted")
    failed = Check(rule="claimed_epsilon", limit=privacy.epsilon, value=found.epsilon, ci=None, verdict="fail")
    if found.epsilon <= privacy.epsilon:
        failed = failed.replace(reason="the guesses are better than the accountant's trade-off curve allows")
    return result.replace(verdict="refuted", checks=[failed])


def _input_canary_scores(plan: FitSpec, dataset: Dataset, included: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Canaries are mislabelled test rows, and a score is the final model's confidence in the wrong label."""
    test, count = dataset.test, len(included)
    if count > len(test):
        raise InputError(
            f"Input canaries are mislabelled test rows, of which there are {len(test):,}. Lower --canaries."
        )
    classes = len(dataset.layout.classes)
    canaries = test.take(rng.permutation(len(test))[:count])
    canaries = canaries.relabelled((canaries.y + rng.integers(1, classes, count)) % classes)
    _fit_with_canaries(plan, canaries, included)
    return predict(plan.model, canaries, find_device(plan.runtime.device)).confidence


def _fit_with_canaries(plan: FitSpec, canaries: Rows, included: np.ndarray) -> None:
    """Train on the plan's rows and the canaries that are included. Each is one unit: a record, or a user of its own."""
    train, planted = plan.rows, canaries.take(np.flatnonzero(included))
    x = stacked(itertools.chain(blocks_of(train.x), blocks_of(planted.x)), len(train) + len(planted))
    rows = Rows(x, np.concatenate([train.y, planted.y]))
    with_canaries = _WithCanaries
    if train.users is not None and isinstance(plan.mechanism, PoissonUsers):
        # By code, since a real user could have any name.
        codes = np.concatenate([train.users.codes, len(train.users.names) + np.arange(len(planted))])
        rows = replace(rows, users=Column(codes, (*train.users.names, *["canary"] * len(planted))))
        with_canaries = _UsersWithCanaries
    mechanism = with_canaries(plan.recipe, plan.mechanism.units, plan.mechanism.noise, len(included) // 2)
    fit(replace(plan, rows=rows, mechanism=mechanism), _TITLE, on_start=lambda _: plan.charge("study"))


@dataclass(frozen=True)
class _WithCanaries(PoissonRecords):
    """The rate, steps and noise are those claimed. Only the divisor grows, by the canaries expected."""

    expected_canaries: int = 0

    @property
    def batch_size(self) -> float:
        return self.sample_rate * (self.units + self.expected_canaries)


class _UsersWithCanaries(PoissonUsers, _WithCanaries):
    """The same, by user."""


class _Probed(nn.Module):
    """The network, beside one weight for each canary."""

    def __init__(self, network: nn.Module, count: int) -> None:
        super().__init__()
        self.probe = nn.Embedding(count, 1).to(next(network.parameters()))
        nn.init.zeros_(self.probe.weight)
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)


class _WithCanaryRows:
    """The real rows, followed by the canaries that were included. "canary" is each row's, or -1 for a real one."""

    def __init__(self, real: BatchedDataset, included: np.ndarray) -> None:
        self._real = real
        self._canary_of = np.concatenate([np.full(len(real), -1), np.flatnonzero(included)])
        if (lengths := getattr(real, "lengths", None)) is not None:
            self.lengths = np.concatenate([lengths, np.zeros(included.sum())])

    def __len__(self) -> int:
        return len(self._canary_of)

    def canaries_at(self, indices: np.ndarray) -> np.ndarray:
        return self._canary_of[indices]

    def batch(self, indices: np.ndarray) -> Batch:
        canaries = self.canaries_at(indices)
        batch = self._real.batch(np.where(canaries < 0, indices, 0))
        views = count_rows(batch) // len(indices)
        return batch | {"canary": to_device(canaries.repeat(views), batch["x"].device)}

    def check_sample(self) -> Batch:
        batch = self._real.check_sample()
        return batch | {"canary": torch.full((count_rows(batch),), -1, device=batch["x"].device)}


@dataclass(frozen=True)
class _WithGradientCanaries(_WithCanaries):
    included: np.ndarray = field(kw_only=True)
    # In chunks of their own, canaries skip the network. A transformer would spend nearly all its time on them.
    are_apart: bool = field(kw_only=True)

    def add_gradients(self, bench: Workbench, sampled: np.ndarray) -> None:
        if not self.are_apart:
            return super().add_gradients(bench, sampled)
        assert isinstance(bench.dataset, _WithCanaryRows)
        canaries = bench.dataset.canaries_at(sampled)
        super().add_gradients(bench, sampled[canaries < 0])
        for chunk, _ in split_evenly(canaries[canaries >= 0], bench.chunk):
            bench.add({"canary": to_device(chunk, bench.device)}, None)

    def adapt_problem(self, problem: Problem) -> Problem:
        assert self.noise is not None
        length = _GRADIENT_NORM * self.noise.clip

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            """A canary's is linear in its weight, so its gradient stays the same however that moves."""
            canaries = batch["canary"]
            of_canaries = length * model.get_submodule("probe")(canaries.clamp_min(0))[:, 0]
            return torch.where(canaries >= 0, of_canaries, problem.loss(model, batch)) if "x" in batch else of_canaries

        model, dataset = _Probed(problem.model, len(self.included)), _WithCanaryRows(problem.dataset, self.included)
        return problem._replace(model=model, dataset=dataset, loss=loss)


def _gradient_canary_scores(plan: FitSpec, included: np.ndarray) -> np.ndarray:
    """Train, watching every noised step. Each score is the log-likelihood ratio of being included.

    A canary's whole gradient falls on one extra weight. It passes through the real sampler, engine, clipping rule and
    noise, and is far longer than the clip norm, so correct clipping brings it to exactly that norm.
    """
    noise = plan.mechanism.noise
    if noise is None:
        raise InputError("Gradient canaries need a private recipe. With --no-privacy, pass --canary-kind input.")
    recipe = plan.recipe.replace(balance=False)  # It comes after the last step, where these canaries see nothing.
    are_apart = plan.model.spec.pretrained is not None
    mechanism = _WithGradientCanaries(
        recipe, plan.mechanism.units, noise, len(included) // 2, included=included, are_apart=are_apart
    )
    rate, scores = mechanism.sample_rate, np.zeros(len(included))

    def watch(loop: PrivateLoop) -> None:
        gradient = loop.problem.model.get_parameter("probe.weight").grad
        assert gradient is not None
        seen = gradient[:, 0].cpu().double().numpy() * mechanism.batch_size / noise.clip
        if_sampled = np.log(rate) + (2 * seen - 1) / (2 * noise.multiplier**2)
        scores[:] += if_sampled if rate == 1 else np.logaddexp(np.log1p(-rate), if_sampled)

    # Without their entries, nothing is calibrated after the last step either.
    steps_alone = replace(plan, mechanism=mechanism, preprocessing=(), reserved=())
    fit(steps_alone, _TITLE, watch=watch, on_start=lambda _: plan.charge("study"))
    return scores
