"""A whole result that can be published, of a model or of a table of predictions.

Whatever reading the rows decides for all of them at once must be public, or be asked of the ledger, or be refused.
A refusal comes from the exact rows, so it is for the user alone, and no report is made.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dpaudit import notices
from dpaudit.audits.disparity import Disparity, DisparityResult, check_options, over_stored, warn_if_trained_on
from dpaudit.audits.noisy import noisy_disparity, report_survey
from dpaudit.audits.noisy.tables import quantiles_refused, refuse_quantiles
from dpaudit.audits.predictions import UNKNOWN_PRIVACY, read_predictions, tables_in
from dpaudit.config.run import DataConfig, DecisionOptions
from dpaudit.config.settings import Settings, flag_of
from dpaudit.data.names import MISSING, name_key
from dpaudit.data.survey import Survey
from dpaudit.data.table import Table, header_key
from dpaudit.data.table_source import is_by_quantile, table_source
from dpaudit.errors import InputError, listing
from dpaudit.evaluation.decisions import decided
from dpaudit.evaluation.examples import Examples
from dpaudit.notices import Notice
from dpaudit.notices.english import EXACT_CAVEATS, REPORT_CAVEATS
from dpaudit.privacy.charging import Price, Spend, charge, open_tab, reserved, unit_of
from dpaudit.privacy.statement import USUAL_DELTA, Privacy, ReportPrivacy
from dpaudit.tasks import task_of
from dpaudit.tasks.classes import are_few, classes_of, declared_classes
from dpaudit.tasks.decisions import positives_for

if TYPE_CHECKING:  # It loads torch.
    from dpaudit.evaluation.subject import Subject

_UNCOVERED = {
    **dict.fromkeys(
        ("twin", "twin_lr", "baseline", "baseline_prediction", "baseline_score"), "a baseline is not private"
    ),
    **dict.fromkeys(("explain", "remedy", "seeds"), "it trains further models on the same people"),
    **dict.fromkeys(("membership", "radius", "attack_rows"), "an attack reads the exact rows"),
    "show_images": "the images are test rows",
    "against": "the earlier report's figures would show in this one",
    "min_cell": "it goes by exact counts",
}
# The only warnings that a report keeps. They follow from the options, the model's file or the noisy answers.
_PUBLIC_WARNINGS = {
    *("option-repeated", "options-unused", "preprocessing-unused", "delta-assumed", "epsilon-corrected"),
    *("users-not-named", "training-rows-unknown", "export-changed", "model-kept", "ranks-unused"),
    *("release-withheld", "release-not-private", "release-seeded", "release-outside-epsilon"),
    *("too-many-cells", "too-many-intersections", "account-opened", "report-not-charged"),
}
_PATHS = ("file", "previous", "model")
# Without these warnings a report would mislead, and with them it would tell of the rows.
_HELD_OUT = "Pass rows that the model has not seen as --test-data."
_REFUSED = {
    "identifier-repeats": "{column!r} seems to name people who have several rows, whom an ε for each row would not "
    "cover. Pass it to --user, or to --categorical if it is a code.",
    "test-rows-in-training": f"many test rows are training rows too. {_HELD_OUT}",
    "training-rows-left-out": f"the exact training rows would decide which rows are scored. {_HELD_OUT}",
    "users-in-both-splits": "the model was trained on some of the test rows' users. Hold whole users out.",
    "classes-unknown": "the labels hold a class that the model lacks. List the classes with --classes.",
}
# These say that rows may have been left out wrongly, so that no rule on the rows can pass.
_REFUSED_IF_JUDGED = ("rows-unexplained", "quotes-suspect", "dash-labels", "dash-unclear", "classes-unnamed")


def covered_settings(settings: Settings, trains: bool) -> Settings:
    """The settings without those that cannot be covered. A config may serve exact audits too, so only flags count."""
    for name, why in _UNCOVERED.items():
        if name in settings.flags and getattr(settings, name) and not (name == "seeds" and settings.seeds == 1):
            raise InputError(f"--report-epsilon cannot cover {flag_of(name)}, since {why}. Leave one of them out.")
    if trains and (settings.no_privacy or settings.preprocessing == "data"):
        flag = "--no-privacy" if settings.no_privacy else "--preprocessing data"
        raise InputError(
            f"--report-epsilon cannot cover training with {flag}, which reads the exact test rows too. Leave it out."
        )
    data = settings.section(DataConfig)
    for title in data.group if trains else ():  # Or a whole run's ε would be spent before the refusal.
        if is_by_quantile(title, data):
            raise quantiles_refused(title)
    return settings.replace(**{name: Settings.model_fields[name].default for name in _UNCOVERED})


@dataclass(frozen=True)
class NoisyReport:
    """One call's report. `warnings` grows as its rows are read, and it `is_judged` if a rule is about them."""

    settings: Settings
    survey: Survey
    warnings: Sequence[Notice]
    is_judged: bool

    def measure(
        self, examples: Examples, options: DecisionOptions, public_names: Mapping[str, Sequence[str]] | None = None
    ) -> Disparity:
        """The figures, unless a warning about the rows is one that the report could neither hold nor do without."""
        for each in self.warnings:
            if each.code in _REFUSED:
                raise InputError(
                    f"--report-epsilon makes no report, since {_REFUSED[each.code].format(**each.details)}"
                )
            if self.is_judged and each.code in _REFUSED_IF_JUDGED:
                raise InputError(f"--report-epsilon judges no policy while this holds: {each.text}")
        return noisy_disparity(examples, self.survey, options, public_names)

    def common(self, found: Disparity, privacy: Privacy, user: str | None, setup: dict[str, str]) -> dict[str, Any]:
        """Pay for the report, and give the fields that every noisy result has. `user` says whose a row is."""
        settings, ledger, delta = self.settings, self.survey.ledger.entries, delta_of(self.settings)
        charge(
            Spend(ledger=ledger, delta=delta, unit=unit_of(user), kind="report", is_seeded=settings.seed is not None)
        )
        if privacy.account and open_tab() is None:
            notices.warn("report-not-charged")
        applies = {
            "noisy": True,
            "private-model": privacy.epsilon is not None,
            "other-model": privacy.epsilon is None,
            "users": user,
            "groups": found.by_group,
            "capped": found.overall.cap is not None,
            "large-delta": delta * found.overall.n >= 1,
            "seeded": settings.seed is not None,
            "left-out": True,
        }
        report = ReportPrivacy(
            epsilon=settings.report_epsilon,
            delta=delta,
            unit="user" if user else "record",
            caveats=[REPORT_CAVEATS[code] for code, holds in applies.items() if holds],
            ledger=ledger,
        )
        return {"privacy": privacy, "report_privacy": report, "from_private_data": False, "setup": setup}


@contextmanager
def noisy_report(settings: Settings, warnings: Sequence[Notice], is_judged: bool) -> Iterator[NoisyReport]:
    """Open the report's ledger, and hold its whole price in any account. Enter this before a row is read."""
    assert settings.report_epsilon is not None
    epsilon, delta = settings.report_epsilon, delta_of(settings)
    survey = report_survey(epsilon, delta, settings.seed, is_charged=open_tab() is not None)
    user = settings.section(DataConfig).user_column
    # A stored model may bring users of its own.
    with reserved([Price(epsilon, delta, "report")], unit_of(user) if user or settings.predictions else None):
        yield NoisyReport(settings, survey, warnings, is_judged)


def delta_of(settings: Settings) -> float:
    """The report's δ. It is fixed before a row is read, so it cannot follow their number."""
    return settings.delta or USUAL_DELTA


def public_warnings(warnings: Sequence[Notice]) -> list[Notice]:
    """Those that may be published, with files named by their last part alone."""
    kept = []
    for each in warnings:
        if each.code in _PUBLIC_WARNINGS:
            names = {key: _last_part(each.details[key]) for key in _PATHS if key in each.details}
            kept.append(notices.reworded(each, names | ({"data": "the data"} if "data" in each.details else {})))
    return kept


def _last_part(path: str) -> str:
    return os.path.basename(os.path.normpath(path))


def is_releasable(privacy: Privacy) -> bool:
    """Whether ε covers all that the model's release holds."""
    return privacy.epsilon is not None and not any(each.code in EXACT_CAVEATS for each in privacy.notices)


# Of a model.


def disparity_of_subject(subject: Subject, settings: Settings, report: NoisyReport) -> tuple[Disparity, dict[str, Any]]:
    """The noisy figures, and the fields that every result about the subject has."""
    dataset, layout = subject.dataset, subject.dataset.layout
    check_options(subject, settings)
    if dataset.test.users is not None and "simulated" in (dataset.user_column or ""):
        raise InputError("Dealing rows to --simulate-users looks at all of them, which --report-epsilon cannot cover.")
    for rows in (dataset.train, dataset.test):
        refuse_quantiles(rows.groups)
    _require_public_classes(subject, settings)
    warn_if_trained_on(dataset)
    table, options = subject.examples, over_stored(settings.section(DecisionOptions), layout)
    if options.decides and table.scores is None:
        raise InputError("--threshold cuts a probability, and the model gives only classes.")
    if options.threshold is not None:
        positives = positives_for(options, table.task, table.classes, table.labels)
        table = decided(table, positives, options.threshold, None)
    if (raw := dataset.test.raw) and isinstance(raw.source, Table) and raw.source.doubtful_lines:
        table = table.take(_sure_rows(raw.source.take(raw.positions)))
    named = {header_key(each.name): each.named for each in layout.features if is_releasable(subject.privacy)}
    public = {title: named.get(header_key(title)) or () for title in table.groups}
    found = report.measure(table, options, public)
    setup = {"model": _last_part(subject.name), "task": table.task.name}
    if label := layout.label or ", ".join(layout.labels or ()):
        setup["label"] = label
    if subject.release and is_releasable(subject.privacy):
        setup["release SHA-256"] = subject.release
    user = None if table.users is None else dataset.user_column or subject.privacy.user_column or "user"
    return found, report.common(found, subject.privacy, user, setup)


def _sure_rows(table: Table) -> np.ndarray:
    """The others count as records only because other rows resemble them, so one row could bring in many."""
    return np.flatnonzero(~np.isin(table.lines, table.doubtful_lines))


def _require_public_classes(subject: Subject, settings: Settings) -> None:
    """Classes may have come from the exact labels, where one row can add one or change a spelling.

    That is so for a model from elsewhere, and for one of dpaudit's that was trained without noisy preprocessing.
    """
    from dpaudit.evaluation.foreign import Foreign

    layout, data = subject.dataset.layout, settings.section(DataConfig)
    is_released = subject.release and is_releasable(subject.privacy)
    if is_released or layout.has_learnt_classes or subject.dataset.ledger or subject.dataset.is_standard:
        return
    for label, classes in (layout.labels or {data.first_label or layout.label or "": layout.classes}).items():
        own = [str(index) for index in range(len(classes))]
        if isinstance(subject.predictor, Foreign) and layout.classes and not subject.release:
            own = subject.predictor.own_classes(subject.dataset.test)
        declared = set(map(name_key, declared_classes(data.replace(label=[label]))))
        if set(classes) != set(own) and not set(map(name_key, classes)) <= declared:
            how = "under `categories` in a config" if layout.labels else "with --classes, in the model's order"
            raise InputError(
                f"The class names {listing(classes, 4)} were read from the exact rows, which --report-epsilon cannot "
                f"cover. List them {how}."
            )


# Of a table of predictions.


def disparity_of_table(report: NoisyReport) -> DisparityResult:
    """Read the table that --predictions names, and slice it with noise."""
    settings, table, headers = read_predictions(report.settings)
    table = table.take(_sure_rows(table))
    if task_of(settings).has_classes and not declared_classes(settings.section(DataConfig)):
        settings, table = _with_named_classes(settings, table, headers[0], report.survey)
    else:
        settings = settings.replace(classes=declared_classes(settings.section(DataConfig)))
    if settings.top_share is not None and settings.prediction != settings.score:
        settings = settings.replace(score=None)  # Other scores have no public range to search, so this is refused.
    _, (examples,) = tables_in(table, headers, settings)
    refuse_quantiles(examples.groups)
    found = report.measure(examples, settings.section(DecisionOptions))
    setup = {"task": examples.task.name} | ({"label": settings.label[0]} if settings.label else {})
    common = report.common(found, UNKNOWN_PRIVACY, settings.section(DataConfig).user_column, setup)
    return DisparityResult(**found.fields(), **common)


def _with_named_classes(settings: Settings, table: Table, predicted: str, survey: Survey) -> tuple[Settings, Table]:
    """Name the classes as training does, and leave out the few rows of any other."""
    data = settings.section(DataConfig)
    for title, column in table.columns.items():
        survey.ledger.key_to(title, column.codes, tuple(column.names))
    survey.ledger.key_to(survey.ledger.budget, data.label, data.user, data.keep_case)
    with notices.ignored():  # The rows are read again, by their classes.
        source = table_source(table, data.replace(group=[], bin={}))
    part = source.main
    survey.count(len(part if part.users is None else part.users.present()), "row" if part.users is None else "user")
    classes, _ = classes_of(source, part, part, data, survey)
    labelled = part.table
    is_named = np.ones(len(labelled), bool)
    for header in [labelled.find(data.label[0], "--label"), *[predicted] * (not settings.decides)]:
        column = labelled.columns[header]
        is_other = column.match([*classes, MISSING], data.keep_case) < 0
        unnamed = column.take(np.flatnonzero(is_other))
        if not are_few(unnamed, len(column)):
            raise InputError(
                f"In {header!r}, {listing(unnamed.present(), 4)} could not be named as a class: --report-epsilon names "
                "only those that enough people have. If the classes are public, list them all with --classes."
            )
        if is_other.any():
            notices.warn("classes-unnamed", classes=unnamed.present(), rows=len(unnamed))
        is_named &= ~is_other
    kept = table.take(np.flatnonzero(~np.isin(table.lines, labelled.lines[~is_named])))
    columns = {title: column.compacted() for title, column in kept.columns.items()}
    return settings.replace(classes=classes), replace(kept, columns=columns)
