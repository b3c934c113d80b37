"""Following a script from step to step, through its draws, its models, its gradients and its optimizers.

A step ends when a batch is drawn after the weights have moved. Weights that no module holds show only when their
gradient is taken, so there it ends at the first gradient after the draw.
"""

from __future__ import annotations

import inspect
import sys
import traceback
from dataclasses import dataclass, field
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from . import patching
from .patching import patch
from .steps import Draw, Gate, Move, Plan, Source, Step
from .tensors import Rows, by_row, is_in_transform, leaves, restore_latents, rows_of, unseen, unwrapped
from .weights import Weights, any_differ, graph_leaves
from .whole import WholeData

_FOLLOWED_MODELS = 4  # For their moves. A script may make a new one for each user.
_KEPT_OUTPUTS = 8
_LOOSE = -1  # In the place of a model's number.


@dataclass
class _Trained:
    """A model that takes gradients. Two of its weights stand for all, since they are compared at every gradient."""

    serial: int
    sentinels: list[tuple[Tensor, Tensor]]
    normals: int  # How many normal draws the script had made when it last moved.
    normals_at_gradient: int = 0  # And when it took its first gradient after that.
    rows: list[int] = field(default_factory=list)


class Watcher:
    """`on_step` gets each step that has ended. `on_move` is called when weights have moved within a step.

    `on_start` is called before the script's first gradient.
    """

    def __init__(
        self, on_step: Callable[[Step], None], on_move: Callable[[], None], on_start: Callable[[], None]
    ) -> None:
        self.on_step, self.on_move, self.on_start = on_step, on_move, on_start
        self.weights, self.whole, self.step = Weights(), WholeData(), Step()
        self.source: Source | None = None
        self.population = 0  # Of the source's last draw.
        self.knows_steps = False  # Whether `source` has been chosen. It is None if no draw of batches was found.
        self.plan: Plan | None = None  # In a replay.
        self.index = 0  # Of the replay's step.
        self.is_in_model = self.is_in_gradient = self.is_busy = False
        self.has_drawn = self.has_begun = self.has_gradients = self.has_model = self.have_loose_moved = False
        self.uses_closure = self.has_stepped_privately = False
        self.normals = self.loose_normals = 0  # Normal draws so far, and when the loose weights last moved.
        self.trained: dict[nn.Module, _Trained] = {}
        self.called: set[nn.Module] = set()
        self.waiting: list[tuple[nn.Module, Rows, list[list[float]]]] = []  # Calls whose gradient is being taken.
        patch(nn.Module, "__call__", self._call)
        patch(torch.autograd, "backward", self._backward)
        patch(torch.autograd, "grad", self._grad)
        patch(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", self._steer)
        for optimizer in vars(torch.optim).values():
            is_optimizer = inspect.isclass(optimizer) and issubclass(optimizer, torch.optim.Optimizer)
            if is_optimizer and "step" in vars(optimizer):
                patch(optimizer, "step", self._optimize)

    @property
    def is_outside(self) -> bool:
        """Whether the script's own loop is running, and no model, transform or code of ours."""
        return not (self.is_in_model or self.is_busy or unseen.depth or is_in_transform())

    def follow(self, source: Source | None) -> None:
        """From now on steps end at this source's draws."""
        self.source, self.knows_steps = source, True
        for draw in self.step.draws_of(source)[-1:]:
            self.population, self.has_drawn = draw.population, not draw.was_used

    def draw(self, draw: Draw) -> list[int] | None:
        """Note a draw that may be a batch. The answer is the records to take in its place, if any."""
        if not self.knows_steps:
            self.step.draws.append(draw)
            self._look_for_first_move()
            self.step.draws.pop()
        is_batch = draw.source == self.source
        if is_batch:
            self.population = draw.population
            self._maybe_end(self._has_moved)
            self.has_drawn = True
            patching.note("batches")
        is_first = is_batch and not self.step.draws_of(self.source)
        self.step.draws.append(draw)
        if not (is_first and self.plan and self.index in self.plan.batches):
            return None
        return sorted(each for each in self.plan.batches[self.index] if each < draw.population)

    def took_from(self, holder: Any, population: int) -> None:
        """Records were taken from this data, which the latest draws from so many were for."""
        for draw in reversed(self.step.draws[-3:]):
            if draw.population == population and draw.holder is None:
                draw.holder = holder

    def drew_normals(self, size: int, first_values: Any) -> None:
        """Outside any model."""
        self.normals += 1
        self.step.normals.append((size, first_values))
        self.step.is_noise_first |= not self.step.gradients_taken
        source = self.source
        if source and source.kind == "whole" and self.step.gradients_taken and not self.step.draws_of(source):
            # With its noise a step has done with the data, so this stands for the draw of the next batch.
            self.population = source.place
            self.step.draws.append(Draw(source, source.place, list(range(source.place)), are_positions=True))
            self.whole.wanted = source.place, self.plan.batches.get(self.index) if self.plan else None

    def _has_moved(self) -> bool:
        step = self.step
        if step.optimizer_steps:
            return True
        if (
            self.plan
            and not self.plan.is_natural
            and step.normals
            and any(not each.records for each in step.draws_of(self.source))
        ):
            return True  # Faint noise alone moves nothing.
        has_worked = step.gradients_taken or (step.normals and len(step.draws) > (not self.knows_steps))
        return self.has_begun and bool(has_worked) and self.weights.have_moved()

    def _look_for_first_move(self) -> None:
        if self._has_moved() or self.have_loose_moved:
            self._busily(self._note_moves)
            self._busily(self.on_move)

    def _busily(self, work: Callable[[], None]) -> None:
        self.is_busy = True
        try:
            with unseen():
                work()
        finally:
            self.is_busy = False

    def _maybe_end(self, has_moved: Callable[[], bool]) -> None:
        self.step.chances_to_end += 1
        ends = self.plan.ends if self.plan else []
        if self.step.chances_to_end >= ends[self.index] if self.index < len(ends) else has_moved():
            self._busily(self._next_step)

    def _next_step(self) -> None:
        self.on_step(self.end_step())
        self.weights.begin_step(with_buffers=self.plan is not None)

    def end_step(self) -> Step:
        """The step so far, with what it did to the weights."""
        self._note_moves()
        step, self.step, self.called, self.have_loose_moved = self.step, Step(), set(), False
        self.weights.describe(step, is_replay=self.plan is not None)
        return step

    def _note_moves(self) -> None:
        for each in self.trained.values():
            if each.rows and any(not torch.equal(now, old) for now, old in each.sentinels):
                is_noised = self.normals > each.normals_at_gradient or (None if self.normals > each.normals else False)
                self.step.moves.append(Move(each.serial, is_noised, each.rows))
                each.normals, each.rows = self.normals, []
            if not each.rows:
                each.sentinels = [(now, now.detach().clone()) for now, _ in each.sentinels]

    def _call(self, original: Any, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if self.is_in_model or self.is_in_gradient or next(module.parameters(), None) is None:
            return original(module, *arguments, **keywords)
        if not self.has_begun:
            self._begin()
        self.whole.cut()
        if self.plan and self.normals:
            restore_latents((arguments, keywords))
        rows = rows_of((arguments, keywords)) if torch.is_grad_enabled() else None
        if rows and module not in self.called:
            self._first_call(module)
        self.is_in_model = True
        try:
            output = original(module, *arguments, **keywords)
        finally:
            self.is_in_model = False
        return self._leave(module, rows, output) if rows else output

    def _begin(self) -> None:
        """Earlier normal draws made the data or the first weights."""
        self.has_begun, self.step.normals = True, []
        self.weights.begin_step(with_buffers=False)

    def _first_call(self, model: nn.Module) -> None:
        self.called.add(model)
        if self.plan or not self.knows_steps:
            keys = self.weights.keys_of(model)
            self.step.trained |= keys
            if self.weights.have_moved(keys) and not self.step.gradients_taken:
                self.step.overwritten |= keys
        if self.plan and not self.plan.is_natural:
            for layer in model.modules():
                if isinstance(layer, nn.RNNBase):
                    layer.dropout = 0.0

    def _leave(self, model: nn.Module, rows: Rows, output: Any) -> Any:
        results = [each for each in leaves(output) if each.requires_grad]
        if not results:
            return output
        self.has_model = True
        patching.note("model")
        call = model, rows, _first_outputs(results, rows) if self.plan else []
        if is_in_transform():
            self.waiting.append(call)
        else:  # A call whose gradient is never taken only measures the model.
            once = [call]
            for each in results:
                each.register_hook(lambda gradient: self.waiting.append(once.pop()) if once else None)
        return _gated(output, rows, self.plan.gate) if self.plan and self.plan.gate and rows.keys else output

    def _backward(self, original: Any, tensors: Any, grad_tensors: Any = None, *rest: Any, **keywords: Any) -> Any:
        if self.is_in_gradient:
            return original(tensors, grad_tensors, *rest, **keywords)
        inputs = [] if self.has_model else graph_leaves(leaves(tensors))
        return self._gradient(lambda *roots: original(*roots, *rest, **keywords), tensors, grad_tensors, inputs)

    def _grad(
        self, original: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, *rest: Any, **named: Any
    ) -> Any:
        if self.is_in_gradient or self.is_in_model:
            return original(outputs, inputs, grad_outputs, *rest, **named)
        if not isinstance(inputs, (Tensor, list, tuple, dict)) and hasattr(inputs, "__iter__"):
            inputs = tuple(inputs)

        def take(outputs: Any, seeds: Any) -> Any:
            return original(outputs, inputs, seeds, *rest, **named)

        return self._gradient(take, outputs, grad_outputs, leaves(inputs))

    def _gradient(self, take: Callable[[Any, Any], Any], outputs: Any, seeds: Any, inputs: list[Tensor]) -> Any:
        self._before_gradient(inputs)
        scale = self.plan.scales.get(self.index, 1.0) if self.plan else 1.0
        self.is_in_gradient = True
        try:
            return take(*_scaled(outputs, seeds, scale)) if scale != 1 else take(outputs, seeds)
        finally:
            self.is_in_gradient = False
            self._busily(self._after_gradient)

    def _before_gradient(self, inputs: list[Tensor]) -> None:
        if not self.has_begun:
            self._begin()
        is_first = not self.step.gradients_taken
        if is_first and not self.knows_steps:  # The script may have set its weights since a first call.
            self.weights.begin_step(with_buffers=False)
        if not self.has_gradients:
            self.has_gradients = True
            self._busily(self.on_start)
        moves, earlier = len(self.step.moves), self.weights.loose
        self.have_loose_moved = self.weights.read_loose(inputs, self.has_model) and not is_first
        if self.have_loose_moved and any_differ(earlier, self.weights.loose):
            self.step.moves.append(Move(_LOOSE, self.normals > self.loose_normals, []))
            self.loose_normals = self.normals
        if is_first:
            self.weights.keep_loose()
        self._busily(self._note_moves)
        if not self.knows_steps:
            self._look_for_first_move()
        elif len(self.step.moves) > moves:
            self._busily(self.on_move)
        if self.knows_steps and (self.source is None or self.source.kind == "whole"):
            self._maybe_end(lambda: self.have_loose_moved or self._has_moved())
        elif self.has_drawn and self.weights.loose:
            self._maybe_end(lambda: self.have_loose_moved)
        self.has_drawn = False

    def _after_gradient(self) -> None:
        step = self.step
        step.gradients_taken += 1
        for draw in {each.source: each for each in step.draws[-8:]}.values():
            draw.was_used = True
        for model, rows, outputs in self.waiting:
            step.rows += rows.keys
            step.calls.append((len(rows.keys), rows.width))
            step.outputs = {**dict(zip(rows.keys, outputs)), **step.outputs}
            trained = self._trained(model)
            trained.normals_at_gradient = trained.normals_at_gradient if trained.rows else self.normals
            trained.rows += rows.keys
        self.waiting = []

    def _steer(self, original: Any, scheduler: Any, metrics: Any, *rest: Any, **keywords: Any) -> Any:
        self.step.steering.append(float(metrics))
        patching.note("scheduler")
        return original(scheduler, metrics, *rest, **keywords)

    def _trained(self, model: nn.Module) -> _Trained:
        if model not in self.trained:
            weights = [each for each in model.parameters() if each.requires_grad and type(each) is nn.Parameter]
            sentinels: Any = [(each, each.detach().clone()) for each in weights[:1] + weights[1:][-1:]]
            self.trained = dict(list(self.trained.items())[1 - _FOLLOWED_MODELS :])
            self.trained[model] = _Trained(next(self.weights.serials), sentinels, self.normals - len(self.step.normals))
        return self.trained[model]

    def _optimize(self, original: Any, optimizer: Any, closure: Any = None, **keywords: Any) -> Any:
        found = self.weights.before_optimizer(optimizer)

        def closure_then_read() -> Any:
            loss = closure()
            found.update(self.weights.before_optimizer(optimizer))
            return loss

        result = original(optimizer, closure and closure_then_read, **keywords)
        self.weights.after_optimizer(found)
        self.step.optimizer_steps += bool(found)
        self.uses_closure |= closure is not None
        if not self.has_stepped_privately:
            callers = traceback.walk_stack(sys._getframe())
            self.has_stepped_privately = any("/opacus/" in frame.f_code.co_filename for frame, _ in callers)
        patching.note("step")
        return result


def _scaled(outputs: Any, seeds: Any, scale: float) -> tuple[Any, Any]:
    """A loss is scaled. A gradient that is passed on from an earlier pass has been scaled there."""
    given = leaves(seeds)
    if any(each.ndim > 1 for each in given):
        return outputs, seeds
    with torch.enable_grad():
        scaled = _pytree.tree_map(
            lambda each: each * scale if isinstance(each, Tensor) else each, seeds if given else outputs
        )
    return (outputs, scaled) if given else (scaled, seeds)


def _gated(output: Any, rows: Rows, gate: Gate) -> Any:
    """The same values, whose gradient for each row is multiplied by its factor."""
    factors = [gate.inside if key in gate.keys else gate.outside for key in rows.keys]

    def scaled(each: Any) -> Any:
        scale = by_row(factors, rows, each) if isinstance(each, Tensor) and each.requires_grad else None
        return each if scale is None else each.detach() + scale * (each - each.detach())

    return _pytree.tree_map(scaled, output)


def _first_outputs(results: list[Tensor], rows: Rows) -> list[list[float]]:
    for result in results:
        values = unwrapped(result)[0]
        if values.ndim and len(values) == len(rows.keys) > 0:
            with unseen():
                return values.reshape(len(values), -1)[:, :_KEPT_OUTPUTS].tolist()
    return []
