"""`audit`: running each audit that applies to a subject."""

import os
from collections.abc import Callable
from typing import Annotated, Literal, TypeVar

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from dpaudit import notices
from dpaudit.audits.attack import Robustness, measure_robustness
from dpaudit.audits.disparity import Disparity, check_options, full_disparity_of, has_long_tail
from dpaudit.audits.effects import Effects, effects_of
from dpaudit.audits.figures import Figures
from dpaudit.audits.fnr import Fnr, measure_fnr
from dpaudit.audits.membership import Membership, measure_membership
from dpaudit.audits.noisy.published import NoisyReport, disparity_of_subject, is_releasable
from dpaudit.config.commands import AttackOptions
from dpaudit.config.settings import Settings
from dpaudit.errors import InputError
from dpaudit.evaluation.decisions import decision_on
from dpaudit.evaluation.opening import attach_baseline
from dpaudit.evaluation.predict import Network
from dpaudit.evaluation.subject import Subject
from dpaudit.results import Result
from dpaudit.studies.explain import CAUSE_RUNS, Cause, measure_cause
from dpaudit.studies.findings import findings
from dpaudit.studies.remedy.result import Repair
from dpaudit.studies.retraining import SPREAD_RUNS, attach_repeats, table_of_recipe
from dpaudit.studies.train import Training


class AuditResult(Result):
    """A section that could not run is null, and `skipped` says why."""

    command: Literal["audit"] = "audit"
    findings: list[str]
    train: Training | None = None
    disparity: Disparity
    fnr: Fnr | None
    attack: Robustness | None
    membership: Membership | None = None
    explain: Cause | None = None
    remedy: Repair | None = None
    effects: Effects | None = None  # For a table model with knots.
    skipped: dict[str, str]
    # The files that it is written to, for the terminal's summary to point at.
    reports: Annotated[SkipJsonSchema[list[str]], Field(exclude=True, repr=False)] = []  # noqa: RUF012


Section = TypeVar("Section")


def further_runs(settings: Settings, needs_spread: bool) -> int:
    """The private models that an audit trains beside its subject."""
    has_baseline = settings.baseline or settings.twin or "twin" not in settings.skip
    usual = SPREAD_RUNS if needs_spread and has_baseline else CAUSE_RUNS if settings.explain else 1
    runs = settings.seeds if settings.seeds and settings.seeds > 1 else usual
    return runs - 1 + settings.remedy + settings.membership * settings.references_trained


def audit_subject(
    subject: Subject,
    settings: Settings,
    needs_spread: bool,
    training: Training | None = None,
    find_repair: Callable[[], Repair] | None = None,
) -> tuple[AuditResult, Figures]:
    """`training` describes the run, if the subject was trained for this audit.

    With --seeds, the recipe is judged, and not this one model. With `needs_spread`, the costs' intervals allow for
    training again.
    """
    seeds, twin_lr, attacking = settings.seeds or 1, settings.twin_lr, settings.section(AttackOptions)
    skipped: dict[str, str] = {}

    def section(name: str, run: Callable[[], Section]) -> Section | None:
        if name in settings.skip:
            skipped[name] = f"--skip {name} was given."
            return None
        try:
            subject.require_network("It")
            return run()
        except InputError as error:
            skipped[name] = str(error)
            return None

    if training:  # A top share has become the model's threshold, and that is what will be shipped.
        settings = settings.replace(top_share=None)
    check_options(subject, settings)
    if settings.decides and subject.is_network and subject.examples.task.has_classes:
        subject.decide_at(decision_on(subject.examples, settings))  # The attack then aims at the decision.
    if settings.baseline or settings.twin:
        attach_baseline(subject, settings)  # It was asked for by name, so a failure is an error.
    elif subject.privacy.is_non_private:
        skipped["twin"] = "The model is not private, so there is no cost of privacy to measure."
    else:
        section("twin", lambda: attach_baseline(subject, settings.replace(twin=True)))
    if seeds > 1:
        attach_repeats(subject, seeds, twin_lr, None if "attack" in settings.skip else attacking)
    # The cause rests on further runs anyway, and both sections must give a cost the same interval.
    cause_runs = (settings.seeds or CAUSE_RUNS) if settings.explain else 1
    runs = seeds if seeds > 1 else SPREAD_RUNS if needs_spread else cause_runs
    recipe = table_of_recipe(subject, runs, twin_lr) if runs > seeds else None
    disparity = full_disparity_of(subject, settings, recipe)
    if not subject.is_network and has_long_tail(subject):
        skipped["typicality"] = f"It needs a PyTorch model's features, and {subject.name} gives only answers."
    elif has_long_tail(subject) and subject.model.spec.takes_tokens:
        skipped["typicality"] = "It needs fixed features, and this model trains on tokens."
    fnr = section("fnr", lambda: measure_fnr(subject, what_if=training is None))
    attack = section("attack", lambda: measure_robustness(subject, attacking))
    membership = None
    if settings.membership:
        membership = section("membership", lambda: measure_membership(subject, settings))
    cause = None
    if settings.explain:
        # The lead of another kind of model is not all due to clipping and noise, so a twin's is split instead.
        audited = None if subject.baseline and not subject.baseline.network else disparity.table
        cause = section("explain", lambda: measure_cause(subject, runs, twin_lr, fnr, audited))
        if cause and audited is None:
            notices.warn("cause-against-twin")
    repair = section("remedy", find_repair) if find_repair else None
    figures = Figures(subject.privacy, disparity, fnr, attack, membership)
    result = AuditResult(
        findings=findings(figures, cause, repair),
        disparity=disparity,
        fnr=fnr,
        attack=attack,
        skipped=skipped,
        reports=list(settings.report),
        **subject.common(),
    )
    if settings.membership:
        result = result.replace(membership=membership)
    if settings.explain:
        result = result.replace(explain=cause)
    if find_repair:
        result = result.replace(remedy=repair)
    effects = effects_of(subject.predictor.model) if isinstance(subject.predictor, Network) else None
    return result.with_known(train=training, effects=effects), figures


_NOT_COVERED = {
    "twin": "--report-epsilon cannot cover a model that is not private.",
    "fnr": "--report-epsilon cannot cover it, since it reads the exact training rows.",
    "attack": "--report-epsilon cannot cover it, since the attack's ranges and checks come from the exact rows.",
}


def noisy_audit(subject: Subject, settings: Settings, report: NoisyReport, is_new: bool) -> tuple[AuditResult, Figures]:
    """The parts of an audit that can be published. The subject `is_new` if it was trained for this audit."""
    disparity, common = disparity_of_subject(subject, settings.replace(top_share=None) if is_new else settings, report)
    figures = Figures(subject.privacy, disparity)
    result = AuditResult(
        findings=findings(figures),
        disparity=disparity,
        fnr=None,
        attack=None,
        skipped=_NOT_COVERED,
        reports=[os.path.basename(path) for path in settings.report],
        **common,
    )
    if subject.is_network and is_releasable(subject.privacy):  # The curves follow from the release alone.
        result = result.with_known(effects=effects_of(subject.model))
    return result, figures
