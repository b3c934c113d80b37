"""The one training loop: sample, sum the clipped gradients, add noise, step.

def loss(model, batch):
    x, y = batch
    return functional.cross_entropy(model(x), y, reduction="none")

loop = PrivateLoop(model, optimizer, dataset, loss, epsilon=3, epochs=2, batch_size=1024)
for step in loop:
    scheduler.step()
loop.privacy.epsilon
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from dpaudit import notices
from dpaudit.engine import transfers
from dpaudit.engine.arguments import check_options, check_parts, told_in_python
from dpaudit.engine.base import BatchedDataset, Loss, PlainEngine, attach_gradient, trainable_parameters
from dpaudit.engine.check import ENGINES, choose_chunk_for, choose_engine, has_batch_norm
from dpaudit.engine.chunks import relative_lengths
from dpaudit.engine.collated import Collated
from dpaudit.engine.devices import full_precision, keep_freed_memory, torch_seeded, with_weights_in_place
from dpaudit.engine.graphs import Replayer
from dpaudit.engine.guard import Guard, unwritten
from dpaudit.engine.loop_account import charge_loop, reserved_in
from dpaudit.engine.loop_state import Logbook, LoopPlan, saved_state
from dpaudit.engine.mechanism import (
    DEFAULT_CLIP,
    DPSGD,
    Workbench,
)
from dpaudit.engine.noise import noise_for
from dpaudit.engine.optimizer import FlatOptimizer
from dpaudit.engine.precision import checked_precision, choose_precision, in_precision
from dpaudit.engine.ranks import RankLeft, Ranks
from dpaudit.engine.shared_steps import SharedSteps
from dpaudit.errors import DivergedError, InputError
from dpaudit.notices import Notice
from dpaudit.privacy.ledger import Ledger
from dpaudit.privacy.randomness import Randomness, keyed
from dpaudit.privacy.statement import Privacy

_COMPARED_RECORDS = 2**16  # Between ranks. Fetching all of a large data set would take each as long as an epoch.


class Problem(NamedTuple):
    """What a loop minimises."""

    model: nn.Module
    dataset: BatchedDataset
    loss: Loss
    guarded: nn.Module | None = None  # A network that dpaudit did not write can begin to write to itself at any step.
    may_pad: bool = True  # Not if the loss is of a whole batch, as it can be without privacy, or if norms are watched.
    precision: str = "float32"  # Of the model's passes: float32 or bfloat16.


class PrivateLoop:
    """Trains `model` in place by DP-SGD. Iterating takes the steps, and yields the number of each after it is taken.

    `dataset` is anything with a length and an index. `collate` makes a batch of tensors from a list of its items, as
    for a DataLoader. `loss(model, batch)` returns one loss for each record. Neither may let the records of a batch
    meet. The caller never holds a batch or a gradient without noise, so cannot misuse one.

    Give `epsilon` or `sigma`, and `epochs` or `steps`. `records` says that the size of the data set is public;
    otherwise it is counted with noise, within ε. `resume` takes the `state_dict()` of an interrupted loop. `account`
    and the other options mean what they do for `train`.

    Under torchrun, or in a process group, every rank makes the same loop on the whole data set, and they share its
    steps. Afterwards, `accountant=loop` gives any audit the model's ε and recipe.
    """

    logbook: Logbook | None = None  # A loop that `fit` makes has none.
    shared: SharedSteps | None = None

    def __init__(
        self,
        model: nn.Module,
        optimizer: "torch.optim.Optimizer",
        dataset: Any,
        loss: Callable[[Any, Any], torch.Tensor],
        *,
        epsilon: float | None = None,
        sigma: float | None = None,
        delta: float | None = None,
        clip: float = DEFAULT_CLIP,
        epochs: float | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        records: int | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        seed: int | None = None,
        precision: str = "auto",
        engine: str = "auto",
        chunk_size: int | None = None,
        resume: Mapping[str, Any] | None = None,
        account: str | os.PathLike[str] | None = None,
    ) -> None:
        amounts = {"epsilon": epsilon, "sigma": sigma, "delta": delta, "clip": clip, "epochs": epochs}
        counts = {"steps": steps, "batch_size": batch_size, "records": records}
        ranks = Ranks.join()
        leads = ranks is None or ranks.leads
        with (
            ranks.leaving_on_error() if ranks else nullcontext(),
            told_in_python(shows_warnings=leads),
            ExitStack() as held,
        ):
            check_options(amounts, counts | {"chunk_size": chunk_size}, engine)
            check_parts(model, optimizer, loss)
            options = {name: float(value) for name, value in (amounts | counts).items() if value is not None}
            saved = saved_state(resume, model, options)
            steps_taken = saved.header.progress.steps if saved else 0
            if account is not None and leads:
                held.enter_context(reserved_in(os.fspath(account), options, is_resumed=bool(saved)))
            keep_freed_memory()
            device = trainable_parameters(model)[0].device
            data = Collated(dataset, collate, loss, device)
            precision = choose_precision(precision, model, device)
            if ranks:
                layers = [type(layer).__name__ for layer in model.modules()]
                ranks.require_same({"options": (options, seed), "step to resume at": steps_taken, "model": layers})
                ranks.require_same({"data": (len(data), data.digest(at_most=_COMPARED_RECORDS))})

            # A state can be resumed twice, so no seed may decide the noise that follows it.
            key = None
            if seed is not None and not saved and leads:
                # Two runs that shared their noise could be subtracted, so all of a run keys it.
                weights = [each.cpu().double().numpy() for each in model.state_dict().values()]
                key = keyed(seed, data.digest(), amounts, steps, batch_size, records, precision, optimizer, *weights)
            plan = None
            if leads:
                plan = LoopPlan.resumed(saved) if saved else LoopPlan.new(options, len(data), key)
            if ranks:
                plan = ranks.from_leader(plan)
                key = key if leads else keyed(seed, "rank", ranks.rank, steps_taken)  # Only dropout draws there.
            assert plan is not None

            problem = Problem(model, data, data.loss, guarded=model, precision=precision)
            ledger = Ledger(entries=plan.spent_before)
            self._start(problem, optimizer, plan.mechanism, ledger, Randomness(key), engine, chunk_size)
            self._caveats += plan.caveats
            try:
                with unwritten(model), full_precision():
                    data.require_collated_apart(model)
                if saved:
                    self.resume(steps_taken, attempt=0)
                if account is not None and leads:
                    charge_loop(self.privacy, steps_taken if saved else None, is_seeded=key is not None)
                if ranks:
                    self.share_with(ranks)
            except BaseException as error:
                self.close(error)
                raise
            self.logbook = Logbook(model, optimizer, options, saved)

    @classmethod
    def of(
        cls,
        problem: Problem,
        optimizer: FlatOptimizer,
        mechanism: DPSGD,
        ledger: Ledger,
        randomness: Randomness,
        engine: str = "auto",
        chunk_size: int | None = None,
    ) -> Self:
        """The loop of a run that is planned already, by any mechanism, with or without noise."""
        loop = cls.__new__(cls)
        loop._start(problem, optimizer, mechanism, ledger, randomness, engine, chunk_size)
        return loop

    def _start(
        self,
        problem: Problem,
        optimizer: "torch.optim.Optimizer | FlatOptimizer",
        mechanism: DPSGD,
        ledger: Ledger,
        randomness: Randomness,
        engine: str,
        chunk_size: int | None,
    ) -> None:
        problem = problem._replace(loss=with_weights_in_place(problem.loss, problem.model))
        self.problem, self.optimizer, self.mechanism, self.ledger = problem, optimizer, mechanism, ledger
        self.steps_taken, self._is_closed = 0, False
        self._caveats: list[Notice] = mechanism.caveats()
        self.guard = Guard(problem.guarded)
        with unwritten(problem.guarded), full_precision(), torch_seeded(0):
            self.engine_name, self.precision, self.bench = _workbench(
                problem, mechanism, randomness, engine, chunk_size
            )
        if isinstance(optimizer, FlatOptimizer):
            self.gradient, self.bench.masks = optimizer.gradient, optimizer.masks
        else:
            self.gradient = attach_gradient(problem.model)
        self._views = [(each, each.grad if each.requires_grad else None) for each in problem.model.parameters()]
        self.batches = mechanism.draw_batches(problem.dataset, randomness)
        # An audit may clip without noise. That run has no entry, and no ε.
        noise = mechanism.noise
        self._noise = ledger.steps(mechanism.entry(), noise, randomness) if noise and noise.multiplier else None
        self._noise_source = noise_for(self.gradient) if self._noise else None
        self._largest_weight: transfers.Pending | None = None
        if self.bench.usual_limit:
            sources = [problem.loss, self.bench.masks, *problem.model.modules()]
            self.bench.replayer = Replayer(self.bench.add, self._clear_sum, self.gradient, sources)

    def __len__(self) -> int:
        return self.mechanism.recipe.steps

    def __iter__(self) -> Iterator[int]:
        self._require_open()
        try:
            with torch_seeded(self.bench.randomness.torch_seed):
                while self.steps_taken < len(self):
                    with told_in_python(shows_warnings=True) if self.logbook else nullcontext():
                        self.step()
                    if self.steps_taken % 10 == 0 or self.steps_taken == len(self):
                        self.require_finite(may_lag=self.steps_taken < len(self))
                    yield self.steps_taken
        except RankLeft:
            if self.logbook is None:
                raise
            with told_in_python(shows_warnings=self.leads):
                notices.warn("rank-left", step=self.steps_taken, steps=len(self))
        except Exception as error:
            self.close(error)
            raise
        finally:
            self.close()

    @property
    def privacy(self) -> Privacy:
        """What the whole run spends. A run that is cut short is charged in full."""
        self.guard.require_unwritten()
        return self.mechanism.privacy(self.ledger.entries).limited_by(*self._caveats)

    @property
    def leads(self) -> bool:
        """Whether this process is alone or is rank 0. Only its optimizer has a state to save."""
        return self.shared is None or self.shared.ranks.leads

    def state_dict(self) -> dict[str, Any]:
        """What `resume=` and an audit's `accountant=` take. Save it with the model's state of the same step."""
        assert self.logbook is not None, "A run of `fit` is saved by its `Saver`."
        return self.logbook.state(self.mechanism, self.privacy).to_dict()

    def share_with(self, ranks: Ranks) -> None:
        """Share the remaining steps between these ranks, from where rank 0 stands. Every rank must call this."""
        # Otherwise a record's gradient would depend on its place in the batch, and so on the others.
        # One rank alone may have fallen back on float32, so it is the precision in use that counts.
        ranks.require_same({"precision": self.precision})
        self.steps_taken = ranks.from_leader(self.steps_taken)
        self.shared = SharedSteps(ranks, self.bench, self.gradient)
        self.batches = self.shared.shares(self.batches)

    def step(self) -> None:
        """Take one step. An empty batch is a step like any other: it gets noise, and it is accounted."""
        self._require_open()
        if self.steps_taken >= len(self):
            raise InputError(f"This loop has taken all {len(self):,} steps that its ε pays for.")
        try:
            self._undo_callers_changes()
            with full_precision():
                self.sum_gradients(next(self.batches))
                if self.shared:
                    self.shared.update(self._update if self.leads else self._step_idly)
                else:
                    self._update()
        except BaseException as error:
            self.close(error)  # The gradient may hold a sum without its noise.
            raise
        self.steps_taken += 1

    def _update(self) -> None:
        if self.logbook:
            self.logbook.note_step()
        self.add_noise()
        self.gradient /= self.mechanism.batch_size
        self.optimizer.step()

    def _step_idly(self) -> None:
        """Rank 0 sends the weights. Without gradients an optimizer does nothing, but its scheduler sees it step."""
        if self.logbook:
            self.logbook.note_step()
            self.problem.model.zero_grad()
            self.optimizer.step()

    def sum_gradients(self, sampled: Any) -> None:
        """Set `gradient` to the clipped sum of the sampled units, in smaller chunks if memory runs out."""
        bench, first_chunk = self.bench, self.bench.chunk
        with self.guard.watching():
            while True:
                self._clear_sum()  # A chunk that failed may have been added in part, so the whole sum starts again.
                try:
                    self.mechanism.add_gradients(bench, sampled)
                    break
                except torch.OutOfMemoryError:
                    if bench.chunk == 1 or bench.needs_pairs:
                        raise
                bench.halve_chunk()
        if bench.chunk < first_chunk:
            notices.warn("chunk-halved", chunk=bench.chunk)

    def add_noise(self) -> None:
        """Add the ledger's noise to that sum, and to whatever the clipping rule has counted."""
        if self._noise and self._noise_source:
            self._noise_source.add(self._noise)
        noised = self._noise.count if self._noise else torch.clone
        self.bench.clipping.end_step(noised, self.mechanism.batch_size, self.mechanism.recipe)

    def require_finite(self, may_lag: bool = False) -> None:
        """Raise if training has diverged. With `may_lag`, a GPU is not waited for: the last call's weights count."""
        if not may_lag or self.steps_taken % 100 == 0:
            self.guard.require_unwritten()
        weights = [each.data for each, view in self._views if view is not None]
        if isinstance(self.optimizer, FlatOptimizer):
            weights = [self.optimizer.weights]
        latest = transfers.Pending(torch.stack([each.abs().max() for each in weights]).max())
        largest = self._largest_weight if may_lag and transfers.has_queue(self.gradient.device) else latest
        self._largest_weight = latest
        if largest and not largest.value() < 1e12:
            raise DivergedError(
                f"Training diverged by step {self.steps_taken}: the weights are huge or not numbers. "
                f"Lower {'the learning rate' if self.logbook else '--lr'}, and look for NaN or huge inputs."
            )

    def resume(self, steps_taken: int, attempt: int) -> None:
        """Go on after so many steps, with draws that no other `attempt` at this run has had."""
        self.steps_taken = steps_taken
        self.bench.randomness.branch(attempt)
        if self._noise:
            self._noise.skip(steps_taken)

    def close(self, error: BaseException | None = None) -> None:
        """Remove the hooks and the last gradient, so that neither reaches an attack or a file.

        The loop ends on any other ranks too, with this `error` if there is one.
        """
        if not self._is_closed:
            self._is_closed = True
            self.bench.engine.close()
            if self.bench.replayer:
                self.bench.replayer.drop()
            self._clear_sum()
            self.problem.model.zero_grad()
            self.guard.close()
            if self.logbook:
                self.logbook.close()
            if self.shared:
                self.shared.ranks.leave(error)

    def _clear_sum(self) -> None:
        self.gradient.zero_()
        if self.bench.clipping.count is not None:
            self.bench.clipping.count.zero_()

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("This loop has ended. Another one would spend its own ε, on top of this one's.")

    def _undo_callers_changes(self) -> None:
        """Between steps the caller may evaluate the model, or drop its gradients as `zero_grad` does."""
        if not self.problem.model.training:
            self.problem.model.train()
        for parameter, view in self._views:
            if parameter.requires_grad != (view is not None):
                raise InputError("Which weights train has changed since the loop was made. Freeze them before that.")
            if parameter.grad is not view:  # The noise reaches only the flat gradient.
                parameter.grad = view


def _workbench(
    problem: Problem, mechanism: DPSGD, randomness: Randomness, wanted_engine: str, chunk_size: int | None
) -> tuple[str, str, Workbench]:
    """The engine's name, its precision and the tools for a step. This leaves the model in training mode."""
    model, loss, sample = problem.model, problem.loss, problem.dataset.check_sample()
    # A layer that sets itself from its first batch must see no real one.
    stand_ins = {name: torch.ones_like(each) for name, each in sample.items()}
    fitting_rows = choose_chunk_for(model.eval(), loss, stand_ins)
    model.train()
    if mechanism.noise is None:
        name = "plain"
    else:
        name = choose_engine(wanted_engine, model, loss, sample)
        if name != "fast":
            fitting_rows = choose_chunk_for(model, loss, stand_ins, holds_gradients=True)
    make_engine = ENGINES.get(name, PlainEngine)
    precision = checked_precision(problem.precision, make_engine, model, loss, sample)
    engine = make_engine(model, in_precision(loss, precision))
    engine.inspect(sample)

    chunk, size_multiple = chunk_size or max(1, fitting_rows // mechanism.recipe.views), 1
    needs_whole_batches = has_batch_norm(model)
    if needs_whole_batches:
        chunk = len(problem.dataset)
    elif problem.may_pad and any(isinstance(layer, nn.Conv1d | nn.Conv2d) for layer in model.modules()):
        # Convolutions are compiled for each new shape, so Poisson batches are padded to a few sizes.
        size_multiple = max(1, min(16, int(mechanism.batch_size) // 32, chunk // 4))
    device, usual_limit = trainable_parameters(model)[0].device, None
    lengths = None if needs_whole_batches else relative_lengths(problem.dataset)
    may_fix_size = problem.may_pad and not needs_whole_batches and lengths is None and name in ("fast", "plain")
    if may_fix_size and transfers.has_queue(device):
        usual_limit = mechanism.usual_limit
    return (
        name,
        precision,
        Workbench(
            dataset=problem.dataset,
            model=model,
            engine=engine,
            clipping=mechanism.clipping_rule(device),
            masks={},
            randomness=randomness,
            chunk=chunk,
            size_multiple=size_multiple,
            needs_pairs=needs_whole_batches,
            device=device,
            lengths=lengths,
            usual_limit=usual_limit,
        ),
    )
