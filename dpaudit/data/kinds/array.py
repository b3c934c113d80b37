"""Arrays of numbers, in their own units."""

import math

import numpy as np

from dpaudit.data import numbers, transforms
from dpaudit.data.dataset import Layout, Part
from dpaudit.data.kinds.base import Fitting, Kind, Shift
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError, listing
from dpaudit.notices import Notice, caveat

SLACK = 1e-6  # Of the range: rounding may leave a pixel at -3e-8.


class ArrayKind(Kind):
    """Every value is a number, and all share one range."""

    name = "array"

    def fit_layout(self, fitting: Fitting) -> tuple[Layout, list[Notice]]:
        x, bounds = fitting.train.array, fitting.spec.bounds
        caveats = []
        if bounds is None:
            low = min(x.min(), fitting.test.array.min(initial=np.inf))
            high = max(x.max(), fitting.test.array.max(initial=-np.inf))
            bounds = self.guess_bounds(low, high)
            caveats.append(caveat("scale-from-data"))
        layout = Layout(kind=self.name, shape=x.shape[1:], classes=fitting.classes, bounds=bounds)
        layout = layout.with_known(inputs=list(fitting.train.inputs) or None, held=list(fitting.source.held) or None)
        if fitting.for_foreign_model:
            return layout, caveats
        return _with_scaling(layout, x), caveats

    def guess_bounds(self, low: float, high: float) -> tuple[float, float] | None:
        """The usual range that values from `low` to `high` seem to be in."""
        return (0.0, 1.0) if low >= -SLACK and high <= 1 + SLACK else None

    def encode(self, part: Part, layout: Layout, spec: DataSpec, name: str) -> np.ndarray:
        _check_inputs(part, layout, name)
        x = _in_shape(part.array, layout.shape, name)
        if x.dtype != np.uint8:
            _check_bounds(x, layout, name)
            return x
        if layout.has_measured_bounds:  # The bounds are not in a release, but the scale is.
            return x if layout.scale == [1] else x.astype(np.float32)
        if layout.bounds == (0, 255):
            return x.astype(np.float32)
        if layout.bounds != (0, 1):
            raise InputError(f"{name} holds 8-bit images, but the model was trained on other units. Convert them.")
        return x

    def for_release(self, layout: Layout) -> Layout:
        return layout.replace(bounds=None) if layout.has_measured_bounds else layout

    def from_release(self, layout: Layout, x: np.ndarray) -> Layout:
        if not layout.has_measured_bounds:
            return layout
        return layout.replace(bounds=(0.0, 1.0) if x.dtype == np.uint8 else self.guess_bounds(x.min(), x.max()))

    def stand_ins(self, layout: Layout, like: np.ndarray, count: int) -> np.ndarray:
        largest = 255 if like.dtype == np.uint8 else 1
        shares = np.random.default_rng(0).random((count, *like.shape[1:]))
        return (shares * largest).astype(like.dtype)

    def shifted(self, x: np.ndarray, layout: Layout, shift: Shift, spec: DataSpec) -> np.ndarray:
        if shift.kind == "noise" and shift.amount > 0:
            return transforms.add_noise(x, shift.amount, layout.bounds, spec.split_seed + len(x))
        return super().shifted(x, layout, shift, spec)


def _with_scaling(layout: Layout, x: np.ndarray) -> Layout:
    if layout.bounds:
        low, high = layout.bounds
        return layout.replace(center=[low], scale=[high - low])
    sample = x[:: max(1, x.size // 2**23)]
    columns = sample.T if x.ndim == 2 else [sample]  # A flat record's values are features, each with its own scale.
    center, scale = zip(*map(numbers.center_and_scale, columns), strict=True)
    return layout.replace(center=list(center), scale=list(scale))


def _in_shape(x: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Axes of length one may come and go."""
    if [size for size in x.shape[1:] if size > 1] != [size for size in shape if size > 1]:
        raise InputError(f"The model takes inputs of shape {shape}, but {name} has {x.shape[1:]}.")
    return x if x.shape[1:] == shape else x.reshape(len(x), *shape)


def _check_inputs(part: Part, layout: Layout, name: str) -> None:
    given, expected = ([each.shape for each in inputs or ()] for inputs in (part.inputs, layout.inputs))
    names = [[each.name for each in inputs or ()] for inputs in (part.inputs, layout.inputs)]
    is_reordered = names[0] != names[1] and set(names[0]) == set(names[1])
    if len(expected) > 1 and (given != expected or is_reordered):
        raise InputError(f"The model takes {listing(names[1])}, shaped {expected}, in that order. {name} differs.")


def _check_bounds(x: np.ndarray, layout: Layout, name: str) -> None:
    if layout.bounds is None or not len(x):
        return
    codes = [column for each in layout.inputs or () if each.type != "float" for column in each.columns]
    if codes or layout.held:
        x = np.delete(x.reshape(len(x), -1), [*codes, *(layout.held or ())], axis=1)
    if not x.size:
        return
    low, high = layout.bounds
    least, most = float(x.min()), float(x.max())
    if max(low - least, most - high) > SLACK * (high - low) or math.isnan(least):
        raise InputError(
            f"{name} has values from {least:g} to {most:g}, outside the bounds [{low:g}, {high:g}]. "
            "Rescale the data, or declare the range that the model was trained on with --bounds."
        )
