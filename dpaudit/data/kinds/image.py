"""Images, as (channels, height, width)."""

from dataclasses import replace

import numpy as np

from dpaudit import notices
from dpaudit.data import transforms
from dpaudit.data.dataset import Layout, Part
from dpaudit.data.kinds.array import SLACK, ArrayKind
from dpaudit.data.kinds.base import Fitting, Shift
from dpaudit.data.spec import DataSpec
from dpaudit.data.units import extremes, refuse_if_few
from dpaudit.errors import InputError
from dpaudit.notices import Notice

_COLOUR_RADII = [1 / 255, 2 / 255, 4 / 255]


class ImageKind(ArrayKind):
    """Arrays whose last two axes are a picture. Eight-bit ones stand for values from 0 to 1."""

    name = "image"
    default_architecture = "cnn"
    is_picture = True
    default_rotations = (0.0, 45.0, 90.0)

    def fit_layout(self, fitting: Fitting) -> tuple[Layout, list[Notice]]:
        x = fitting.train.array
        if x.dtype != np.uint8:
            if fitting.spec.bounds is None and not fitting.for_foreign_model:
                _check_guess([x, fitting.test.array])
            return super().fit_layout(fitting)
        if fitting.spec.bounds not in (None, (0, 1), fitting.source.deep_range):
            raise InputError("8-bit images are always read as values from 0 to 1. Leave out --bounds.")
        return Layout(kind=self.name, shape=x.shape[1:], classes=fitting.classes, bounds=(0.0, 1.0)), []

    def guess_bounds(self, low: float, high: float) -> tuple[float, float] | None:
        if bounds := super().guess_bounds(low, high):
            return bounds
        if low >= 0 and 16 < high <= 255:
            notices.warn("pixels-to-255")
            return 0.0, 255.0
        notices.warn("pixels-unbounded")
        return None

    def fits(self, layout: Layout) -> bool:
        return len(layout.shape) == 3

    def converted_to(self, layout: Layout, part: Part) -> Part:
        x = part.features
        if not isinstance(x, np.ndarray) or x.ndim != 4 or x.shape[1:] == layout.shape:
            return part
        notices.warn("public-images-converted", shape=layout.shape)
        return replace(part, features=transforms.fit_images(x, layout.shape))

    def default_normalisation(self, layout: Layout) -> tuple[list[float], list[float]]:
        if layout.shape[0] == 3 and layout.bounds == (0, 1):
            return [0.5], [0.25]  # Photographs train better centred.
        return [], []

    def default_views(self, layout: Layout) -> list[str]:
        return ["shift", "flip"] if layout.shape[0] >= 3 else ["shift"]  # A mirrored digit is no digit.

    def default_radii(self, layout: Layout, norm: str) -> list[float]:
        if layout.shape[0] != 3 or norm != "linf":
            return super().default_radii(layout, norm)
        span = self.radius_span(layout) or 1.0
        return [span * radius for radius in _COLOUR_RADII]

    def shifted(self, x: np.ndarray, layout: Layout, shift: Shift, spec: DataSpec) -> np.ndarray:
        if shift.kind == "rotation":
            return transforms.rotate_images(x, shift.amount)
        if shift.kind == "padding" and shift.amount % 1 == 0 and 0 < shift.amount <= 256:
            return transforms.shrink_into_border(x, int(shift.amount))
        return super().shifted(x, layout, shift, spec)


def _check_guess(splits: list[np.ndarray]) -> None:
    lows, highs = extremes([x for x in splits if x.dtype != np.uint8])
    refuse_if_few((lows < -SLACK) | (highs > 1 + SLACK), "a pixel outside 0 to 1")
    if np.median(highs) > 16 and np.median(lows) >= 0:
        refuse_if_few((lows < 0) | (highs > 255), "a pixel outside 0 to 255")
