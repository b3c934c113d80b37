"""Letting one table model take the records of another, whose columns or category lists came out differently."""

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.data.column import Column
from dpaudit.data.dataset import Feature, Layout
from dpaudit.data.table import header_key
from dpaudit.data.table_features import category_codes


class Recode(nn.Module):
    """Picks the columns that a model takes, and renumbers their categories."""

    def __init__(self, columns: list[int], codes: dict[int, np.ndarray]) -> None:
        super().__init__()
        self.columns, self.codes = columns, codes

    def forward(self, x: Tensor) -> Tensor:
        picked = x[:, self.columns]
        for column, codes in self.codes.items():
            picked[:, column] = torch.from_numpy(codes).to(x)[picked[:, column].detach().long()]
        return picked


def recoding(given: Layout, taken: Layout) -> Recode | None:
    """From records by the `given` layout to those by `taken`. None if they lack something that it tells apart."""
    positions = {header_key(each.name): index for index, each in enumerate(given.features)}
    if given.text != taken.text or not all(header_key(each.name) in positions for each in taken.features):
        return None
    columns, codes = [positions[header_key(each.name)] for each in taken.features], {}
    for index, feature in enumerate(taken.features):
        source = given.features[columns[index]]
        if (source.categories is None) != (feature.categories is None) or _lacks_categories(source, feature):
            return None
        if source.categories is not None:
            codes[index] = _codes(source, feature)
    return Recode([*columns, *range(len(given.features), given.shape[0])], codes)


def _lacks_categories(source: Feature, feature: Feature) -> bool:
    """A release lists only its common categories, so its records cannot say which rare one they hold."""
    with_slots = feature.categories if feature.named is None else feature.named
    is_whole = source.declared or source.named != source.categories
    return bool(with_slots) and not is_whole and bool((Column.of(with_slots).match(source.categories or []) < 0).any())


def _codes(source: Feature, feature: Feature) -> np.ndarray:
    names = (*(source.categories or ()), "")
    known = category_codes(Column(np.arange(len(names)), names), feature, keep_case=False)[0]
    buckets = np.arange(1, (source.buckets or 0) + 1) * (feature.buckets == source.buckets)
    return np.concatenate([known, known[-1] + buckets])
