"""The synthetic patch data, whose features are known."""

import numpy as np

from dpaudit.data import synthetic
from dpaudit.data.dataset import Layout, Part
from dpaudit.data.kinds.array import ArrayKind
from dpaudit.data.kinds.base import Fitting, Shift
from dpaudit.data.spec import DataSpec
from dpaudit.notices import Notice


class PatchKind(ArrayKind):
    """Two patches a record: a planted feature, and noise."""

    name = "patches"
    default_architecture = "two-layer-cnn"
    has_known_features = True
    default_rotations = (0.0, 30.0, 60.0, 90.0)

    def fit_layout(self, fitting: Fitting) -> tuple[Layout, list[Notice]]:
        """Nothing is scaled, so that the features keep the norms that were planted."""
        shape = fitting.train.array.shape[1:]
        return Layout(kind=self.name, shape=shape, classes=fitting.classes, bounds=fitting.spec.bounds), []

    def fresh_sample(self, spec: DataSpec) -> Part:
        return synthetic.draw(spec.synthetic, spec.synthetic.records, spec.split_seed, stream=3)

    def shifted(self, x: np.ndarray, layout: Layout, shift: Shift, spec: DataSpec) -> np.ndarray:
        if shift.kind == "rotation":
            return synthetic.rotate_features(x, spec, shift.amount)
        return super().shifted(x, layout, shift, spec)
