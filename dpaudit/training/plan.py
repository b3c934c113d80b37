"""The frozen plan of one run: which model, on which rows, by which mechanism. The twin is defined here alone."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from dpaudit import notices
from dpaudit.data.dataset import Rows
from dpaudit.errors import InputError
from dpaudit.models.classifier import Classifier, ModelSpec
from dpaudit.models.factory import load_object
from dpaudit.notices import Notice
from dpaudit.notices.caveats import SCALING_CAVEATS
from dpaudit.privacy.gaussian import gaussian_mu
from dpaudit.privacy.ledger import Ledger, spent_by, training_steps
from dpaudit.privacy.statement import Privacy
from dpaudit.training.balance import balance_ledger, pays_for_balance
from dpaudit.training.building import untrained_copy
from dpaudit.training.centring import centre_exactly, centre_privately, wanted_centring
from dpaudit.training.defaults import DEFAULT_EPSILON, delta_for
from dpaudit.training.devices import find_device
from dpaudit.training.encoding.learning import Budget, learn_privately, without_noise
from dpaudit.training.inputs import Inputs
from dpaudit.training.losses import Loss, WeightedCrossEntropy, cross_entropy
from dpaudit.training.mechanisms import MECHANISMS, Mechanism
from dpaudit.training.own_code import own_learning_rate
from dpaudit.training.own_loss import OwnLoss
from dpaudit.training.recipe import Recipe
from dpaudit.training.spec import Compute, OwnCode, PrivacyTarget, TrainingSpec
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
    preprocessing: Ledger = ()  # What this run spends beside its steps, on preprocessing and on balancing.
    code: OwnCode = field(default_factory=OwnCode)

    @property
    def recipe(self) -> Recipe:
        """How the mechanism optimises."""
        return self.mechanism.recipe

    @property
    def spent_before(self) -> Ledger:
        """All that these rows have borne before the first step."""
        return (*self.inherited.spent, *self.preprocessing)

    def with_recipe(self, **changes: Any) -> "FitSpec":
        """A copy with these fields of the recipe changed."""
        return replace(self, mechanism=self.mechanism.with_recipe(**changes))

    def loss(self) -> Loss:
        """What is minimised."""
        if (own := self.code.loss) is not None:
            own = load_object(own, "--loss") if isinstance(own, str) else own
            spec, is_alone = self.model.spec, self.mechanism.noise is not None or self.mechanism.unit == "user"
            return OwnLoss(own, len(spec.layout.classes), bool(spec.has_one_output), spec.outputs != "logits", is_alone)
        if weights := self.recipe.class_weight:
            return WeightedCrossEntropy(weights, self.model.spec.layout.classes)
        return cross_entropy

    def privacy(self) -> Privacy:
        """What `fit` spends on this plan, with all that came before."""
        mechanism, noise = self.mechanism, self.mechanism.noise
        if noise is None:
            return Privacy.none()
        assert not self.recipe.balance or pays_for_balance(self.preprocessing)
        privacy = Privacy.from_ledger(
            (*self.spent_before, mechanism.entry()),
            noise.delta,
            noise_multiplier=noise.multiplier,
            max_grad_norm=noise.clip,
            sample_rate=mechanism.sample_rate,
            batch_size=mechanism.batch_size,
            unit=mechanism.unit,
            neighbours=mechanism.neighbours,
        )
        privacy = with_earlier_stages(privacy, (*self.preprocessing, mechanism.entry()), self.inherited.stages)
        privacy = privacy.with_known(user_column=self.user_column)
        privacy = privacy.with_caveats(*self.caveats, *mechanism.caveats())
        return privacy if self.seed is None else privacy.with_caveats(notices.caveat("seeded"))

    def afresh(self, mechanism: Mechanism, seed: int, rows: Rows | None = None) -> "FitSpec":
        """A plan for another model of the same kind, as this one could have begun."""
        model = untrained_copy(self.model, seed, self.public_weights)
        rows = self.rows if rows is None else rows
        return FitSpec(model, rows, mechanism, self.compute, seed, public_weights=self.public_weights, code=self.code)

    def twin(self, seed: int, lr: float | None = None) -> "FitSpec":
        """The same architecture, rows, batches and steps, without clipping, noise or the remedies for them.

        Its preprocessing is learnt without noise too.
        Earlier private training on these rows counts among the steps. Without `lr`, a rate is searched for.
        """
        steps = self.recipe.steps + training_steps(self.inherited.spent)
        if self.code.optimizer and lr is None:
            lr = own_learning_rate(self.code.optimizer)
        lr = lr or self.mechanism.plain_rate()
        plain = {"clipping": "flat", "adapt_rate": 0.0, "freeze": 0.0, "freeze_at": []}
        return self.exactly_prepared(self.mechanism.without_privacy().with_recipe(steps=steps, lr=lr, **plain), seed)

    def exactly_prepared(self, mechanism: Mechanism, seed: int) -> "FitSpec":
        """As `afresh`, with the preprocessing learnt again without noise."""
        start = self
        if self._has_own_encoding:
            start = replace(self, model=without_noise(self.model, self.rows))
        spec = start.afresh(mechanism, seed)
        if spec._has_own_centring:
            centre_exactly(spec.inputs())
        return spec

    def privately_prepared(self, mechanism: Mechanism, seed: int, epsilon: float) -> "FitSpec":
        """As `afresh`, with the preprocessing learnt again as a run of this ε learns it. It is for audits alone."""
        assert mechanism.noise is not None
        budget = Budget(max(epsilon, 1e-6), mechanism.noise.delta, mechanism.replaces, mechanism.unit == "user")
        spec = self.afresh(mechanism, seed)
        return _prepared(spec, budget, spec._has_own_encoding, spec._has_own_centring)

    @property
    def _has_own_encoding(self) -> bool:
        """Pre-trained weights keep the encoding that they were trained on."""
        spec = self.model.spec
        return bool(spec.preprocessing) and self.public_weights is None and not spec.head_only

    @property
    def _has_own_centring(self) -> bool:
        return self.public_weights is None and self.model.centres_trained_inputs

    def inputs(self) -> Inputs:
        """The rows, ready for the model on its device."""
        device = find_device(self.compute.device)
        return Inputs(self.model.to(device), self.rows, device)


def with_own_code(mechanism: Mechanism, code: OwnCode) -> Mechanism:
    """The mechanism, with a recipe that tells of the user's loss and optimizer."""
    if code.loss is not None:
        if mechanism.recipe.class_weight:
            raise InputError("--loss and --class-weight exclude each other. Put the weights in the loss.")
        mechanism = mechanism.with_recipe(loss=code.loss if isinstance(code.loss, str) else "given in Python")
    if code.optimizer:
        mechanism = mechanism.with_recipe(lr=mechanism.recipe.lr or own_learning_rate(code.optimizer))
    return mechanism


def schedule_fit(start: Start, asked: TrainingSpec) -> FitSpec:
    """The plan before any noise is chosen, which is all that its twin depends on."""
    model, rows = start.model, start.dataset.train
    if centring := wanted_centring(start, asked):
        model.set_centring(centring)
    mechanism = with_own_code(MECHANISMS[asked.mechanism].scheduled(asked, model.spec, rows), asked.code)
    caveats = [*_data_caveats(start, asked), *start.inherited.caveats]
    comes_from_the_user = not model.spec.is_builtin and not start.inherited.stages
    if model.spec.backbone or model.spec.text_encoder or comes_from_the_user:
        caveats.append(notices.caveat("public-start"))
    # A frozen body stays in the model, so there is nothing to remember.
    remembers = start.is_public and not model.spec.head_only
    public_weights = copy.deepcopy(model.net.state_dict()) if remembers else None
    spec = FitSpec(model, rows, mechanism, asked.compute, asked.seed, start.inherited, public_weights, tuple(caveats))
    return replace(spec, user_column=start.dataset.user_column, code=asked.code)


def _data_caveats(start: Start, asked: TrainingSpec) -> list[Notice]:
    """Those that private preprocessing does not remove."""
    caveats = list(start.dataset.caveats)
    if start.model.spec.raw_columns:  # Nothing is scaled.
        caveats = [each for each in caveats if each.code != "scale-from-data"]
    if not asked.learns_preprocessing:
        return caveats
    removed = {"classes-from-data", *(SCALING_CAVEATS if start.model.spec.preprocessing else ())}
    return [notices.caveat("public-facts"), *(each for each in caveats if each.code not in removed)]


def _budget(spec: FitSpec, asked: TrainingSpec) -> Budget:
    mechanism = spec.mechanism
    delta = delta_for(asked.target.delta, mechanism.units)
    epsilon = asked.target.epsilon or DEFAULT_EPSILON
    if asked.target.sigma:  # It takes its usual part of what the training costs, on top.
        epsilon = spent_by((mechanism.with_noise(asked.target, spec.model.spec, ()).entry(),), delta).epsilon
    return Budget(max(epsilon, 1e-6), delta, mechanism.replaces, by_user=mechanism.unit == "user")


def _prepared(spec: FitSpec, budget: Budget, encodes: bool, centres: bool, saved: ModelSpec | None = None) -> FitSpec:
    """The plan with its preprocessing learnt, and with every entry that is not a step."""
    ledger: Ledger = ()
    if encodes:
        model, ledger = learn_privately(spec.model, spec.rows, budget, spec.seed, saved.layout if saved else None)
        spec = replace(spec, model=model)
    if centres:
        ledger += centre_privately(spec.inputs(), budget, spec.seed, saved.centring if saved else None)
    if spec.recipe.balance:
        ledger += balance_ledger(gaussian_mu(budget.epsilon, budget.delta))
    return replace(spec, preprocessing=ledger)


def plan_fit(start: Start, asked: TrainingSpec, saved: ModelSpec | None = None) -> FitSpec:
    """The plan that trains `start` as asked, with its preprocessing learnt, defaults filled in and noise calibrated.

    The plan's model may be a new one. `saved` is the model of an interrupted run.
    """
    spec = schedule_fit(start, asked)
    encodes, centres = spec.model.spec.preprocessing == "pending", wanted_centring(start, asked) is not None
    if not asked.is_private and centres:
        centre_exactly(spec.inputs())
    elif asked.is_private and (encodes or centres or spec.recipe.balance):
        spec = _prepared(spec, _budget(spec, asked), encodes, centres, saved)
    if asked.is_private:
        return replace(spec, mechanism=spec.mechanism.with_noise(asked.target, spec.model.spec, spec.spent_before))
    if asked.target != PrivacyTarget() or asked.recipe.clipping != "flat":
        notices.warn("clipping-unused")
    return spec
