"""Fitting a layout to training rows, and encoding any rows by a layout."""

import numpy as np

from dpaudit import notices
from dpaudit.data.classes import classes_of, with_named_classes
from dpaudit.data.column import Column
from dpaudit.data.dataset import Layout, Part, Rows, Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.kinds.base import Fitting
from dpaudit.data.spec import DataSpec
from dpaudit.data.survey import Survey
from dpaudit.data.table import Table
from dpaudit.data.table_source import declared_classes
from dpaudit.errors import InputError, listing
from dpaudit.notices import Notice


def fit_layout(
    source: Source, train: Part, test: Part, spec: DataSpec, foreign: bool, survey: Survey | None
) -> tuple[Layout, list[Notice]]:
    """The layout, and caveats for what it takes from the rows without noise. A `foreign` model does its own scaling."""
    classes, class_caveats = classes_of(source, train, test, spec, survey)
    are_learnt = survey is not None and not declared_classes(spec)
    if are_learnt:
        with notices.ignored():  # If it refuses, no more need be spent.
            with_named_classes((train, test), classes, spec)
    if len(classes) < 2 and not foreign:
        raise InputError(f"The data has only one class, {listing(classes)}. A classifier needs two or more.")
    layout, caveats = kind_of(source).fit_layout(Fitting(source, train, test, classes, spec, foreign, survey))
    return layout.with_known(has_learnt_classes=are_learnt or None), class_caveats + caveats


def with_classes_of(
    layout: Layout, source: Source, train: Part, test: Part, spec: DataSpec, survey: Survey | None
) -> tuple[Layout, list[Notice]]:
    """A stored model's layout, to train on these rows. It keeps its classes unless they have others."""
    classes, caveats = classes_of(source, train, test, spec, survey)
    layout = layout.replace(label=spec.label)
    if survey and not declared_classes(spec):
        layout = layout.replace(has_learnt_classes=True)
    if (Column(np.arange(len(classes)), tuple(classes)).match(layout.classes, spec.keep_case) >= 0).all():
        return layout, caveats
    return layout.replace(classes=classes), caveats


def encode_rows(part: Part, layout: Layout, spec: DataSpec, name: str) -> Rows:
    """The rows of `part`, from the source called `name`, as a model with this layout takes them."""
    y = part.labels.match(layout.classes, spec.keep_case)
    if (y < 0).any():
        y = _labels_as_indices(part.labels, layout.classes, y, name)
    kind = kind_of(layout)
    if isinstance(part.features, Table) != kind.has_columns:
        raise InputError(f"The model expects {kind.name} data, which {name} is not. Check --data.")
    return Rows(kind.encode(part, layout, spec, name), y, part.groups, part.users, part.origin)


def _labels_as_indices(labels: Column, classes: list[str], y: np.ndarray, name: str) -> np.ndarray:
    """Numbered labels can stand for named classes, if none of them is itself a name."""
    indices = labels.lookup([str(index) for index in range(len(classes))])
    if (y < 0).all() and (indices >= 0).all():
        notices.warn("labels-numbered", classes=classes)
        return indices
    unknown = labels.take(np.flatnonzero(y < 0)).present()
    raise InputError(
        f"{name} has the label(s) {listing(unknown, 4)}, but the classes are {listing(classes)}. "
        "Correct or remove those rows, or check --classes."
    )
