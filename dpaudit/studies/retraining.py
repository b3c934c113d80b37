"""Training a subject's recipe again: as it was, with clipping alone, or without privacy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dpaudit import notices
from dpaudit.audits.attack.run import attack_radii
from dpaudit.config.commands import AttackOptions
from dpaudit.engine.mechanism import DEFAULT_EPSILON
from dpaudit.errors import DivergedError, InputError
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.subject import Repeat, Subject
from dpaudit.privacy.charging import Price
from dpaudit.studies.measuring import Measure, Measured
from dpaudit.training.mechanisms.base import Mechanism
from dpaudit.training.plan import FitSpec
from dpaudit.training.runs import Prepared, Run, Template, run_many

Arm = Literal["private", "clipped", "twin"]
SPREAD_RUNS = 4  # For a cost rule. With three, Student's margin is over half as wide again.


@dataclass(frozen=True)
class Rerun:
    """One more run. `lr_factor` multiplies the learning rate of a clipped one."""

    arm: Arm
    repeat: int
    lr_factor: float = 1.0
    twin_lr: float | None = None


@dataclass(frozen=True, kw_only=True)
class _Retraining(Run):
    template: Template
    rerun: Rerun
    epsilon: float

    def prepare(self) -> Prepared:
        seed = self.template.config.audit_seed * 1000 + 100 + self.rerun.repeat
        return self.template.derive(lambda plan: rerun_plan(plan, self.rerun, seed, self.epsilon))

    def prices(self) -> list[Price]:
        noise = self.template.plan.mechanism.noise
        return [Price(self.epsilon, noise.delta, "study")] if noise and self.rerun.arm == "private" else []


def retrain(
    subject: Subject, reruns: Sequence[Rerun], title: str, attack: AttackOptions | None = None
) -> list[Measured | None]:
    """Each run in order. One with a higher learning rate is None if it diverged."""
    plan = subject.fit_spec()
    if any(rerun.arm != "twin" for rerun in reruns) and not subject.privacy.is_non_private:
        plan = replace(plan, mechanism=_as_trained(subject, plan))
    template = Template.of(plan, subject.dataset, subject.stated, subject.code_key)
    # If the model cannot be attacked, the audit says why of the first run.
    measure = Measure(training_error=True, attack=attack, radii=attack_radii, attack_may_fail=True)
    epsilon = subject.privacy.epsilon or DEFAULT_EPSILON
    runs = [_Retraining(template=template, rerun=rerun, epsilon=epsilon, measure=measure) for rerun in reruns]
    outcomes = run_many(runs, subject.stated.runtime, title, tolerated=DivergedError)
    for rerun, outcome in zip(reruns, outcomes, strict=True):
        if outcome.error and rerun.lr_factor == 1:
            raise outcome.error
    return [None if each.error else Measured.of(each, subject.dataset) for each in outcomes]


def attach_repeats(subject: Subject, runs: int, twin_lr: float | None, attack: AttackOptions | None) -> None:
    """Train the subject's recipe until there are so many runs, and as many twins if it has one."""
    subject.repeats, twins = _further_runs(subject, runs, runs, twin_lr, attack)
    if subject.baseline:
        subject.baseline = replace(subject.baseline, repeats=twins)


def table_of_recipe(subject: Subject, runs: int, twin_lr: float | None) -> Examples | None:
    """The subject's table with further runs, beside as many twins, to show how much its cost of privacy varies.

    Of a model whose training cannot be repeated, only the twin is trained again. None if neither can be.
    """
    baseline, is_repeatable = subject.baseline, _is_repeatable(subject)
    if baseline is None or not (is_repeatable or baseline.kind == "twin"):
        return None
    own, twins = _further_runs(subject, runs if is_repeatable else 1, runs, twin_lr, None)
    others = Examples.of_runs([baseline.examples, *(each.examples for each in twins)])
    return Examples.of_runs([subject.examples, *(each.examples for each in own)]).beside(others)


def _further_runs(
    subject: Subject, runs: int, twins: int, twin_lr: float | None, attack: AttackOptions | None
) -> tuple[tuple[Repeat, ...], tuple[Repeat, ...]]:
    wanted = [Rerun("private", repeat) for repeat in range(1, runs)]
    if subject.baseline and subject.baseline.kind == "twin":
        wanted += [Rerun("twin", repeat, twin_lr=twin_lr) for repeat in range(1, twins)]
    found = retrain(subject, wanted, "Training again", attack)
    done = tuple(Repeat(run.examples, run.attacked) for run in found if run)
    return done[: runs - 1], done[runs - 1 :]


def _is_repeatable(subject: Subject) -> bool:
    try:
        with notices.ignored():
            _as_trained(subject, subject.fit_spec())
    except InputError:
        return False
    return True


def _as_trained(subject: Subject, plan: FitSpec) -> Mechanism:
    if len(subject.privacy.stages or ()) > 1 and subject.public_weights is None:
        raise InputError("The model was trained privately in several stages, so no one recipe can repeat it.")
    mechanism = subject.with_its_noise(plan.mechanism)
    if mechanism is None:
        raise InputError("Training this model again needs its noise and its steps. State --sigma, --clip and --lr.")
    return mechanism


def rerun_plan(plan: FitSpec, rerun: Rerun, seed: int, epsilon: float) -> FitSpec:
    """The plan of one arm. Without noise in the steps, there is none in the preprocessing either."""
    mechanism, noise = plan.mechanism, plan.mechanism.noise
    if rerun.arm == "twin":
        return plan.twin(seed, rerun.twin_lr)
    if noise is None:
        return plan.exactly_prepared(mechanism, seed)
    if rerun.arm == "private":
        return plan.privately_prepared(mechanism, seed, epsilon)
    assert plan.recipe.lr is not None
    silent = noise.replace(multiplier=0.0, count_multiplier=noise.count_multiplier and 0.0)
    clipped = replace(mechanism, noise=silent).with_recipe(lr=rerun.lr_factor * plan.recipe.lr)
    return plan.exactly_prepared(clipped, seed)
