"""Running `remedy`: search, train the winner, and only then look at the test rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from dpaudit import notices
from dpaudit.attacks.run import attack_rows
from dpaudit.attacks.spec import AttackSpec
from dpaudit.audits.repair.result import Repair, Tested
from dpaudit.data.assemble import load_source, training_dataset
from dpaudit.data.dataset import Source
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.partitions import partitions_of
from dpaudit.evaluation.predict import predict
from dpaudit.evaluation.slices import breakdown, overall
from dpaudit.evaluation.worst import large_enough, worst_slice
from dpaudit.privacy.ledger import extra_delta, spent_by
from dpaudit.privacy.statement import Privacy
from dpaudit.studies.public_data import require_disjoint
from dpaudit.studies.remedy.scoring import Judge, values_of
from dpaudit.studies.remedy.search import Choice, Search
from dpaudit.studies.remedy.spec import RemedySpec
from dpaudit.studies.remedy.trials import Ground, usual_plan
from dpaudit.subject.baseline import attach_baseline
from dpaudit.subject.spec import BaselineSpec
from dpaudit.subject.subject import Subject
from dpaudit.subject.training import train_and_save, train_from
from dpaudit.training.mechanisms import MECHANISMS
from dpaudit.training.plan import plan_fit
from dpaudit.training.spec import TrainingSpec


def find_remedy(source: Source, spec: RemedySpec, before: Subject | None = None) -> tuple[Repair, Subject]:
    """The repair, and the model that it ends with. `before` is the model to improve on, if it is trained already."""
    _check(spec.training)
    ground = _ground(source, spec.data, spec)
    searched = ground
    if spec.public_data:
        public = spec.data.replace(data=spec.public_data, test_data=None)
        public_source = load_source(public)
        require_disjoint(ground.dataset, public_source, public, spec.public_data)
        searched = _ground(public_source, public, spec)
    choice = Search(searched, spec).choose()
    options: dict[str, Any] = {}
    if choice.winner:
        asked = choice.winner.remedy.applied_to(spec.training)
        rate = usual_plan(ground.start(asked), asked).recipe.lr or 0
        options = choice.winner.remedy.options | {"lr": float(f"{rate * choice.winner.lr_factor:.3g}")}
        after = _final_run(ground, asked.with_recipe(lr=options["lr"]), spec)
        other_noise = spec.training.for_repeat(1)
        before = before or train_from(ground.start(other_noise), other_noise).subject
    else:
        before = after = before or _final_run(ground, spec.training, spec)
    return _repair(choice, options, before, after, ground.attack, spec), after


def _check(asked: TrainingSpec) -> None:
    mechanism = MECHANISMS[asked.mechanism]
    if not asked.is_private:
        raise InputError("remedy repairs a private recipe at the same ε, and this one has no privacy.")
    if mechanism.has_heads or mechanism.replaces:
        raise InputError(
            "No remedy goes with --personal-heads or --hidden-state. Compare settings with `dpaudit sweep`."
        )


def _ground(source: Source, data: DataSpec, spec: RemedySpec) -> Ground:
    dataset = training_dataset(source, data)
    attack = None
    if spec.goal == "robustness":
        radius = max(spec.attack.radii_for_study(dataset.layout))
        attack = replace(spec.attack, radii=(radius,), accuracy_only=True)
    return Ground(dataset, data, source if spec.training.model.init else None, attack)


def epsilon_of_recipe(source: Source, spec: RemedySpec) -> float:
    """The ε of a recipe that names its noise."""
    with notices.ignored():
        epsilon = plan_fit(_ground(source, spec.data, spec).start(spec.training), spec.training).privacy().epsilon
    assert epsilon is not None
    return epsilon


def _final_run(ground: Ground, asked: TrainingSpec, spec: RemedySpec) -> Subject:
    start = ground.start(asked)
    if not spec.public_data:
        caveats = (*start.inherited.caveats, notices.caveat("chosen-on-private-data"))
        start = replace(start, inherited=replace(start.inherited, caveats=caveats))
    return train_and_save(start, ground.data, asked, spec.saving).subject


def _repair(
    choice: Choice,
    options: dict[str, Any],
    before: Subject,
    after: Subject,
    attack: AttackSpec | None,
    spec: RemedySpec,
) -> Repair:
    tested_before, values_before, table = _tested(before, attack, spec)
    tested_after, values_after, _ = (
        (tested_before, values_before, table) if after is before else _tested(after, attack, spec)
    )
    gain, gain_ci = Judge.of(spec.goal, table, smooth=False).gain(values_before, values_after)
    runs = [before.privacy] if after is before else [before.privacy, after.privacy]
    runs += [] if spec.public_data else choice.spent
    epsilon, delta = _composed(runs)
    was_written = after.name == spec.saving.out
    repair = Repair(
        goal=spec.goal,
        max_accuracy_loss=spec.max_accuracy_loss,
        searched_on="public data" if spec.public_data else "validation rows",
        validation_rows=choice.validation_rows,
        cause=choice.cause,
        candidates=choice.candidates,
        chosen=choice.winner.remedy.name if choice.winner else None,
        options=options,
        before=tested_before,
        after=tested_after,
        gain=gain,
        gain_ci=gain_ci,
        checkpoint=spec.saving.out if was_written else None,
        private_runs=len(runs),
        composed_epsilon=epsilon,
        composed_delta=delta,
    )
    return repair.with_known(radius=attack and attack.radii[0], release=spec.saving.release if was_written else None)


def _tested(subject: Subject, attack: AttackSpec | None, spec: RemedySpec) -> tuple[Tested, np.ndarray, Examples]:
    """A model's figures, each row's value for the goal, and the table of the rows that those values are for."""
    examples, twin, survives = subject.examples, None, None
    if spec.goal == "cost-gap":
        if subject.baseline is None:
            attach_baseline(subject, BaselineSpec(twin=True))
        assert subject.baseline is not None
        examples, twin = examples.beside(subject.baseline.examples), subject.baseline.examples.correct
    slices = breakdown(examples, partitions_of(examples))
    worst = worst_slice(large_enough(slices.measured_slices))
    tested = Tested(**slices.fields(), worst=worst, privacy=subject.privacy)
    if attack:
        rows = subject.dataset.test.take(attack.sample(len(examples)))
        examples = predict(subject.model, rows, subject.device)
        (attacked,) = attack_rows(subject.model, rows, examples, list(attack.radii), attack, subject.device)
        if attacked.masking:
            notices.warn("gradients-masked", reason=attacked.masking)
        tested, survives = tested.replace(robust=overall(attacked.examples)), attacked.examples.correct
    values = values_of(spec.goal, examples.correct, twin, survives)
    if spec.goal == "cost-gap":
        tested = tested.replace(cost_gap=-Judge.of(spec.goal, examples, smooth=False).score(values))
    return tested, values, examples


def _composed(runs: list[Privacy]) -> tuple[float, float]:
    """The ε of all runs together. Each one's category lists take a δ of their own, which adds to that of one run."""
    ledger = tuple(entry for privacy in runs for entry in privacy.ledger or ())
    delta = max(privacy.delta or 0 for privacy in runs) + extra_delta(ledger)
    # The accountant takes a limited number of distinct stretches, so full-batch looks are first merged into one.
    whole = [entry for entry in ledger if entry.sample_rate == 1]
    merged = [entry for entry in ledger if entry.sample_rate != 1]
    if whole:
        multiplier = sum(entry.steps / entry.noise_multiplier**2 for entry in whole) ** -0.5
        merged.append(whole[0].replace(noise_multiplier=multiplier, steps=1, delta=extra_delta(whole) or None))
    return spent_by(tuple(merged), delta).epsilon, delta
