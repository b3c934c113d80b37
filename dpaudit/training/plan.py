"""The frozen plan of one run: which model, on which rows, by which mechanism. The twin is defined here alone."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit import notices
from dpaudit.config.run import DecisionOptions, OwnCode, RunConfig, Runtime
from dpaudit.data.dataset import Dataset, Decision, Rows
from dpaudit.data.kinds import kind_of
from dpaudit.data.survey import unit_weights
from dpaudit.engine.base import Loss
from dpaudit.engine.devices import find_device
from dpaudit.engine.mechanism import Recipe, warn_if_far_off
from dpaudit.engine.precision import choose_precision
from dpaudit.errors import InputError, brief
from dpaudit.models.classifier import Classifier, ModelSpec, build_classifier
from dpaudit.models.model_files import load_object
from dpaudit.notices import Notice
from dpaudit.privacy.charging import Kind, Price, Spend, charge, expect, unit_of
from dpaudit.privacy.ledger import Budget, Entries, Ledger, Reservation, spent_by
from dpaudit.privacy.randomness import keyed
from dpaudit.privacy.statement import Privacy
from dpaudit.tasks import task_of
from dpaudit.tasks.decisions import positives_for, reserve_threshold
from dpaudit.training.building import untrained_copy
from dpaudit.training.calibration import (
    BALANCE,
    count_classes,
    reserve_balance,
    reserve_calibration,
    reserve_confidence,
)
from dpaudit.training.centring import centre_exactly, centre_privately, wanted_centring
from dpaudit.training.defaults import keeps_confidence
from dpaudit.training.encoding import learn_privately, without_noise
from dpaudit.training.inputs import Inputs
from dpaudit.training.losses import chosen_loss, on_batches
from dpaudit.training.mechanisms import MECHANISMS
from dpaudit.training.mechanisms.base import Mechanism
from dpaudit.training.selection import Choices, choose_model, was_tested
from dpaudit.training.stages import Inheritance, with_earlier_stages
from dpaudit.training.start import Start, budget_of, budget_on_top, seed_for_queries, survey_for

Calibration = Literal["level", "level and confidence"]
_AMPLE_BUDGET = Budget(epsilon=10, delta=1e-5)


class Wanted(NamedTuple):
    """What a private run learns with noise beside its weights. `prepared` asks the ledger for each."""

    encoding: bool = False
    centring: bool = False
    calibration: Calibration | None = None
    balance: bool = False
    choices: Choices = Choices()
    top_share: float | None = None


@dataclass(frozen=True)
class FitSpec:
    """All that `fit` needs. `model` is trained in place."""

    model: Classifier
    rows: Rows
    mechanism: Mechanism
    runtime: Runtime = field(default_factory=Runtime)
    seed: int | None = None
    inherited: Inheritance = field(default_factory=Inheritance)
    public_weights: Mapping[str, Tensor] | None = None  # The pre-trained weights that the model began with.
    caveats: tuple[Notice, ...] = ()  # Those of the data and the starting weights.
    user_column: str | None = None
    preprocessing: Entries = ()  # What this run spends beside its steps: on the data's shape, its encoding and so on.
    reserved: tuple[Reservation, ...] = ()  # Those of these queries that are asked of the trained model.
    code: OwnCode = field(default_factory=OwnCode)
    class_counts: np.ndarray | None = None  # Noisy ones, if the ledger has paid for them.
    top_share: float | None = None  # Of the rows, for which the trained model is to predict the positive class.
    query_key: int | None = field(default=None, repr=False)  # As in `RunConfig`.

    @property
    def recipe(self) -> Recipe:
        """How the mechanism optimises."""
        return self.mechanism.recipe

    @property
    def spent_before(self) -> Entries:
        """All that is spent on these rows beside the steps of this run."""
        return (*self.inherited.spent, *self.preprocessing)

    def keyed_seed(self, seed: int | None) -> int | None:
        """The seed, keyed by the rows, the model and the recipe. Names are left out, so spelling changes nothing."""
        if seed is None:
            return None
        rows, spec, noise = self.rows, self.model.spec, self.mechanism.noise
        names: Any = {
            "label": True,
            "classes": True,
            "labels": True,
            "text": True,
            "decimal": True,
            "features": {"__all__": {"name"}},
        }
        left_out: Any = {"layout": names, "arch": True, "text_encoder": True, "pretrained": {"name", "revision"}}
        described = spec.model_dump_json(exclude=left_out)
        users = None if rows.users is None else rows.users.codes
        recipe = self.recipe.model_dump_json(), self.mechanism.units, noise and noise.model_dump_json()
        records = rows.as_hashed() if spec.text_encoder else rows.x
        return keyed(seed, records, rows.y, users, described, recipe)

    def noise_seed(self) -> int | None:
        """The seed of the steps. Two private runs share it only if they are the same run."""
        if self.seed is None or self.mechanism.noise is None:
            return self.seed
        weights = [each.cpu().float().numpy() for each in self.model.net.state_dict().values()]
        seed = keyed(self.keyed_seed(self.seed), *weights)
        return seed if self.precision == "float32" else keyed(seed, self.precision)

    @property
    def precision(self) -> str:
        """Of the model's passes in training: float32 or bfloat16."""
        spec, wanted = self.model.spec, self.runtime.precision
        needs_float32 = bool(spec.feature_norm or spec.personal)  # A bound for exact steps, or heads solved in a step.
        if wanted == "bfloat16" and needs_float32:
            raise InputError("--precision bfloat16 cannot go with --hidden-state or --personal-heads. Leave it out.")
        # bfloat16 keeps under three digits of a table's numbers, and of a predicted amount.
        if wanted == "auto" and (needs_float32 or spec.layout.features or spec.layout.amounts):
            return "float32"
        return choose_precision(wanted, self.model.trainable(), find_device(self.runtime.device))

    def with_recipe(self, **changes: Any) -> "FitSpec":
        """A copy with these fields of the recipe changed."""
        return replace(self, mechanism=self.mechanism.with_recipe(**changes))

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether each row needs a loss of its own. A twin on records may apply the user's loss to a whole batch."""
        return self.mechanism.noise is not None or self.mechanism.unit == "user"

    def loss(self) -> Loss:
        """What is minimised."""
        return on_batches(chosen_loss(self.model.spec, self.code.loss, self.recipe.class_weight, self.keeps_rows_apart))

    def privacy(self) -> Privacy:
        """What `fit` spends on this plan, with all that came before."""
        mechanism = self.mechanism
        if mechanism.noise is None:
            return Privacy.none()
        assert not self.recipe.balance or BALANCE in [each.entry.name for each in self.reserved]
        privacy = mechanism.privacy((*self.spent_before, mechanism.entry()))
        privacy = with_earlier_stages(privacy, (*self.preprocessing, mechanism.entry()), self.inherited.stages)
        privacy = privacy.with_known(user_column=self.user_column)
        privacy = privacy.with_caveats(*self.caveats, *mechanism.caveats())
        return privacy if self.seed is None else privacy.with_caveats(notices.caveat("seeded"))

    def charge(self, kind: Kind = "model", is_resumed: bool = False) -> None:
        """Pay any account for this plan. A run without noise has no ε to pay."""
        noise = self.mechanism.noise
        if not (noise and noise.multiplier):
            return
        stages = self.inherited.stages if self.inherited.spent else ()
        spend = Spend(
            ledger=(*self.preprocessing, self.mechanism.entry()),
            delta=noise.delta,
            unit=unit_of(self.user_column),
            kind=kind,
            earlier=tuple(stage.ledger for stage in stages if stage.ledger),
            is_seeded=self.seed is not None and kind == "model",
            is_resumed=is_resumed,
        )
        charge(spend)

    def afresh(self, mechanism: Mechanism, seed: int, rows: Rows | None = None) -> "FitSpec":
        """A plan for another model of the same kind, as this one could have begun."""
        model = untrained_copy(self.model, seed, self.public_weights)
        rows = self.rows if rows is None else rows
        return FitSpec(model, rows, mechanism, self.runtime, seed, public_weights=self.public_weights, code=self.code)

    def twin(self, seed: int, lr: float | None = None) -> "FitSpec":
        """The same architecture, rows, batches and steps, without clipping, noise or the remedies for them.

        Its preprocessing is learnt without noise too.
        Earlier private training on these rows counts among the steps. Without `lr`, a rate is searched for.
        """
        steps = self.recipe.steps + self.inherited.steps_on_these_rows
        if self.code.optimizer and lr is None:
            lr = _own_learning_rate(self.code.optimizer)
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
        budget = Budget(max(epsilon, 1e-6), mechanism.noise.delta, mechanism.replaces)
        spec = self.afresh(mechanism, seed)
        wanted = Wanted(spec._has_own_encoding, spec._has_own_centring, self.calibration, mechanism.recipe.balance)
        return prepared(spec, budget, seed, wanted)

    @property
    def calibration(self) -> Calibration | None:
        """What of its outputs is corrected after a private run."""
        spec, recipe, noise = self.model.spec, self.recipe, self.mechanism.noise
        task = task_of(spec.layout)
        if not task.has_classes:
            if recipe.loss or recipe.adversarial or not task.has_label:
                return None
            return "level and confidence" if task.has_probabilities and spec.arch == "interactions" else "level"
        kind = kind_of(spec.layout)
        is_plain = spec.arch in ("linear", "interactions", "mlp") and not (spec.personal or spec.feature_norm)
        aims_elsewhere = recipe.class_weight or recipe.loss or recipe.adversarial
        if not is_plain or aims_elsewhere or kind.is_picture or kind.has_known_features:
            return None
        is_honest = recipe.clipping == "flat" and keeps_confidence(noise.clip if noise else None, spec)
        return "level" if is_honest else "level and confidence"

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
        device = find_device(self.runtime.device)
        return Inputs(self.model.move_to(device), self.rows, device)


def with_own_code(mechanism: Mechanism, code: OwnCode) -> Mechanism:
    """The mechanism, with a recipe that tells of the user's loss and optimizer."""
    if code.loss is not None:
        if mechanism.recipe.class_weight:
            raise InputError("--loss and --class-weight exclude each other. Put the weights in the loss.")
        mechanism = mechanism.with_recipe(loss=code.loss if isinstance(code.loss, str) else "given in Python")
    if code.optimizer:
        mechanism = mechanism.with_recipe(lr=mechanism.recipe.lr or _own_learning_rate(code.optimizer))
    return mechanism


def own_optimizer(factory: Any, parameters: list[nn.Parameter]) -> "torch.optim.Optimizer":
    """What the user's function, or the `file.py:name` of one, makes of these parameters."""
    factory = load_object(factory, "--optimizer") if isinstance(factory, str) else factory
    try:
        optimizer = factory(parameters)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(
            f"The optimizer could not be made ({type(error).__name__}: {brief(error)}). Give a function of the "
            "parameters, such as `lambda parameters: torch.optim.RMSprop(parameters, lr=0.01)`."
        ) from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"The optimizer's function returned {type(optimizer).__name__}, not a torch optimizer.")
    return optimizer


def _own_learning_rate(factory: Any) -> float:
    return float(own_optimizer(factory, [nn.Parameter(torch.zeros(2, 2))]).param_groups[0]["lr"])


def schedule_fit(start: Start, config: RunConfig) -> FitSpec:
    """The plan before any noise is chosen, which is all that its twin depends on."""
    model, rows = start.model, start.dataset.train
    model.set_decision(_decision(config.decision, model.spec))
    if centring := wanted_centring(start, config):
        model.set_centring(centring)
    mechanism = with_own_code(
        MECHANISMS[config.mechanism].scheduled(config, model.spec, rows, _units(start.dataset, config)), config.code
    )
    caveats = [*_data_caveats(start, config), *start.inherited.caveats]
    comes_from_the_user = not model.spec.is_builtin and not start.inherited.stages
    if model.spec.backbone or model.spec.text_encoder or model.spec.pretrained or comes_from_the_user:
        caveats.append(notices.caveat("public-start"))
    # A frozen body stays in the model, so there is nothing to remember.
    remembers = start.is_public and not model.spec.head_only
    public_weights = copy.deepcopy(model.net.state_dict()) if remembers else None
    spec = FitSpec(model, rows, mechanism, config.runtime, config.seed, start.inherited, public_weights, tuple(caveats))
    return replace(
        spec,
        user_column=start.dataset.user_column,
        code=config.code,
        preprocessing=start.dataset.ledger,
        query_key=config.query_key,
        top_share=config.decision.top_share,
    )


def _decision(options: DecisionOptions, model: ModelSpec) -> Decision | None:
    """The threshold of a top share is only found after training."""
    if not options.decides:
        return None
    layout = model.layout
    positives = set(positives_for(options, task_of(layout), layout.classes, layout.labels))
    if len(positives) > 1 or (options.top_share and (layout.labels or model.personal or model.feature_norm)):
        raise InputError(
            "This model cannot store that decision: it has one threshold for all its labels and users, and "
            "--hidden-state allows no query of it. Give --threshold here, or --top-share to `predict` and `audit`."
        )
    return Decision(positive=positives.pop(), threshold=options.threshold or 0.5)


def _units(dataset: Dataset, config: RunConfig) -> int | None:
    return config.privacy.records or dataset.units


def _data_caveats(start: Start, config: RunConfig) -> list[Notice]:
    """They follow from the options and the kind of data, and never from the rows."""
    dataset, spec = start.dataset, start.model.spec
    caveats = list(dataset.caveats)
    if spec.preprocessing or spec.backbone or not spec.layout.center:  # The measured scale is not what it uses.
        caveats = [each for each in caveats if each.code != "scale-from-data"]
    if config.learns_preprocessing:
        return [notices.caveat("public-facts"), *caveats]
    return caveats if dataset.is_standard or config.privacy.records else [notices.caveat("count-from-data"), *caveats]


def counted(start: Start, config: RunConfig) -> Start:
    """The start with a number of units that may be released. A data set that studies share has none yet."""
    dataset, mechanism = start.dataset, MECHANISMS[config.mechanism]
    units, unit = mechanism.count_units(dataset.train), "user" if dataset.train.users else "row"
    warn_if_far_off(config.privacy.records, units, unit)
    if dataset.is_standard or _units(dataset, config):
        return start
    survey = survey_for(config, start.inherited.spent, kind_of(dataset.layout).has_columns)
    if survey is None:
        return start
    survey.ledger.key_to(dataset.train.x, dataset.train.y)
    survey.count(units, unit)
    return replace(start, dataset=replace(dataset, units=survey.units, ledger=survey.ledger.entries))


def budget_for(spec: FitSpec, config: RunConfig) -> Budget:
    """What the queries of this plan take their shares of."""
    mechanism = spec.mechanism
    if config.privacy.sigma is None:
        return budget_of(config, spec.inherited.spent, mechanism.units)
    with notices.ignored():
        noised = mechanism.with_noise(config.privacy, spec.model.spec, ())
    assert noised.noise is not None
    epsilon = spent_by((noised.entry(),), noised.noise.delta).epsilon
    expect(Price(epsilon, noised.noise.delta))
    return budget_on_top(config, epsilon, mechanism.units)


def prepared(spec: FitSpec, budget: Budget, seed: int | None, wanted: Wanted) -> FitSpec:
    """The plan with its preprocessing learnt, and with every entry that is not a step."""
    ledger = Ledger(budget, keyed(spec.keyed_seed(seed), budget.epsilon, budget.delta, len(spec.spent_before)))
    rows, units = spec.rows, spec.mechanism.units
    if wanted.encoding:
        spec = replace(spec, model=learn_privately(spec.model, rows, units, ledger, spec.seed))
    if wanted.choices:
        spec = replace(spec, model=choose_model(spec.model, wanted.choices, rows, units, ledger, spec.seed))
    if wanted.centring:
        centre_privately(spec.inputs(), units, ledger)
    task = task_of(spec.model.spec.layout)
    if wanted.calibration and task.has_probabilities and was_tested((*spec.preprocessing, *ledger.entries)):
        # A network needs it, and the entries must not depend on whether one was chosen.
        wanted = wanted._replace(calibration="level and confidence")
    if wanted.calibration and not task.has_classes:
        if wanted.calibration != "level":
            reserve_confidence(ledger)
        ledger.reserve(
            task.level_entry, task.level_share(ledger, units, spec.model.spec.layout), times=task.level_answers
        )
        wanted = wanted._replace(calibration=None)
    if (wanted.calibration or wanted.balance) and spec.class_counts is None:
        classes = len(spec.model.spec.layout.classes)
        spec = replace(spec, class_counts=count_classes(rows.y, unit_weights(rows), classes, ledger))
    if wanted.calibration:
        assert spec.class_counts is not None
        left = (budget.after((*spec.preprocessing, *ledger.entries)).mu / budget.mu) ** 2
        reserve_calibration(ledger, spec.class_counts, wanted.calibration != "level", left)
    if wanted.balance:
        reserve_balance(ledger)
    if wanted.top_share:
        reserve_threshold(ledger, wanted.top_share, units)
    return replace(spec, preprocessing=(*spec.preprocessing, *ledger.entries), reserved=ledger.reserved)


def choices_of(spec: FitSpec, config: RunConfig) -> Choices:
    """What this plan leaves open about its model."""
    return Choices.of(spec.model.spec, config, spec.recipe.steps)


def as_if_chosen(spec: FitSpec, config: RunConfig) -> FitSpec:
    """The plan with the architecture and link that a private run would choose, for a model that claims no privacy."""
    choices = choices_of(spec, config)
    if not choices:
        return spec
    budget = budget_for(spec, config) if config.is_private else _AMPLE_BUDGET
    with notices.ignored():
        chosen = prepared(spec, budget, config.audit_seed, Wanted(encoding=True, choices=choices)).model.spec
    own = spec.model.spec
    own = own.replace(arch=chosen.arch, layout=own.layout.with_known(amounts=chosen.layout.amounts))
    return replace(spec, model=build_classifier(own))


def plan_fit(start: Start, config: RunConfig, class_counts: np.ndarray | None = None) -> FitSpec:
    """The plan that trains `start` by `config`, with its preprocessing learnt, defaults filled in and noise calibrated.

    The plan's model may be a new one. `class_counts` are noisy ones that the start's ledger has paid for.
    """
    spec = plan_before_noise(start, config, class_counts)
    if not config.is_private:
        return spec
    return replace(spec, mechanism=spec.mechanism.with_noise(config.privacy, spec.model.spec, spec.spent_before))


def plan_before_noise(start: Start, config: RunConfig, class_counts: np.ndarray | None = None) -> FitSpec:
    """That plan, before its steps get their noise and a private run its learning rate."""
    spec = replace(schedule_fit(counted(start, config), config), class_counts=class_counts)
    encodes, centres = spec.model.spec.preprocessing == "pending", wanted_centring(start, config) is not None
    if not config.is_private:
        if encodes:
            spec = as_if_chosen(spec, config)
            spec = replace(spec, model=untrained_copy(without_noise(spec.model, spec.rows), spec.seed))
        if centres:
            centre_exactly(spec.inputs())
        privacy = config.privacy
        if any((privacy.sigma, privacy.epsilon, privacy.delta, privacy.clip)) or config.training.clipping != "flat":
            notices.warn("clipping-unused")
        return spec
    has_classes = task_of(spec.model.spec.layout).has_classes
    calibration = spec.calibration if config.learns_preprocessing or not has_classes else None
    if calibration and has_classes and not keeps_confidence(config.privacy.clip, spec.model.spec):
        calibration = "level and confidence"
    wanted = Wanted(encodes, centres, calibration, spec.recipe.balance, choices_of(spec, config), spec.top_share)
    if any(wanted) or spec.inherited.spent:  # After earlier stages the budget is checked even if no query needs it.
        spec = prepared(spec, budget_for(spec, config), seed_for_queries(config), wanted)
    return spec
