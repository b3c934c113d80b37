"""The model under audit with its data, shared by all audits so that nothing is loaded or predicted twice."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from dpaudit.audits.disparity import Baseline
from dpaudit.config import Settings
from dpaudit.data.dataset import Dataset
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.predict import predict
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.plan import TWIN_CAVEAT, Privacy
from dpaudit.training.devices import find_device
from dpaudit.training.recipe import Recipe


@dataclass
class Subject:
    name: str
    model: Classifier
    dataset: Dataset
    privacy: Privacy
    settings: Settings
    recipe: Recipe | None = None
    warnings: list[str] = field(default_factory=list)
    start: Mapping[str, torch.Tensor] | None = None  # The pre-trained weights that it began from.
    baseline_model: Classifier | None = None
    baseline: Baseline | None = None
    baseline_examples: Examples | None = None

    @property
    def device(self) -> torch.device:
        return find_device(self.settings.device)

    @cached_property
    def examples(self) -> Examples:
        return predict(self.model, self.dataset.test, self.device)

    def common(self) -> dict[str, Any]:
        """The fields that every result has. Call it last, when all warnings are in."""
        data = self.dataset.name.removeprefix(os.getcwd() + os.sep)  # A checkpoint holds the whole path.
        setup = {"model": self.name, "architecture": self.model.spec.arch, "data": data}
        if len(self.dataset.train):
            setup["training rows"] = f"{len(self.dataset.train):,}"
        setup["test rows"] = f"{len(self.dataset.test):,}"
        if self.recipe:
            setup |= {
                key.replace("_", " "): str(value)
                for key, value in self.recipe.model_dump(exclude_defaults=True).items()
            }
        return {
            "warnings": list(dict.fromkeys([*self.dataset.warnings, *self.warnings])),
            "privacy": self.privacy.with_caveat(TWIN_CAVEAT) if self.baseline else self.privacy,
            "setup": setup,
        }
