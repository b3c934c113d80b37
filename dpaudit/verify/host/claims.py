"""Reading what a script claims from its Opacus objects and dpaudit's loops. Nothing of it is believed."""

from __future__ import annotations

import contextlib
import inspect
from dataclasses import dataclass
from typing import Any, Mapping

import torch

from .patching import after_import, patch
from .watch import Watcher


@dataclass
class _Accountant:
    """An Opacus accountant, or a `PrivateLoop`."""

    owner: Any
    position: int
    heard: int = 0
    plan: tuple[float, float, int] | None = None
    loop_history: list[Any] | None = None

    @property
    def history(self) -> list[tuple[float, float, int]]:
        entries = getattr(self.owner, "history", []) if self.loop_history is None else self.loop_history
        return [(float(z), float(rate), int(steps)) for z, rate, steps in entries]


class Claims:
    """Libraries are patched when the script imports them. Its own `opacus` may lack any part."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.accountants: dict[int, _Accountant] = {}
        self.optimizer: Any = None
        self.found: dict[str, Any] = {}
        self.stored_steps = 0  # The longest history in a checkpoint that the script has opened.
        after_import("opacus", self._patch_opacus)
        after_import("dpaudit.engine.loop", lambda module: patch(module.PrivateLoop, "step", self._loop_stepped))
        patch(torch, "load", self._loaded)

    def _patch_opacus(self, opacus: Any) -> None:
        with contextlib.suppress(AttributeError):
            patch(opacus.optimizers.DPOptimizer, "__init__", self._made)
            patch(opacus.PrivacyEngine, "make_private", self._made_private)
            patch(opacus.PrivacyEngine, "make_private_with_epsilon", self._planned)
            patch(opacus.accountants.IAccountant, "load_state_dict", self._restored)
            for accountant in opacus.accountants.IAccountant.__subclasses__():
                patch(accountant, "step", self._heard)
                patch(accountant, "get_epsilon", self._asked)

    def _made(self, original: Any, optimizer: Any, /, *arguments: Any, **keywords: Any) -> None:
        original(optimizer, *arguments, **keywords)
        self.optimizer = optimizer

    def _made_private(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        self.found["has_engine"] = True
        return original(*arguments, **keywords)

    def _planned(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        made = original(*arguments, **keywords)
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        batches = len(given["data_loader"])
        plan = float(self.optimizer.noise_multiplier), 1 / batches, round(given["epochs"] * batches)
        self._of(arguments[0].accountant).plan, self.found["delta"] = plan, float(given["target_delta"])
        return made

    def _of(self, owner: Any) -> _Accountant:
        return self.accountants.setdefault(id(owner), _Accountant(owner, len(self.accountants)))

    def _hear(self, owner: Any, z: float, rate: float) -> None:
        accountant = self._of(owner)
        accountant.heard += 1
        self.watcher.step.heard.append((accountant.position, float(z), float(rate)))

    def _heard(self, original: Any, accountant: Any, *, noise_multiplier: float, sample_rate: float) -> None:
        original(accountant, noise_multiplier=noise_multiplier, sample_rate=sample_rate)
        self._hear(accountant, noise_multiplier, sample_rate)

    def _asked(self, original: Any, accountant: Any, delta: float, *arguments: Any, **keywords: Any) -> Any:
        if id(accountant) in self.accountants:
            self.found.setdefault("delta", float(delta))
        return original(accountant, delta, *arguments, **keywords)

    def _restored(self, original: Any, accountant: Any, state_dict: Any) -> None:
        original(accountant, state_dict)
        self._note_stored(state_dict)

    def _loaded(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        content = original(*arguments, **keywords)
        for each in content.values() if isinstance(content, Mapping) else ():
            self._note_stored(each)
        return content

    def _note_stored(self, state: Any) -> None:
        """Only what was spent before this run. Its own steps are counted as they are taken."""
        is_accountant = isinstance(state, Mapping) and "history" in state and "mechanism" in state
        if is_accountant and not any(each.heard for each in self.accountants.values()):
            self.stored_steps = max(self.stored_steps, sum(int(entry[2]) for entry in state["history"]))

    def _loop_stepped(self, original: Any, loop: Any) -> None:
        original(loop)
        mechanism = loop.mechanism
        if mechanism.noise and mechanism.noise.multiplier:
            z, rate = mechanism.noise.multiplier, mechanism.sample_rate
            self._hear(loop, z, rate)
            self._of(loop).loop_history = [(z, rate, loop.steps_taken)]
            self._of(loop).plan = z, rate, len(loop)
            self.found.update(library="dpaudit", delta=mechanism.noise.delta)
            self.found.update(noise_multiplier=z, clip=mechanism.noise.clip)

    def claim(self) -> dict[str, Any]:
        """The fields of an `observation.ScriptClaim`, as they stand now."""
        accountants = [
            {"heard": each.heard, "history": each.history, "plan": each.plan} for each in self.accountants.values()
        ]
        claim = {"accountants": accountants, "stored_steps": self.stored_steps, **self.found}
        if self.optimizer is not None:
            claim.update(
                noise_multiplier=float(self.optimizer.noise_multiplier), clip=float(self.optimizer.max_grad_norm)
            )
        return {**claim, "was_stepped": self.watcher.has_stepped_privately}
