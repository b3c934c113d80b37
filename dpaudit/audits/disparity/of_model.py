"""Disparity of a subject."""

from dpaudit import notices
from dpaudit.audits.disparity.long_tail import with_long_tail
from dpaudit.audits.disparity.measure import measure_disparity, positive_index
from dpaudit.audits.disparity.result import Baseline, Disparity
from dpaudit.audits.disparity.spec import DisparitySpec
from dpaudit.data.kinds import kind_of
from dpaudit.errors import InputError
from dpaudit.subject.subject import Subject


def check_options(subject: Subject, spec: DisparitySpec) -> None:
    """Refuse what does not suit this subject, before anything slow is done."""
    layout = subject.dataset.layout
    positive_index(layout.classes, spec.positive)
    if spec.show_images and not kind_of(layout).is_picture:
        raise InputError("--show-images needs image data. Leave it out.")


def disparity_of(subject: Subject, spec: DisparitySpec) -> Disparity:
    """Slices and gaps, with the cost of privacy if the subject has a baseline."""
    other, table = subject.baseline, subject.table()
    if other is None or table.baseline is None:
        return measure_disparity(table, spec.positive)
    baseline = Baseline(kind=other.kind, accuracy=table.baseline.accuracy)
    baseline = baseline.with_known(lr=other.lr, problem=other.problem, guessed=list(other.guessed) or None)
    return measure_disparity(table, spec.positive, baseline)


def full_disparity_of(subject: Subject, spec: DisparitySpec) -> Disparity:
    """The same, with the long tail of each class."""
    if spec.show_images and not subject.baseline:
        notices.warn("images-need-baseline")
    return with_long_tail(disparity_of(subject, spec), subject, spec.show_images)
