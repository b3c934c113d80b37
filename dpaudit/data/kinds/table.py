"""Tables of named columns, each of numbers or of categories."""

from dataclasses import replace

import numpy as np

from dpaudit.data import column_types, table_features
from dpaudit.data.dataset import FIXED_KNOTS, Feature, Layout, Part
from dpaudit.data.kinds.base import DEFAULT_RADII, Fitting, Kind
from dpaudit.data.spec import DataSpec
from dpaudit.notices import Notice, caveat


class TableKind(Kind):
    """A record holds each number in the user's units, and each category as its index."""

    name = "table"
    has_columns = True

    def fit_layout(self, fitting: Fitting) -> tuple[Layout, list[Notice]]:
        table, spec = fitting.train.table, fitting.spec
        features, caveats = self.fit_features(fitting)
        layout = Layout(
            kind=self.name, shape=(len(features),), classes=fitting.classes, label=spec.label, features=features
        )
        if not fitting.for_foreign_model:
            return layout.with_known(decimal=spec.decimal), caveats
        codes = {table.find(name, "--categorical") for name in spec.categorical}
        held = [index for index, each in enumerate(features) if each.name in codes]
        return layout.with_known(held=held or None), caveats

    def fit_features(self, fitting: Fitting) -> tuple[list[Feature], list[Notice]]:
        """The columns that the model sees, and a caveat if the rows were read without noise for them."""
        table, spec, excluded = fitting.train.table, fitting.spec, set(fitting.source.not_features)
        if fitting.for_foreign_model:
            return table_features.numeric_features(table, excluded, spec), []
        features, undeclared = column_types.fit_features(fitting.train, spec, excluded, fitting.survey)
        is_exposed = undeclared and not fitting.survey
        return features, [caveat("columns-from-data", columns=undeclared)] if is_exposed else []

    def encode(self, part: Part, layout: Layout, spec: DataSpec, name: str) -> np.ndarray:
        return table_features.encode(replace(part.table, usual_decimal=layout.decimal), layout.features, spec.keep_case)

    def fits(self, layout: Layout) -> bool:
        learnt = [each for each in layout.features if each.shares is not None]
        return (
            layout.shape == (len(layout.features),)
            and len(learnt) in (0, len(layout.features))
            and all(map(_is_whole, learnt))
        )

    def stand_ins(self, layout: Layout, like: np.ndarray, count: int) -> np.ndarray:
        rng = np.random.default_rng(0)
        x = np.zeros((count, len(layout.features)))
        for record in x:
            for index, feature in enumerate(layout.features):
                if feature.categories is None:
                    record[index] = feature.center + feature.scale * rng.normal()
        return x

    def for_release(self, layout: Layout) -> Layout:
        """A column's least and greatest values are single people's, and so can be a category that was not named."""
        features = [each.replace(low=0, high=0) if _has_measured_range(each) else each for each in layout.features]
        features = [each if each.named is None else each.replace(categories=each.named) for each in features]
        return layout.replace(features=features)

    def from_release(self, layout: Layout, x: np.ndarray) -> Layout:
        """Attacks need a range for each column."""
        lows = np.nan_to_num(np.fmin.reduce(x)).tolist()
        highs = np.nan_to_num(np.fmax.reduce(x)).tolist()
        features = [
            each.replace(low=low, high=high) if _has_measured_range(each) else each
            for each, low, high in zip(layout.features, lows, highs, strict=False)
        ]
        return layout.replace(features=features)

    def movable_columns(self, layout: Layout) -> list[int]:
        return [index for index, each in enumerate(layout.features) if each.categories is None and each.high > each.low]

    def public_reach(self, layout: Layout) -> tuple[list[float], None]:
        return [_public_range(each) for each in layout.features], None

    def radius_span(self, layout: Layout) -> float:
        return 1.0

    def default_radii(self, layout: Layout, norm: str) -> list[float]:
        return DEFAULT_RADII["linf"]


def _public_range(feature: Feature) -> float:
    """The column's width, without its least and greatest value unless those were declared."""
    if feature.categories is not None:
        return 0.0
    if feature.declared:
        return feature.high - feature.low
    if feature.knots:
        return 0.0 if feature.knots == FIXED_KNOTS else feature.knots[-1] - feature.knots[0]
    return 4 * feature.scale


def _has_measured_range(feature: Feature) -> bool:
    return feature.categories is None and not feature.declared


def _is_whole(learnt: Feature) -> bool:
    if len(learnt.shares or ()) != learnt.slot_count or not all(0 <= share <= 1 for share in learnt.shares or ()):
        return False
    if learnt.categories is None:
        return learnt.knots is not None and bool((np.diff(learnt.knots) > 0).all())
    return learnt.named is not None and learnt.knots is None
