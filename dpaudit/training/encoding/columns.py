"""A table's knots and centring."""

import numpy as np

from dpaudit.data.dataset import FIXED_KNOTS, Feature, Layout
from dpaudit.data.table_features import slots_of
from dpaudit.training.encoding.allowance import Looks, Needs
from dpaudit.training.encoding.histograms import Histogram, measure

_MOST_PARTS = 10
_DEVIATIONS_PER_PART = 3
_FEW_ROWS = 4


def needs_of(layout: Layout) -> Needs:
    """Every numeric column gets knots. Within a declared range too, or a wide one would flatten the column."""
    numbers = sum(each.categories is None for each in layout.features)
    return Needs(numbers, centred=len(layout.features))


def learn_columns(layout: Layout, x: np.ndarray, looks: Looks) -> tuple[Layout, list[str]]:
    """The layout with its encoding, and the columns that the budget could not afford. `x` has a row for each unit."""
    features, unaffordable = [], []
    for feature, values in zip(layout.features, x.T, strict=False):
        learn = _with_knots if feature.categories is None else _with_named_categories
        learnt, is_afforded = learn(feature, values, looks)
        features.append(learnt.replace(shares=_shares(learnt, values, looks)))
        if not is_afforded and not feature.declared:
            unaffordable.append(feature.name)
    return layout.replace(features=features), unaffordable


def _with_knots(feature: Feature, values: np.ndarray, looks: Looks) -> tuple[Feature, bool]:
    histogram = measure(values, looks)
    knots = np.empty(0) if histogram is None else _knots(histogram)
    if feature.declared:
        knots = np.unique(knots.clip(feature.low, feature.high))
    is_afforded = len(knots) > 1
    if not is_afforded:
        knots = np.linspace(feature.low, feature.high, 3) if feature.declared else np.array(FIXED_KNOTS)
    return feature.replace(knots=knots.tolist(), center=0.0, scale=1.0), is_afforded


def _knots(histogram: Histogram) -> np.ndarray:
    """Quantiles, and more in a long tail, where a few rows span most of the range."""
    least = _DEVIATIONS_PER_PART * histogram.deviation
    other_than_zero = histogram.counts[histogram.highs > histogram.lows].sum()
    parts = int(np.clip(other_than_zero // least, 2, _MOST_PARTS))
    knots = histogram.quantiles(parts)
    if len(knots) == 1:  # Only zeros were seen. The rest then share a knot on each side.
        return np.array([-1.0, 0.0, 1.0])
    if other_than_zero / parts > 2 * least:
        finer = histogram.quantiles(3 * parts)
        knots = np.union1d(knots, [finer[min(1, len(finer) - 1)], finer[-2]])
    return knots


def _with_named_categories(feature: Feature, values: np.ndarray, looks: Looks) -> tuple[Feature, bool]:
    names = feature.categories or []
    if feature.declared:
        return feature.replace(named=names), True
    if feature.named is None or looks.centring.randomness is None:  # No noisy look named them, or none need hold.
        counts = np.bincount(values.astype(int), minlength=len(names))
        feature = feature.replace(named=[name for name, count in zip(names, counts, strict=False) if count > _FEW_ROWS])
    return feature, bool(feature.named)


def _shares(feature: Feature, values: np.ndarray, looks: Looks) -> list[float]:
    """The noisy mean of each of the column's slots. A row's weights in them sum to 1."""
    if feature.knots is None:
        counts = np.bincount(slots_of(feature)[values.astype(int)], minlength=feature.slot_count)
    else:
        known = values[~np.isnan(values)]
        place = np.interp(known, feature.knots, np.arange(len(feature.knots)))
        below = np.minimum(place.astype(int), len(feature.knots) - 2)
        counts = np.bincount(below, 1 - (place - below), feature.slot_count).astype(float)
        counts += np.bincount(below + 1, place - below, feature.slot_count)
        counts[-1] = len(values) - len(known)
    noisy = looks.centring(counts)
    kept = np.where(noisy > 1.5 * looks.centring.deviation, noisy, 0)
    return (kept / kept.sum() if kept.any() else kept).round(5).tolist()
