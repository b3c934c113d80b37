"""Running `remedy`: search, train the winner, and only then look at the test rows."""

import copy
import secrets
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from dpaudit import notices
from dpaudit.audits.attack.run import attack_rows, attack_sample, study_radii
from dpaudit.config.commands import AttackOptions, BaselineOptions, SaveOptions
from dpaudit.config.run import RunConfig
from dpaudit.config.settings import Settings
from dpaudit.data.dataset import Dataset, Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.loading import load_source, training_dataset
from dpaudit.errors import InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.opening import attach_baseline
from dpaudit.evaluation.partitions import partitions_of
from dpaudit.evaluation.predict import predict
from dpaudit.evaluation.slices import breakdown, large_enough, overall, worst_slice
from dpaudit.evaluation.subject import Subject
from dpaudit.privacy.charging import Spend, charge, unit_of
from dpaudit.privacy.ledger import extra_delta, spent_by
from dpaudit.privacy.statement import USUAL_DELTA
from dpaudit.studies.public_data import require_disjoint
from dpaudit.studies.remedy.candidates import UNCHANGED, Judge, Remedy, errors_for
from dpaudit.studies.remedy.private_search import PrivateSearch
from dpaudit.studies.remedy.public_search import Choice, Ground, Search, usual_plan
from dpaudit.studies.remedy.result import Repair, Tested
from dpaudit.studies.train import Trained, train_and_save, train_from
from dpaudit.tasks import task_of
from dpaudit.training.building import new_model
from dpaudit.training.mechanisms import MECHANISMS
from dpaudit.training.plan import FitSpec, plan_fit
from dpaudit.training.start import Start, starting_point


def find_remedy(
    source: Source, settings: Settings, saving: SaveOptions, before: Subject | None = None, net: nn.Module | None = None
) -> tuple[Repair, Subject, Trained | None]:
    """The repair, the model that it ends with, and that model's run if it is new.

    `before` is the model to improve on, if it is trained already. `net` is a network of the user's own.
    With --public-data, the search reads no private row and costs no ε.
    """
    if before and not len(before.dataset.train):
        raise InputError(f"The data is not what {before.name} was trained on, so no repair could be compared with it.")
    if before and any(each.code == "rows-chosen" for each in before.dataset.caveats) and not settings.simulate_users:
        notices.warn("before-trained-again", file=before.name)
        before = None
    config = settings.run_config()
    task_of(before.dataset.layout if before else config.data).require_label("dpaudit remedy")
    _check(config)
    start = starting_point(source, config, net)
    if before and len(before.dataset.test) != len(start.dataset.test):
        raise InputError(f"This run named other classes than {before.name} has. List them all with --classes.")
    config = _held_to_epsilon(start, config)
    attack = _attack_on(start.dataset, settings)
    search = (
        _PublicSearch(start, config, settings, net)
        if settings.public_data
        else PrivateSearch(start, config, settings, attack)
    )
    choice = search.choose()
    settings = settings.replace(goal=choice.goal)
    if before and not choice.winner:
        if spent := choice.spent or start.dataset.ledger:  # No new model has it in its ledger.
            delta = before.privacy.delta or USUAL_DELTA
            charge(Spend(ledger=spent, delta=delta, unit=unit_of(start.dataset.user_column), kind="study"))
        return _repair(choice, {}, before, before, attack, settings, saving, is_new=False), before, None
    remedy = choice.winner.remedy if choice.winner else UNCHANGED
    final_start, plan = search.final(remedy)
    trained = train_and_save(final_start, remedy.applied_to(config), saving, plan)
    after, options = trained.subject, {}
    if choice.winner:
        options = remedy.options | {"lr": plan.recipe.lr}
        before = before or train_from(start, config.for_repeat(1)).subject
    return _repair(choice, options, before or after, after, attack, settings, saving), after, trained


class _PublicSearch:
    """The full search, by exact scores on rows that need no protection."""

    def __init__(self, start: Start, config: RunConfig, settings: Settings, net: nn.Module | None) -> None:
        assert settings.public_data is not None
        self.start, self.config, self.settings, self.lr_factor = start, config, settings, 1.0
        data = config.data.replace(data=settings.public_data, test_data=None)
        source = load_source(data)
        require_disjoint(start.dataset, source, data, settings.public_data)
        dataset = training_dataset(source, data)
        attack, token = _attack_on(dataset, settings), None if net is None else secrets.token_hex()
        self.ground = Ground(dataset, data, source if config.model.init else None, attack, net, token)

    def choose(self) -> Choice:
        choice = Search(self.ground, self.config.with_options(records=None), self.settings).choose()
        self.lr_factor = choice.winner.lr_factor if choice.winner else 1.0
        return choice

    def final(self, remedy: Remedy) -> tuple[Start, FitSpec]:
        config = remedy.applied_to(self.config)
        is_same_network = config.model == self.config.model
        model = copy.deepcopy(self.start.model) if is_same_network else new_model(self.start.dataset, config)
        start = replace(self.start, model=model)
        plan = plan_fit(start, config)
        assert plan.recipe.lr is not None
        return start, plan.with_recipe(lr=float(f"{self.lr_factor * plan.recipe.lr:.3g}"))


def _check(config: RunConfig) -> None:
    mechanism = MECHANISMS[config.mechanism]
    if not config.is_private:
        raise InputError("remedy repairs a private recipe at the same ε, and this one has no privacy.")
    if mechanism.has_heads or mechanism.replaces:
        raise InputError(
            "No remedy goes with --personal-heads or --hidden-state. Compare settings with `dpaudit sweep`."
        )


def _attack_on(dataset: Dataset, settings: Settings) -> AttackOptions | None:
    if settings.goal != "robustness":
        return None
    layout = kind_of(dataset.layout).for_release(dataset.layout)  # Its radius reaches the model's recipe.
    if not dataset.is_standard and any(each.code == "scale-from-data" for each in dataset.caveats):
        layout = layout.replace(bounds=None)
    return settings.section(AttackOptions).replace(radius=[max(study_radii(settings, layout))], accuracy_only=True)


def _held_to_epsilon(start: Start, config: RunConfig) -> RunConfig:
    """Remedies are held to the ε of a recipe that names its noise, and not to that noise."""
    if config.privacy.sigma is None:
        return config
    with notices.ignored():
        plan = usual_plan(start, config.with_options(balance=False))
    epsilon = plan.privacy().epsilon
    return config.with_options(sigma=None, epsilon=epsilon)


def _repair(
    choice: Choice,
    options: dict[str, Any],
    before: Subject,
    after: Subject,
    attack: AttackOptions | None,
    settings: Settings,
    saving: SaveOptions,
    is_new: bool = True,
) -> Repair:
    tested_before, values_before, table = _tested(before, attack, settings)
    tested_after, values_after, _ = (
        (tested_before, values_before, table) if after is before else _tested(after, attack, settings)
    )
    gain, gain_ci = Judge.of(settings.goal, table, smooth=False).gain(values_before, values_after)
    runs = [before.privacy] if after is before else [before.privacy, after.privacy]
    ledger = tuple(entry for privacy in runs for entry in privacy.ledger or ())
    if not is_new:  # A new model has the search in its ledger.
        ledger += choice.spent
    delta = max(privacy.delta or 0 for privacy in runs) + extra_delta(ledger)  # Each run's names take a δ of their own.
    was_written = after.name == saving.out
    repair = Repair(
        goal=settings.goal,
        max_accuracy_loss=settings.max_accuracy_loss,
        searched_on="public data" if settings.public_data else "training rows",
        validation_rows=choice.validation_rows,
        cause=choice.cause,
        candidates=choice.candidates
        if table.task.headline.is_rate and settings.goal != "auc"
        else [each.without_accuracy() for each in choice.candidates],
        chosen=choice.winner.remedy.name if choice.winner else None,
        options=options,
        before=tested_before,
        after=tested_after,
        gain=gain,
        gain_ci=gain_ci,
        checkpoint=saving.out if was_written else None,
        private_runs=(1 if after is before else 2) + choice.private_runs,
        composed_epsilon=spent_by(ledger, delta).epsilon,
        composed_delta=delta,
    )
    return repair.with_known(radius=attack and attack.radius[0], release=saving.release if is_new else None)


def _tested(subject: Subject, attack: AttackOptions | None, settings: Settings) -> tuple[Tested, np.ndarray, Examples]:
    """A model's figures, its errors for the goal, and the table of the rows that those are for."""
    examples, twin, under_attack = subject.examples, None, None
    if settings.goal == "cost-gap":
        if subject.baseline is None:
            attach_baseline(subject, BaselineOptions(twin=True))
        assert subject.baseline is not None
        examples, twin = examples.beside(subject.baseline.examples), subject.baseline.examples
    slices = breakdown(examples, partitions_of(examples), scored=settings.goal == "auc")
    worst = worst_slice(large_enough(slices.measured_slices))
    tested = Tested(**slices.fields(), worst=worst, privacy=subject.privacy)
    if attack:
        config = settings.run_config()
        rows = subject.dataset.test.take(attack_sample(len(examples), attack, config))
        examples = predict(subject.model, rows, subject.device)
        (attacked,) = attack_rows(subject.model, rows, examples, attack.radius, attack, config)
        if attacked.masking:
            notices.warn("gradients-masked", reason=attacked.masking)
        tested, under_attack = tested.replace(robust=overall(attacked.examples)), attacked.examples
    values = errors_for(settings.goal, examples, twin, under_attack)
    if settings.goal == "cost-gap":
        tested = tested.replace(cost_gap=-Judge.of(settings.goal, examples, smooth=False).score(values))
    return tested, values, examples
