"""Fitting a layout to training rows, and encoding any rows by a layout."""

import math

import numpy as np

from dpaudit.config import DataOptions
from dpaudit.data import table_features
from dpaudit.data.column import Column, concatenate, tidy
from dpaudit.data.dataset import Layout, Part, Rows, Source
from dpaudit.data.table import Table, header_key
from dpaudit.errors import InputError, listing

_SLACK = 1e-6  # Of the range: rounding may leave a pixel at -3e-8.


def classes_of(source: Source, train: Part, test: Part, options: DataOptions) -> tuple[list[str], list[str]]:
    """The class names, and a caveat if the rows had to be consulted for them."""
    label = header_key(options.label or "")
    if declared := options.classes or next((v for k, v in options.categories.items() if header_key(k) == label), []):
        return declared, []
    keep_case = source.kind != "table" or options.keep_case
    classes = list(tidy(concatenate([train.labels, test.labels]), "the labels", keep_case, []).names)
    caveat = "The class names were read from the data, outside ε. Declare `classes` to avoid that."
    return classes, [] if source.is_standard else [caveat]


def fit_layout(
    source: Source, train: Part, test: Part, options: DataOptions, notes: list[str], foreign: bool = False
) -> tuple[Layout, list[str]]:
    """The layout, and caveats for what it takes from the rows. A foreign model does its own scaling."""
    classes, caveats = classes_of(source, train, test, options)
    if len(classes) < 2 and not foreign:
        raise InputError(f"The data has only one class, {listing(classes)}. A classifier needs two or more.")
    if isinstance(train.features, Table):
        excluded = set(source.not_features)
        if foreign:
            features = table_features.numeric_features(train.features, excluded, options)
        else:
            features, derived = table_features.fit_features(train.features, options, excluded, notes)
            if derived:
                caveats.append(
                    f"The scaling and category lists of {len(derived)} column(s) were derived from the data, "
                    "outside ε. Declare `ranges` and `categories` in the config to avoid that."
                )
        layout = Layout(kind="table", shape=(len(features),), classes=classes, label=options.label, features=features)
        return layout, caveats
    x = train.features
    layout = Layout(kind=source.kind, shape=x.shape[1:], classes=classes, bounds=options.bounds)
    if x.dtype == np.uint8:
        if options.bounds not in (None, (0, 1)):
            raise InputError("8-bit images are always read as values from 0 to 1. Leave out --bounds.")
        return layout.model_copy(update={"bounds": (0.0, 1.0)}), caveats
    if source.kind == "patches":
        return layout, caveats
    if options.bounds is None:
        assert isinstance(test.features, np.ndarray)
        layout = layout.model_copy(update={"bounds": _guess_bounds(x, test.features, notes)})
        caveats.append("The inputs' scaling was derived from the data, outside ε. Declare --bounds to avoid that.")
    return (layout if foreign else _with_scaling(layout, x)), caveats


def _guess_bounds(train: np.ndarray, test: np.ndarray, notes: list[str]) -> tuple[float, float] | None:
    low, high = min(train.min(), test.min(initial=np.inf)), max(train.max(), test.max(initial=-np.inf))
    if low >= -_SLACK and high <= 1 + _SLACK:
        return 0.0, 1.0
    if train.ndim == 4 and low >= 0 and 16 < high <= 255:
        notes.append("The pixels run from 0 to 255, and attack radii are in those units.")
        return 0.0, 255.0
    if train.ndim == 4:
        notes.append("The images have no known range, so attacks on them are unbounded. Declare it with --bounds.")
    return None


def _with_scaling(layout: Layout, x: np.ndarray) -> Layout:
    if layout.bounds:
        center, scale = np.array([layout.bounds[0]]), np.array([layout.bounds[1] - layout.bounds[0]])
    else:
        sample = x[:: max(1, x.size // 2**23)].astype(float)
        axis = 0 if x.ndim == 2 else None
        center, scale = np.atleast_1d(sample.mean(axis)), np.atleast_1d(sample.std(axis))
    return layout.model_copy(update={"center": center.tolist(), "scale": np.where(scale > 0, scale, 1).tolist()})


def encode_rows(part: Part, layout: Layout, options: DataOptions, name: str, notes: list[str]) -> Rows:
    y = part.labels.lookup(layout.classes, options.keep_case)
    if (y < 0).any():
        y = _labels_as_indices(part.labels, layout.classes, y, name, notes)
    if isinstance(part.features, Table) != (layout.kind == "table"):
        raise InputError(f"The model expects {layout.kind} data, which {name} is not. Check --data.")
    if isinstance(part.features, Table):
        return Rows(
            table_features.encode(part.features, layout.features, options.keep_case, notes),
            y,
            part.groups,
            part.users,
            part.origin,
        )
    x = part.features
    if x.shape[1:] != layout.shape:
        if [n for n in x.shape[1:] if n > 1] != [n for n in layout.shape if n > 1]:
            raise InputError(f"The model takes inputs of shape {layout.shape}, but {name} has {x.shape[1:]}.")
        x = x.reshape(len(x), *layout.shape)
    if x.dtype == np.uint8 and layout.bounds == (0, 255):
        x = x.astype(np.float32)
    elif x.dtype == np.uint8 and layout.bounds != (0, 1):
        raise InputError(f"{name} holds 8-bit images, but the model was trained on other units. Convert them.")
    if x.dtype != np.uint8 and layout.bounds and len(x):
        (low, high), least, most = layout.bounds, float(x.min()), float(x.max())
        if max(low - least, most - high) > _SLACK * (high - low) or math.isnan(least):
            raise InputError(
                f"{name} has values from {least:g} to {most:g}, outside the bounds [{low:g}, {high:g}]. "
                "Rescale the data, or declare the range that the model was trained on with --bounds."
            )
    return Rows(x, y, part.groups, part.users, part.origin)


def _labels_as_indices(labels: Column, classes: list[str], y: np.ndarray, name: str, notes: list[str]) -> np.ndarray:
    """Numbered labels can stand for named classes, if none of them is itself a name."""
    indices = labels.lookup([str(index) for index in range(len(classes))])
    if (y < 0).all() and (indices >= 0).all():
        notes.append(f"The numbered labels were read as positions in the classes {listing(classes, 4)}.")
        return indices
    unknown = labels.take(np.flatnonzero(y < 0)).present()
    raise InputError(
        f"{name} has the label(s) {listing(unknown, 4)}, but the classes are {listing(classes)}. "
        "Correct or remove those rows, or check --classes."
    )
