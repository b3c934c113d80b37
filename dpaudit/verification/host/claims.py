"""Reading the claim from the script's Opacus objects."""

import inspect
from typing import Any

from opacus import PrivacyEngine, accountants
from opacus.optimizers import DPOptimizer

from dpaudit.verification.host.patching import patch
from dpaudit.verification.observation import OpacusClaim


class Claims:
    """Hears all that any accountant hears."""

    def __init__(self) -> None:
        self.optimizers: list[Any] = []
        self.heard: dict[int, list[tuple[float, float]]] = {}
        self.has_engine = False
        self.planned: dict[str, Any] = {}
        patch(DPOptimizer, "__init__", self._made)
        patch(PrivacyEngine, "make_private", self._made_private)
        patch(PrivacyEngine, "make_private_with_epsilon", self._planned)
        for accountant in accountants.IAccountant.__subclasses__():
            patch(accountant, "step", self._heard)

    def _made(self, original: Any, optimizer: Any, /, *arguments: Any, **keywords: Any) -> None:
        original(optimizer, *arguments, **keywords)
        self.optimizers.append(optimizer)

    def _made_private(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        self.has_engine = True
        return original(*arguments, **keywords)

    def _planned(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        self.planned = {"steps": round(given["epochs"] * len(given["data_loader"])), "delta": given["target_delta"]}
        return original(*arguments, **keywords)

    def _heard(self, original: Any, accountant: Any, *, noise_multiplier: float, sample_rate: float) -> None:
        self.heard.setdefault(id(accountant), []).append((float(noise_multiplier), float(sample_rate)))
        original(accountant, noise_multiplier=noise_multiplier, sample_rate=sample_rate)

    def claim(self, has_stepped_privately: bool) -> OpacusClaim:
        """What they say by now."""
        history = max(self.heard.values(), key=len, default=[])
        claim = OpacusClaim(history=history, has_engine=self.has_engine, **self.planned)
        if not self.optimizers:
            return claim
        optimizer = self.optimizers[-1]
        figures = {"noise_multiplier": float(optimizer.noise_multiplier), "clip": float(optimizer.max_grad_norm)}
        return claim.replace(was_stepped=has_stepped_privately, **figures)
