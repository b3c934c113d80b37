"""The one way to train a model: `fit(plan_fit(start, config))`. It runs a `PrivateLoop` built from the plan."""

import copy
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from dpaudit import progress
from dpaudit.config.commands import SaveOptions
from dpaudit.data.survey import unit_weights
from dpaudit.engine.devices import full_precision, torch_seeded
from dpaudit.engine.guard import unwritten
from dpaudit.engine.loop import PrivateLoop, Problem
from dpaudit.engine.mechanism import Recipe
from dpaudit.engine.optimizer import FlatOptimizer, OwnOptimizer
from dpaudit.engine.ranks import Ranks
from dpaudit.errors import DivergedError, InputError, brief
from dpaudit.models.classifier import Classifier, plain_copy
from dpaudit.privacy.accounting import running_bound
from dpaudit.privacy.ledger import EXACT, Ledger, Query, history_of, left_for_noise
from dpaudit.privacy.randomness import Randomness
from dpaudit.tasks import task_of
from dpaudit.tasks.base import Level
from dpaudit.tasks.decisions import THRESHOLD, noisy_threshold
from dpaudit.training.calibration import (
    BALANCE,
    CLIPPED,
    CONFIDENCE,
    HONEST,
    LEVEL,
    balancing_shift,
    calibrate_labels,
    calibrate_model,
    count_classes,
)
from dpaudit.training.defaults import plain_learning_rate
from dpaudit.training.inputs import Adversary, Inputs, Perturbed
from dpaudit.training.plan import FitSpec, own_optimizer
from dpaudit.training.resume import digest_of, open_saver

Observer = Callable[[PrivateLoop], None]  # Called after each step.

# Of the search for a learning rate.
_RUNG = math.sqrt(10)
_PROBE_STEPS = 60
_AVERAGE = 0.99
_JUDGED_SHARE, _LEAST_ROWS, _CLEAR_GAIN = 0.2, 100, 0.02


@dataclass(frozen=True)
class Fitted:
    """How a run went. Its weights are in the spec's model."""

    recipe: Recipe  # With the learning rate that was used.
    seconds: float
    engine: str
    was_seeded: bool = False  # Some attempt at this run, perhaps an interrupted one, had a seed.


def fit(
    spec: FitSpec,
    title: str = "Training",
    saving: SaveOptions | None = None,
    watch: Observer | None = None,
    ranks: Ranks | None = None,
    on_start: Observer | None = None,
) -> Fitted:
    """Train `spec.model` in place, by any mechanism.

    With `saving`, a private run saves itself now and then, so that it can be resumed. `watch` sees every step.
    The other `ranks` of a private run are in `help_to_train`, and this is rank 0.
    `on_start` is called once every check has passed, before the first step. An account is charged there.
    """
    saving = saving or SaveOptions()
    is_resumable = spec.mechanism.noise is not None and spec.mechanism.may_be_saved_midway
    if saving.resume and not is_resumable:
        raise InputError("--resume applies neither to --no-privacy nor to --hidden-state. Leave it out.")
    spec.model.set_shift(None)  # An earlier run's would not fit the new weights.
    inputs = spec.inputs()
    if spec.code.trainer and spec.mechanism.noise is None:
        everything = inputs.batch(np.arange(len(inputs)))
        with torch_seeded(Randomness(spec.seed).torch_seed):
            _train_by_function(spec.code.trainer, spec.model, everything["x"], _for_trainer(everything["y"]))
        return Fitted(spec.recipe.replace(lr=None), 0.0, "own")
    queries: dict[str, Query] = {}
    if spec.recipe.lr is None:
        fitted = _fit_with_best_rate(spec, inputs, title)
    else:
        if ranks:
            ranks.from_leader((spec.model.spec, spec.mechanism))
        loop = loop_for(spec, inputs, ranks)
        saver = open_saver(loop, spec, saving) if is_resumable else None
        if on_start:
            on_start(loop)
        if ranks:
            loop.share_with(ranks)
        # The trained weights would be no key for an unbroken run: their last digits depend on the number of ranks.
        first_seed = spec.noise_seed() if spec.reserved and not loop.steps_taken else None
        seconds = _run(loop, spec, title, [observer for observer in (saver, watch) if observer])
        fitted = Fitted(spec.recipe, seconds, loop.engine_name, was_seeded=bool(saver and saver.seeded))
        if spec.reserved:
            queries = loop.ledger.claim_reserved(first_seed or spec.noise_seed())
    spec.mechanism.finish(inputs)
    if not task_of(spec.model.spec.layout).has_classes:
        _correct_level(spec, inputs, queries)
    elif LEVEL in queries or spec.recipe.balance:
        _adjust_outputs(spec, inputs, queries)
    if spec.top_share:
        _find_threshold(spec, inputs, spec.top_share, queries)
    return fitted


def loop_for(spec: FitSpec, inputs: Inputs, ranks: Ranks | None = None) -> PrivateLoop:
    """The loop that trains the plan's model on these inputs. With `ranks`, all take rank 0's first weights."""
    if ranks:
        ranks.require_same({"data": digest_of(spec.rows)})
        ranks.copy_model(spec.model.net)
    recipe, model = spec.recipe, spec.model.eval()
    adversary = Adversary(model, recipe.adversarial, inputs.device) if recipe.adversarial else None
    if adversary or recipe.augment:
        inputs = Perturbed(inputs, adversary, recipe.augment, recipe.views)
    is_known = model.spec.is_builtin and not (model.spec.backbone or model.spec.pretrained)
    guarded = None if is_known or spec.mechanism.noise is None else model.net
    may_pad = spec.code.loss is None or spec.keeps_rows_apart
    problem = Problem(model.trainable(), inputs, spec.loss(), guarded, may_pad, precision=spec.precision)
    problem = spec.mechanism.adapt_problem(problem)
    optimizer = _optimizer_for(spec, problem.model)
    ledger = Ledger(entries=spec.spent_before, reserved=spec.reserved)
    # A later stage must not repeat an earlier one's noise, even from the same seed.
    randomness = Randomness(spec.noise_seed(), spec.inherited.steps)
    runtime = spec.runtime
    loop = PrivateLoop.of(problem, optimizer, spec.mechanism, ledger, randomness, runtime.engine, runtime.chunk_size)
    if adversary:
        adversary.progress = lambda: (loop.steps_taken + 1) / recipe.steps
        adversary.paused = loop.bench.engine.paused
    if not isinstance(inputs, Perturbed):
        with unwritten(guarded):
            inputs.warm()
    return loop


def _optimizer_for(spec: FitSpec, network: nn.Module) -> FlatOptimizer:
    if spec.code.optimizer:
        return OwnOptimizer(network, spec.recipe, functools.partial(own_optimizer, spec.code.optimizer))
    return FlatOptimizer(network, spec.recipe)


def _run(loop: PrivateLoop, spec: FitSpec, title: str, observers: Sequence[Observer] = ()) -> float:
    """Take the steps that remain, and return the seconds that took."""
    assert isinstance(loop.optimizer, FlatOptimizer)
    status, start = _status(loop, spec), time.perf_counter()
    try:
        with full_precision(), progress.task(title, len(loop)) as update:
            for step in loop:
                if step % 10 == 0 or len(loop) < 100 or spec.model.spec.pretrained:
                    update(step, status(step))
                for observer in observers:
                    observer(loop)
        loop.optimizer.finish()
    finally:
        loop.close()
        loop.optimizer.release()
        spec.model.eval()
    return time.perf_counter() - start


def _status(loop: PrivateLoop, spec: FitSpec) -> Callable[[int], str]:
    """From a step to its number and the ε spent so far, where anyone is watching and iterates may be seen."""
    noise, entries = spec.mechanism.noise, loop.ledger.entries
    if not (noise and noise.multiplier and spec.mechanism.may_be_saved_midway and progress.is_watched()):
        return lambda step: f"step {step:,} of {len(loop):,}"
    bound = running_bound(history_of(entries), left_for_noise(entries, noise.delta)[0])
    return lambda step: f"step {step:,} of {len(loop):,}, ε ≤ {bound(step):.2f}"


def _find_threshold(spec: FitSpec, inputs: Inputs, share: float, queries: dict[str, Query]) -> None:
    """A private run that has reserved no query for it, as in a search, keeps the threshold that it has."""
    noise, decision = spec.mechanism.noise, spec.model.spec.layout.decision
    query = queries.get(THRESHOLD) if noise and noise.multiplier else EXACT
    if query and decision:
        probabilities = special.softmax(inputs.logits(), axis=1)[:, decision.positive]
        threshold = noisy_threshold(probabilities, unit_weights(inputs.rows), share, query)
        spec.model.set_decision(decision.replace(threshold=float(f"{threshold:.6g}")))


def _correct_level(spec: FitSpec, inputs: Inputs, queries: dict[str, Query]) -> None:
    """Shift the outputs, so that the mean prediction is the mean label. A run without noise does so exactly."""
    model, noise, layout = spec.model, spec.mechanism.noise, spec.model.spec.layout
    task = task_of(layout)
    is_exact = spec.calibration is not None and not (noise and noise.multiplier)
    if CONFIDENCE in queries:
        calibrate_labels(model, inputs.logits(), inputs.rows.y, unit_weights(inputs.rows), queries[CONFIDENCE])
    if query := queries.get(task.level_entry, EXACT if is_exact else None):
        outputs = inputs.logits(raw=True)

        def predicted(shift: np.ndarray) -> np.ndarray:
            shifted = torch.from_numpy(outputs + shift)
            return (model.as_amounts(shifted) if model.as_amounts else shifted).numpy()

        rows = Level(predicted, inputs.rows.y, unit_weights(inputs.rows), spec.mechanism.units, model.spec.raw_amounts)
        model.set_shift(task.level_shift(rows, query, layout).tolist())


def _adjust_outputs(spec: FitSpec, inputs: Inputs, queries: dict[str, Query]) -> None:
    """Calibrate and balance the trained model, by the queries that were reserved. A twin balances exactly."""
    labels, weights, logits = inputs.rows.y, unit_weights(inputs.rows), inputs.logits()
    if LEVEL in queries:
        logits = calibrate_model(spec.model, logits, labels, weights, queries)
    if spec.recipe.balance:
        counts = spec.class_counts
        counts = count_classes(labels, weights, logits.shape[1], None) if counts is None else counts
        usual = HONEST if LEVEL in queries else CLIPPED if spec.mechanism.noise else (HONEST[0], CLIPPED[1])
        shift = balancing_shift(logits, labels, weights, counts, queries.get(BALANCE, EXACT), usual)
        spec.model.set_shift(shift.tolist())


def _for_trainer(y: Tensor) -> Tensor:
    return y.float() if y.is_floating_point() else y


def _train_by_function(trainer: Any, model: Classifier, x: Tensor, y: Tensor) -> None:
    """Call `trainer(network, x, y)` on prepared records. It trains the network in place, or returns another."""
    arguments = model.caller.arguments(x)
    try:
        with torch.enable_grad():
            returned = trainer(model.net.train(), arguments[0] if len(arguments) == 1 else tuple(arguments), y)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"`trainer(model, x, y)` failed with {type(error).__name__}: {brief(error)}.") from error
    if isinstance(returned, nn.Module) and returned is not model.net:
        model.net.load_state_dict(plain_copy(returned).state_dict())
    model.eval().zero_grad()


def _fit_with_best_rate(spec: FitSpec, inputs: Inputs, title: str) -> Fitted:
    """Unclipped gradients need a learning rate of their own, so a run without privacy searches for one."""
    assert spec.mechanism.noise is None, "A search reads the rows without noise."
    model = spec.model
    first_weights = copy.deepcopy(model.net.state_dict())
    model.eval()
    first_loss = _loss(spec, inputs)
    lr = plain_learning_rate(spec.recipe, model.spec) or _search(spec, inputs)
    for _ in range(3):
        # Averaging removes the jitter of a high rate, which would show up as a false cost to some class.
        attempt = spec.with_recipe(lr=float(f"{lr:.2g}"), average=spec.recipe.average or _AVERAGE)
        model.net.load_state_dict(first_weights)
        try:
            seconds = _run(loop_for(attempt, inputs), attempt, title)
            if _loss(spec, inputs) <= first_loss + 0.01 * abs(first_loss):
                return Fitted(attempt.recipe, seconds, "plain")
        except DivergedError:
            pass
        lr /= _RUNG
    raise DivergedError("Training without privacy diverged at every learning rate tried. Set --lr or --twin-lr.")


def _search(spec: FitSpec, inputs: Inputs) -> float:
    """Climb a ladder of rates, by the loss after a short run. No test row is looked at."""
    recipe = spec.recipe
    first_weights = copy.deepcopy(spec.model.net.state_dict())
    first_rate = 0.003 if recipe.is_adam else 0.3 * (1 - recipe.momentum)
    short = replace(spec, seed=0).with_recipe(
        steps=min(recipe.steps, _PROBE_STEPS), batch_size=min(recipe.batch_size, 128), average=_AVERAGE
    )

    fitted, judged = _fitted_and_judged(spec, inputs)
    accuracies: dict[int, float] = {}

    @functools.cache
    def loss_at(rung: int) -> float:
        spec.model.net.load_state_dict(first_weights)
        try:
            with progress.listen(None):
                probe = short.with_recipe(lr=first_rate * _RUNG**rung)
                _run(loop_for(probe, fitted), probe, "Trying a learning rate")
        except DivergedError:
            return math.inf
        if judged is not inputs:
            accuracies[rung] = float((judged.logits().argmax(1) == judged.rows.y).mean())
        return _loss(spec, judged)

    best = 0
    while best < 5 and loss_at(best + 1) < loss_at(best):
        best += 1
    while -10 < best <= 0 and (loss_at(best - 1) < loss_at(best) or loss_at(best) == math.inf):
        best -= 1
    # Growing surer lowers the loss even while a network forgets.
    while (
        accuracies
        and best > -10
        and loss_at(best - 1) < math.inf
        and accuracies[best - 1] > accuracies.get(best, 0) + _CLEAR_GAIN
    ):
        best -= 1
    return first_rate * _RUNG**best


def _fitted_and_judged(spec: FitSpec, inputs: Inputs) -> tuple[Inputs, Inputs]:
    """Given weights are judged on rows that the short run left out, since a high rate fits rows by forgetting."""
    has_class_labels = np.issubdtype(inputs.rows.y.dtype, np.integer)
    if spec.public_weights is None or len(inputs) < _LEAST_ROWS or not has_class_labels:
        return inputs, inputs
    is_judged = np.random.default_rng(0).random(len(inputs)) < _JUDGED_SHARE
    fitted, judged = (inputs.rows.take(np.flatnonzero(each)) for each in (~is_judged, is_judged))
    return Inputs(inputs.model, fitted, inputs.device), Inputs(inputs.model, judged, inputs.device)


@torch.no_grad()
def _loss(spec: FitSpec, inputs: Inputs) -> float:
    """The mean loss on up to 2,000 of the rows."""
    rows = np.unique(np.linspace(0, len(inputs) - 1, 2000).astype(int))
    network = inputs.model.trainable().eval()
    total, loss = 0.0, spec.loss()
    chunks = (
        inputs.chunks(network, rows)
        if inputs.model.spec.pretrained
        else np.array_split(rows, math.ceil(len(rows) / 200))
    )
    for chunk in chunks:
        total += loss(network, inputs.batch(chunk)).sum().item()
    return total / len(rows) if math.isfinite(total) else math.inf
