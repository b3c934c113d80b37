"""Starting from another model's weights, and what that means for ε."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from dpaudit.data.dataset import Dataset
from dpaudit.errors import InputError
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.plan import START_CAVEAT, History


@dataclass(frozen=True)
class Stage:
    """One earlier training of these weights. `hashes` are its rows, if known; `history` is None without DP-SGD."""

    history: History | None
    hashes: np.ndarray | None
    duplicate_rate: float = 0.0
    unit: str = "record"
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Inheritance:
    """What a run takes over from the weights that it starts from."""

    stages: list[Stage] = field(default_factory=list)
    spent: History = ()
    caveats: list[str] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return sum(steps for stage in self.stages for _, _, steps in stage.history or ())


def inherit(stages: list[Stage], dataset: Dataset, unit: str, is_private: bool) -> Inheritance:
    """Every earlier stage that may have seen these rows adds to their ε."""
    train, test = dataset.train.hashes(), dataset.test.hashes()
    spent: History = ()
    caveats = [caveat for stage in stages for caveat in stage.caveats]
    for stage in stages:
        if stage.hashes is not None and _beyond_chance(test, stage):
            raise InputError(
                "The --init model was trained on these test rows. Use its --split-seed and --test-fraction."
            )
        if not is_private:
            continue
        shares_rows = stage.hashes is None or np.isin(train, stage.hashes).any()
        # Other rows can still be the same users' rows.
        if stage.history is not None and (shares_rows or unit == "user"):
            if stage.unit != unit:
                raise InputError(
                    f"The --init model is private for each {stage.unit}, which cannot add to ε for each {unit}."
                )
            spent += stage.history
        elif stage.history is not None:
            caveats.append("The --init model's rows differ from these, so its ε is not added. Nobody may be in both.")
        elif stage.hashes is not None and (np.isin(train, stage.hashes).all() or _beyond_chance(train, stage)):
            raise InputError(
                "The --init model saw these training rows outside DP-SGD's accounting, so no ε would hold for them. "
                "Start from a model trained on other, public data."
            )
        else:
            caveats.append(START_CAVEAT)
    return Inheritance(stages, spent, caveats)


def _beyond_chance(hashes: np.ndarray, stage: Stage) -> bool:
    assert stage.hashes is not None
    count, expected = np.isin(hashes, stage.hashes).sum(), len(hashes) * stage.duplicate_rate
    return bool(count > expected + 3 * np.sqrt(expected) + 0.001 * len(hashes))


def last_layer(net: nn.Module) -> nn.Module:
    return [layer for layer in net.modules() if list(layer.parameters(recurse=False))][-1]


class Donor(NamedTuple):
    """A model's weights and classes. Unlike a user's own class, these can be sent to any worker."""

    weights: dict[str, Tensor]
    classes: list[str]

    @classmethod
    def of(cls, model: Classifier) -> "Donor":
        return cls({key: value.cpu() for key, value in model.net.state_dict().items()}, model.spec.layout.classes)

    def give_to(self, model: Classifier) -> None:
        """If the donor learnt other classes, the last layer keeps its own fresh weights."""
        weights = dict(self.weights)
        if self.classes != model.spec.layout.classes:
            head = next(name for name, layer in model.net.named_modules() if layer is last_layer(model.net))
            weights |= {key: value for key, value in model.net.state_dict().items() if key.rpartition(".")[0] == head}
        model.net.load_state_dict(weights)
