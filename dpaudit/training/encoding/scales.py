"""A center and scale, for arrays, and for a table that goes into a network whose width is already fixed."""

import math

import numpy as np

from dpaudit.data.dataset import Layout
from dpaudit.data.kinds import kind_of
from dpaudit.training.encoding.allowance import Looks, Needs
from dpaudit.training.encoding.histograms import Histogram, measure

_VALUES_PER_RECORD = 64  # Of a large record, only so many are counted.
_ROWS_PER_COLUMN = 400  # Times √columns: with fewer, all columns share one scale.


def _is_by_column(layout: Layout, units: int) -> bool:
    return len(layout.shape) == 1 and units >= _ROWS_PER_COLUMN * math.sqrt(layout.shape[0])


def needs_of(layout: Layout, units: int) -> Needs:
    """A histogram for each column, or one for all values."""
    if layout.features:
        return Needs(sum(each.categories is None for each in layout.features))
    return Needs(layout.shape[0] if _is_by_column(layout, units) else 1)


def learn_scales(layout: Layout, x: np.ndarray, units: int, looks: Looks) -> tuple[Layout, list[str]]:
    """The layout with its scaling, and what the budget could not afford. `x` has a row for each unit."""
    if layout.features:
        return _of_table(layout, x, looks)
    if _is_by_column(layout, units):
        histograms = [measure(values, looks) for values in x.T]
    else:
        flat = x.reshape(len(x), -1)
        positions = np.random.default_rng(0).permutation(flat.shape[1])[:_VALUES_PER_RECORD]
        histograms = [measure(flat[:, positions].ravel(), looks, weight=1 / len(positions))]
    scalings = [_scaling(each, kind_of(layout).is_picture) for each in histograms]
    center, scale = (list(column) for column in zip(*scalings, strict=True))
    unaffordable = [f"x[{index}]" if len(histograms) > 1 else "x" for index, each in enumerate(histograms) if not each]
    return layout.replace(center=center, scale=scale, has_measured_bounds=True), unaffordable


def _of_table(layout: Layout, x: np.ndarray, looks: Looks) -> tuple[Layout, list[str]]:
    features, unaffordable = [], []
    for feature, values in zip(layout.features, x.T, strict=False):
        histogram = None if feature.categories is not None else measure(values, looks)
        if histogram or (feature.categories is None and not feature.declared):
            center, scale = _scaling(histogram, is_picture=False)
            feature = feature.replace(center=center, scale=scale)
            unaffordable += [] if histogram else [feature.name]
        features.append(feature)
    return layout.replace(features=features), unaffordable


def _scaling(histogram: Histogram | None, is_picture: bool) -> tuple[float, float]:
    if histogram is None:
        return 0.0, 1.0
    mean, spread = histogram.mean_and_spread()
    if is_picture and histogram.lows.min() >= 0 and spread:
        # The networks' recipes suit pixels from 0 to 1.
        top = float(histogram.quantiles(20)[-2])
        return 0.0, 1.0 if top <= 2 else 255.0 if 32 < top <= 512 else top
    return mean, spread or 1.0
