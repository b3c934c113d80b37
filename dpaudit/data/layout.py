"""Fitting a layout to training rows, and encoding any rows by a layout."""

import numpy as np

from dpaudit import notices
from dpaudit.data.column import Column, concatenate, tidy
from dpaudit.data.dataset import Layout, Part, Rows, Source
from dpaudit.data.kinds import kind_of
from dpaudit.data.kinds.base import Fitting
from dpaudit.data.spec import DataSpec
from dpaudit.data.table import Table
from dpaudit.data.table_source import declared_classes
from dpaudit.errors import InputError, listing
from dpaudit.notices import Notice


def classes_of(source: Source, train: Part, test: Part, spec: DataSpec) -> tuple[list[str], list[Notice]]:
    """The class names, and a caveat if the rows had to be consulted for them."""
    if declared := declared_classes(spec):
        return declared, []
    keep_case = spec.keep_case or not kind_of(source).has_columns
    with notices.ignored():  # Each file's merged spellings were reported as it was read.
        labels = tidy(
            concatenate([train.labels, _spelt_like(test.labels, train.labels, keep_case)]),
            "the labels",
            keep_case,
            keep_dashes=True,
        )
    caveats = [] if source.is_standard else [notices.caveat("classes-from-data")]
    return list(labels.names), caveats


def _spelt_like(labels: Column, model: Column, keep_case: bool) -> Column:
    """The test file may say `True` where the training file says `1`."""
    positions = Column(np.arange(len(labels.names)), labels.names).match(model.names, keep_case)
    names = [name if at < 0 else model.names[at] for name, at in zip(labels.names, positions, strict=True)]
    return Column(labels.codes, tuple(names))


def fit_layout(
    source: Source, train: Part, test: Part, spec: DataSpec, foreign: bool = False
) -> tuple[Layout, list[Notice]]:
    """The layout, and caveats for what it takes from the rows. A `foreign` model does its own scaling."""
    classes, class_caveats = classes_of(source, train, test, spec)
    if len(classes) < 2 and not foreign:
        raise InputError(f"The data has only one class, {listing(classes)}. A classifier needs two or more.")
    layout, caveats = kind_of(source).fit_layout(Fitting(source, train, test, classes, spec, foreign))
    return layout, class_caveats + caveats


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
