"""The frozen plan of one run: which model, on which rows, by which mechanism. The twin is defined here alone."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from dpaudit import notices
from dpaudit.data.dataset import Rows
from dpaudit.models.classifier import Classifier
from dpaudit.notices import Notice
from dpaudit.privacy.statement import Privacy
from dpaudit.training.building import untrained_copy
from dpaudit.training.mechanisms import MECHANISMS, Mechanism
from dpaudit.training.recipe import Recipe
from dpaudit.training.spec import Compute, PrivacyTarget, TrainingSpec
from dpaudit.training.stages import Inheritance, with_earlier_stages
from dpaudit.training.start import Start


@dataclass(frozen=True)
class FitSpec:
    """All that `fit` needs. `model` is trained in place."""

    model: Classifier
    rows: Rows
    mechanism: Mechanism
    compute: Compute = field(default_factory=Compute)
    seed: int | None = None
    inherited: Inheritance = field(default_factory=Inheritance)
    public_weights: Mapping[str, Tensor] | None = None  # The pre-trained weights that the model began with.
    caveats: tuple[Notice, ...] = ()  # Those of the data and the starting weights.
    user_column: str | None = None

    @property
    def recipe(self) -> Recipe:
        """How the mechanism optimises."""
        return self.mechanism.recipe

    def with_recipe(self, **changes: Any) -> "FitSpec":
        """A copy with these fields of the recipe changed."""
        return replace(self, mechanism=self.mechanism.with_recipe(**changes))

    def privacy(self) -> Privacy:
        """What `fit` spends on this plan, with all that came before."""
        mechanism, noise = self.mechanism, self.mechanism.noise
        if noise is None:
            return Privacy.none()
        privacy = Privacy.from_ledger(
            (*self.inherited.spent, mechanism.entry()),
            noise.delta,
            noise_multiplier=noise.multiplier,
            max_grad_norm=noise.clip,
            sample_rate=mechanism.sample_rate,
            batch_size=mechanism.batch_size,
            unit=mechanism.unit,
            neighbours=mechanism.neighbours,
        )
        privacy = with_earlier_stages(privacy, (mechanism.entry(),), self.inherited.stages)
        privacy = privacy.with_known(user_column=self.user_column)
        privacy = privacy.with_caveats(*self.caveats, *mechanism.caveats())
        return privacy if self.seed is None else privacy.with_caveats(notices.caveat("seeded"))

    def afresh(self, mechanism: Mechanism, seed: int, rows: Rows | None = None) -> "FitSpec":
        """A plan for another model of the same kind, as this one could have begun."""
        model = untrained_copy(self.model, seed, self.public_weights)
        rows = self.rows if rows is None else rows
        return FitSpec(model, rows, mechanism, self.compute, seed, public_weights=self.public_weights)

    def twin(self, seed: int, lr: float | None = None) -> "FitSpec":
        """The same architecture, rows, batches and steps, without clipping, noise or the remedies for them.

        Earlier private training on these rows counts among the steps. Without `lr`, a rate is searched for.
        """
        steps = self.recipe.steps + sum(entry.steps for entry in self.inherited.spent)
        plain = {"clipping": "flat", "adapt_rate": 0.0, "freeze": 0.0, "freeze_at": []}
        return self.afresh(self.mechanism.without_privacy().with_recipe(steps=steps, lr=lr, **plain), seed)


def schedule_fit(start: Start, asked: TrainingSpec) -> FitSpec:
    """The plan before any noise is chosen, which is all that its twin depends on."""
    model, rows = start.model, start.dataset.train
    mechanism = MECHANISMS[asked.mechanism].scheduled(asked, model.spec, rows)
    caveats = [*start.dataset.caveats, *start.inherited.caveats]
    comes_from_the_user = not model.spec.is_builtin and not start.inherited.stages
    if model.spec.backbone or comes_from_the_user:
        caveats.append(notices.caveat("public-start"))
    # A frozen body stays in the model, so there is nothing to remember.
    remembers = start.is_public and not model.spec.head_only
    public_weights = copy.deepcopy(model.net.state_dict()) if remembers else None
    spec = FitSpec(model, rows, mechanism, asked.compute, asked.seed, start.inherited, public_weights, tuple(caveats))
    return replace(spec, user_column=start.dataset.user_column)


def plan_fit(start: Start, asked: TrainingSpec) -> FitSpec:
    """The plan that trains `start` as asked, with every default filled in and the noise calibrated."""
    spec = schedule_fit(start, asked)
    if asked.is_private:
        return replace(spec, mechanism=spec.mechanism.with_noise(asked.target, spec.model.spec, spec.inherited.spent))
    if asked.target != PrivacyTarget() or asked.recipe.clipping != "flat":
        notices.warn("clipping-unused")
    return spec
