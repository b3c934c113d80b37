"""Disparity of a subject."""

from dataclasses import replace

from dpaudit import notices
from dpaudit.audits.disparity.held_out import warn_if_trained_on
from dpaudit.audits.disparity.long_tail import with_long_tail
from dpaudit.audits.disparity.measure import measure_disparity, positive_index
from dpaudit.audits.disparity.result import Baseline, Disparity
from dpaudit.audits.disparity.spec import DisparitySpec
from dpaudit.data.kinds import kind_of
from dpaudit.errors import InputError, listing
from dpaudit.evaluation.examples import Examples
from dpaudit.evaluation.outcomes import row_keys, sealed
from dpaudit.subject.subject import Subject


def check_options(subject: Subject, spec: DisparitySpec, threshold: float | None = None) -> None:
    """Refuse what does not suit this subject, before anything slow is done."""
    layout = subject.dataset.layout
    positive_index(layout.classes, spec.positive)
    if threshold is not None:
        _thresholded_class(layout.classes, spec, threshold)
    if spec.show_images and not kind_of(layout).is_picture:
        raise InputError("--show-images needs image data. Leave it out.")


def disparity_of(
    subject: Subject, spec: DisparitySpec, recipe: Examples | None = None, threshold: float | None = None
) -> Disparity:
    """Slices and gaps, with the cost of privacy if the subject has a baseline.

    `recipe` shows how that cost varies. With a `threshold`, the positive class is predicted from that probability up.
    """
    warn_if_trained_on(subject.dataset)
    other, table = subject.baseline, subject.table().among(recipe)
    if threshold is not None:
        table = table.cut_at(threshold, _thresholded_class(table.classes, spec, threshold))
    if other is None or table.baseline is None:
        return measure_disparity(table, spec.positive)
    baseline = Baseline(kind=other.kind, accuracy=table.baseline.accuracy)
    baseline = baseline.with_known(lr=other.lr, problem=other.problem, guessed=list(other.guessed) or None)
    return measure_disparity(table, spec.positive, baseline)


def full_disparity_of(
    subject: Subject, spec: DisparitySpec, recipe: Examples | None = None, threshold: float | None = None
) -> Disparity:
    """The same, with the long tail of each class, and the outcomes that a later audit is compared with."""
    if spec.show_images and not subject.baseline:
        notices.warn("images-need-baseline")
    disparity = disparity_of(subject, spec, recipe, threshold)
    table = replace(disparity.table, row_keys=row_keys(subject.dataset, subject.dataset.test))
    return with_long_tail(disparity.replace(table=table, outcomes=sealed(table)), subject, spec.show_images)


def _thresholded_class(classes: list[str], spec: DisparitySpec, threshold: float) -> int:
    positive = positive_index(classes, spec.positive)
    if len(classes) != 2 or positive is None:
        raise InputError(f"--threshold needs two classes; there are {listing(classes)}.")
    if not 0 < threshold < 1:
        raise InputError(f"With a model, --threshold is a probability between 0 and 1; got {threshold:g}.")
    return positive
