"""The remedies that suit some data, a goal and a cause."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from dpaudit.audits.cause.result import Culprit
from dpaudit.audits.repair.result import Goal
from dpaudit.data.kinds import kind_of
from dpaudit.training.plan import FitSpec
from dpaudit.training.spec import RecipeChoice, TrainingSpec

# Another network has its own usual recipe, so these go back to their defaults with it.
TIED_TO_THE_NETWORK = ("epochs", "steps", "batch_size", "lr", "momentum", "average", "freeze", "augment")
_LARGEST_SCATTERED = 3 * 32 * 32  # Values in an image. The features of larger ones would fill the memory.
_RECIPE_FIELDS = {each.name for each in fields(RecipeChoice)}


@dataclass(frozen=True)
class Remedy:
    """A change to a recipe, as options of `train`."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def applied_to(self, asked: TrainingSpec) -> TrainingSpec:
        """The changed recipe."""
        if "arch" in self.options:
            usual = {name: getattr(RecipeChoice(), name) for name in TIED_TO_THE_NETWORK}
            asked = asked.with_recipe(**usual).with_model(arch=self.options["arch"], width=None)
        asked = asked.with_recipe(**{key: value for key, value in self.options.items() if key in _RECIPE_FIELDS})
        return asked.with_recipe(epochs=None) if "steps" in self.options else asked


UNCHANGED = Remedy("the recipe as it is")
TUNED = Remedy("another learning rate")


def remedies_for(
    goal: Goal, culprit: Culprit | None, plan: FitSpec, asked: TrainingSpec, radius: float, counts: np.ndarray
) -> list[Remedy]:
    """What to try on the recipe that `plan` completes, for classes of these `counts`.

    Where the cause is unclear, the cures for both are tried.
    """
    found = _for_robustness(radius) if goal == "robustness" else _for_slices(culprit, plan, asked, counts)
    return [TUNED, *(each for each in found if each.applied_to(asked) != asked)]


def _for_robustness(radius: float) -> list[Remedy]:
    return [
        Remedy("adversarial training", {"adversarial": radius}),
        Remedy("adversarial training at half the radius", {"adversarial": radius / 2}),
        Remedy("averaging", {"average": 0.99}),
    ]


def _for_slices(culprit: Culprit | None, plan: FitSpec, asked: TrainingSpec, counts: np.ndarray) -> list[Remedy]:
    model, recipe = plan.model.spec, plan.recipe
    found = [Remedy("balance", {"balance": True})]
    if len(model.layout.classes) == 2:  # Half-way to balance, for when that costs too much accuracy.
        weight = float(f"{math.sqrt(counts.max() / max(1, counts.min())):.2g}")
        if weight > 1.2:
            found.append(Remedy("class weights", {"class_weight": {model.layout.classes[counts.argmin()]: weight}}))
    can_scatter = kind_of(model.layout).is_picture and model.is_builtin and not (model.backbone or asked.model.init)
    if can_scatter and math.prod(model.layout.shape) <= _LARGEST_SCATTERED and model.arch != "scatter-linear":
        found.append(Remedy("fixed features", {"arch": "scatter-linear"}))
        found.append(Remedy("fixed features and balance", {"arch": "scatter-linear", "balance": True}))
    if culprit != "noise":
        found.append(Remedy("global-adapt clipping", {"clipping": "global-adapt"}))
    if culprit != "clipping":
        batch_size = max(1, min(4 * recipe.batch_size, plan.mechanism.units // 2))
        options = {"average": recipe.average or 0.99, "batch_size": batch_size, "steps": max(20, recipe.steps // 4)}
        found.append(Remedy("larger batches, averaged", options))
    return found
