"""Finding a script's weights, and reading what a step did to them."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from .patching import patch
from .steps import Step
from .tensors import cosine, flat, unseen, unwrapped

_ROUNDING = 1.2e-7  # Of float32, as a share of a value.


class Stepped(NamedTuple):
    """What an optimizer found and left."""

    before: Tensor
    gradient: Tensor
    after: Tensor


class Weights:
    """The parameters of every module and optimizer, and the loose tensors that functional code differentiates by.

    A module that is made within a step and dropped again, like a user's copy in federated averaging, is never listed.
    """

    def __init__(self) -> None:
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.serials = itertools.count()
        self.optimized: dict[int, Tensor] = {}  # The tensors that an optimizer holds, and no module does.
        self.keys: dict[int, str] = {}  # By the id of a listed tensor.
        self.names: dict[str, str] = {}  # As the user knows them.
        self.start: dict[str, tuple[Tensor, Tensor]] = {}  # Each tensor, and its value when the step began.
        self.buffers: dict[str, tuple[nn.Module, str, Tensor]] = {}
        self.stepped: dict[int, Stepped] = {}
        self.has_restart = False
        self.loose: list[Tensor] = []
        self.loose_start: list[Tensor] = []
        for name in ("__init__", "__setstate__"):
            patch(nn.Module, name, self._made)
        patch(nn.Module, "load_state_dict", self._loaded)

    def _made(self, original: Any, module: nn.Module, /, *arguments: Any, **keywords: Any) -> None:
        original(module, *arguments, **keywords)
        self.modules[next(self.serials)] = module
        self.has_restart |= isinstance(module, (nn.Linear, nn.Conv2d))

    def _loaded(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        self.has_restart = True
        return original(*arguments, **keywords)

    def _listed(self) -> Iterator[tuple[str, Tensor]]:
        for serial, module in list(self.modules.items()):
            for name, each in vars(module).get("_parameters", {}).items():
                if type(each) is nn.Parameter and each.requires_grad and not each.is_meta:
                    yield f"{serial}.{name}", each
        for position, tensor in enumerate(self.optimized.values()):
            yield f"weight {position + 1}", tensor

    def begin_step(self, with_buffers: bool) -> None:
        """Remember them as they are now."""
        self.keys, self.start, self.stepped, self.buffers = {}, {}, {}, {}
        with unseen():
            for key, each in self._listed():
                if id(each) not in self.keys:
                    self.keys[id(each)], self.start[key] = key, (each, each.detach().clone())
            self.keep_loose()
            for serial, module in list(self.modules.items()) if with_buffers else ():
                for name, each in vars(module).get("_buffers", {}).items():
                    if each is not None and not each.is_meta and name not in module._non_persistent_buffers_set:
                        self.buffers[f"{serial}.{name}"] = module, name, each.clone()

    def keep_loose(self) -> None:
        """Take the loose weights as they were last read to be those that the step began with."""
        with unseen():
            self.loose_start = [each.clone() for each in self.loose]

    def keys_of(self, model: nn.Module) -> set[str]:
        """Those of its parameters that are listed."""
        serials, named = {id(module): serial for serial, module in self.modules.items()}, {}
        for path, module in model.named_modules():
            for name in module._parameters:
                named[f"{serials.get(id(module))}.{name}"] = f"{path}.{name}".lstrip(".").replace("_module.", "")
        self.names.update(named)
        return named.keys() & self.start.keys()

    def have_moved(self, keys: set[str] | None = None) -> bool:
        """Whether any of these tensors has, or any that is listed."""
        with unseen():
            return any(_differ(*pair) for key, pair in self.start.items() if keys is None or key in keys)

    def read_loose(self, inputs: list[Tensor], has_model: bool) -> bool:
        """Note what a gradient is taken by, and say whether those are weights that have moved. Inputs are none."""
        if any(isinstance(each, nn.Parameter) or id(each) in self.keys for each in inputs):
            return False
        values = [unwrapped(each) for each in inputs]
        loose = [each for each, level in values if level is None]
        shapes = {each.shape for each, _ in self.start.values()}
        if not loose or (has_model and any(each.shape not in shapes for each in loose)):
            return False
        with unseen():
            if {each.data_ptr() for each in loose} & {each.data_ptr() for each, _ in self.start.values()}:
                return False
            self.loose = loose
            if len(loose) != len(self.loose_start) or any(a.shape != b.shape for a, b in zip(loose, self.loose_start)):
                self.keep_loose()
            return any_differ(loose, self.loose_start)

    def before_optimizer(self, optimizer: Any) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """The gradient is read here, since Adam's change of the weights is not linear in it."""
        held = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        self.optimized.update({id(each): each for each in held if not isinstance(each, nn.Parameter)})
        with unseen():
            return {each: (each.detach().clone(), flat(each.grad)) for each in held if id(each) in self.keys}

    def after_optimizer(self, found: dict[Tensor, tuple[Tensor, Tensor]]) -> None:
        """`found` is from `before_optimizer`."""
        with unseen():
            for each, (before, gradient) in found.items():
                self.stepped[id(each)] = Stepped(before, gradient, each.detach().clone())

    def describe(self, step: Step, is_replay: bool) -> None:
        """Fill in what the step did."""
        pairs, step.has_restart, self.has_restart = dict(self.start), self.has_restart, False
        if not self.have_moved():
            loose = {f"weight {index + 1}": pair for index, pair in enumerate(zip(self.loose, self.loose_start))}
            step.trained |= set(loose)
            pairs.update(loose)
        pairs.update({key: (getattr(module, name), old) for key, (module, name, old) in self.buffers.items()})
        with unseen():
            for key, (now, old) in pairs.items():
                if now is None or now.shape != old.shape:
                    continue
                if _differ(now, old):
                    step.changes[key] = step.update[key] = flat(now) - flat(old)
                    step.rounding[key] = _ROUNDING * float(flat(now).norm())
                stepped = self.stepped.get(id(now))
                if stepped and not _differ(stepped.before, old) and not _differ(stepped.after, now):
                    step.update[key] = stepped.gradient
                    step.rounding[key] = _ROUNDING * float(stepped.gradient.double().norm())
            if is_replay:
                step.buffers = set(self.buffers)
                step.along_weights = cosine(step.update, {key: flat(pairs[key][1]) for key in step.update})


def _differ(now: Tensor, old: Tensor) -> bool:
    return now.shape == old.shape and now.dtype == old.dtype and not torch.equal(now, old)


def any_differ(now: list[Tensor], old: list[Tensor]) -> bool:
    """Pair by pair."""
    with unseen():
        return any(map(_differ, now, old))


def graph_leaves(outputs: list[Tensor]) -> list[Tensor]:
    """The tensors that `backward` would give a gradient."""
    found, seen = [], set()
    waiting: list[Any] = [each.grad_fn for each in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            if hasattr(node, "variable"):
                found.append(node.variable)
    return found
