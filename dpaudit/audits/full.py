"""Everything that applies, in one report."""

from collections.abc import Callable
from typing import Literal, TypeVar

from dpaudit.audits.baselines import attach_baseline
from dpaudit.audits.disparity import Disparity, measure_disparity
from dpaudit.audits.findings import findings
from dpaudit.audits.fnr import Fnr
from dpaudit.audits.fnr_measure import measure_fnr
from dpaudit.audits.long_tail import long_tail
from dpaudit.audits.membership import Membership
from dpaudit.audits.membership_runs import measure_membership
from dpaudit.audits.results import Result
from dpaudit.audits.robustness import Robustness, measure_robustness
from dpaudit.audits.rules import Figures
from dpaudit.audits.subject import Subject
from dpaudit.audits.train import Training
from dpaudit.errors import InputError

T = TypeVar("T")


class AuditResult(Result):
    """A section that could not run is null, and `skipped` says why."""

    command: Literal["audit"] = "audit"
    findings: list[str]
    train: Training | None = None
    disparity: Disparity
    fnr: Fnr | None
    attack: Robustness | None
    membership: Membership | None = None
    skipped: dict[str, str]


def disparity_of(subject: Subject, in_full: bool = False) -> Disparity:
    examples = subject.examples.beside(subject.baseline_examples)
    section = measure_disparity(examples, subject.settings.positive, subject.baseline, subject.warnings)
    if in_full and subject.settings.show_images and not subject.baseline:
        subject.warnings.append("--show-images needs --twin or --baseline, to tell which images privacy broke.")
    return section.model_copy(update=long_tail(subject, examples)) if in_full else section


def audit_subject(subject: Subject, training: Training | None = None) -> tuple[AuditResult, Figures]:
    skipped: dict[str, str] = {}

    def section(name: str, run: Callable[[Subject], T]) -> T | None:
        if name in subject.settings.skip:
            skipped[name] = f"--skip {name} was given."
            return None
        try:
            return run(subject)
        except InputError as error:
            skipped[name] = str(error)
            return None

    disparity_of(subject)  # Bad options should surface before the slow parts.
    if subject.settings.baseline or subject.settings.twin:
        attach_baseline(subject)
    elif subject.privacy.is_non_private:
        skipped["twin"] = "The model is not private, so there is no cost of privacy to measure."
    else:
        subject.settings = subject.settings.replace(twin=True)
        section("twin", attach_baseline)
    figures = Figures(
        subject.privacy,
        disparity=disparity_of(subject, in_full=True),
        fnr=section("fnr", lambda subject: measure_fnr(subject, what_if=training is None)),
        attack=section("attack", measure_robustness),
        membership=section("membership", measure_membership) if subject.settings.membership else None,
    )
    sections = {name: getattr(figures, name) for name in ("disparity", "fnr", "attack")}
    sections |= {"membership": figures.membership} if subject.settings.membership else {}
    sections |= {"train": training} if training else {}
    return AuditResult(findings=findings(figures), skipped=skipped, **sections, **subject.common()), figures
