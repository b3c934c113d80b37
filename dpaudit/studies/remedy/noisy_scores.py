"""A run's worst slice and accuracy, from noisy counts of its mistakes on the training rows."""

from typing import NamedTuple

import numpy as np

from dpaudit import notices
from dpaudit.data.column import Column
from dpaudit.data.dataset import Rows
from dpaudit.data.groups import MAX_GROUPS, is_by_quantile
from dpaudit.data.names import MISSING, looks_missing, name_key
from dpaudit.data.spec import DataSpec
from dpaudit.privacy.looks import Allowance, Look

_CELLS_SHARE = 0.02  # Of μ².
_SLICE_SPREAD = 0.35  # How far a slice's accuracy is expected to lie from the overall one.


class Score(NamedTuple):
    """A goal's figure with its standard error, and the overall accuracy. Higher is better."""

    value: float
    deviation: float
    accuracy: float


class _Histogram(NamedTuple):
    """Each row's bin; and for each slice, the bins that make it up and its noisy size."""

    bins: np.ndarray
    slices: np.ndarray
    sizes: np.ndarray


class NoisySlices:
    """The classes; and for each group column its groups and cells, as far as they are common enough to be named."""

    def __init__(
        self, rows: Rows, weights: np.ndarray, counts: np.ndarray, data: DataSpec, allowance: Allowance, by_group: bool
    ) -> None:
        self._weights, self._counts = weights, counts
        groups = _groups_fixed_by_each_row(rows, data) if by_group else []
        self._histograms = [_Histogram(rows.y, np.eye(len(counts)), counts)]
        if groups:
            cells_each = 1 if rows.users is None else len(counts) * MAX_GROUPS
            look = allowance.look("search: slices", _CELLS_SHARE, len(groups), delta_share=0.025, names_each=cells_each)
            self._histograms += filter(None, (self._by_group(rows.y, group, look) for group in groups))

    @property
    def histograms(self) -> int:
        """How many a score takes."""
        return len(self._histograms)

    def _by_group(self, labels: np.ndarray, group: Column, look: Look) -> _Histogram | None:
        codes, classes = group.codes * len(self._counts) + labels, range(len(self._counts))
        cells = Column(codes, tuple(f"{label} {name}" for name in group.names for label in classes))
        sizes = look.common(dict(zip(cells.names, np.bincount(codes, self._weights, len(cells.names)), strict=True)))
        if not sizes:
            return None
        position = {name: index for index, name in enumerate(sizes)}
        bins = np.array([position.get(name, len(sizes)) for name in cells.names])[codes]  # The last is never looked at.
        names = np.array([name.partition(" ")[2] for name in sizes])
        slices = np.vstack([np.eye(len(sizes)), np.unique(names)[:, None] == names])
        return _Histogram(bins, slices, slices @ np.array(list(sizes.values())))

    def score(self, is_wrong: np.ndarray, look: Look) -> Score:
        """The accuracy of the slice that seems worst. A slice that the noise hides is taken to be like the rest."""
        errors, deviations = [], []
        for each in self._histograms:
            width = each.slices.shape[1]
            errors.append(each.slices @ look(np.bincount(each.bins, self._weights * is_wrong, width + 1)[:width]))
            deviations.append(look.deviation * np.sqrt(each.slices.sum(1)) / each.sizes)
        overall = float(np.clip(1 - errors[0].sum() / self._counts.sum(), 0, 1))
        seen = 1 - np.concatenate(errors) / np.concatenate([each.sizes for each in self._histograms])
        deviation = np.concatenate(deviations)
        trust = _SLICE_SPREAD**2 / (_SLICE_SPREAD**2 + deviation**2)
        accuracies = (overall + trust * (seen - overall)).clip(0, 1)
        worst = accuracies.argmin()
        return Score(float(accuracies[worst]), float(trust[worst] * deviation[worst]), overall)


def _groups_fixed_by_each_row(rows: Rows, data: DataSpec) -> list[Column]:
    """Quantiles depend on all rows, so one row could move many between such groups."""
    groups = []
    for title, group in sorted(rows.groups.items()):
        if is_by_quantile(title, data):
            notices.warn("search-ignores-group", column=title)
        else:
            groups.append(group.rename(lambda name: MISSING if looks_missing(name) else name_key(name, data.keep_case)))
    return groups
