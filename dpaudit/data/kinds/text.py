"""Tables with a column of free text."""

from dataclasses import replace

import numpy as np

from dpaudit.data.dataset import Layout, Part
from dpaudit.data.kinds.base import Fitting
from dpaudit.data.kinds.table import TableKind
from dpaudit.data.packed_text import TEXT_WIDTH, pack
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError
from dpaudit.notices import Notice


class TextKind(TableKind):
    """A record holds a table's columns, if there are any, and then the packed text."""

    name = "text"
    default_architecture = "linear"

    def fit_layout(self, fitting: Fitting) -> tuple[Layout, list[Notice]]:
        if fitting.for_foreign_model:
            raise InputError("--text is for models that dpaudit trains. Give your own its token ids, in an .npz file.")
        assert fitting.spec.text is not None
        column = fitting.train.table.find(fitting.spec.text, "--text")
        if column in fitting.source.not_features:
            raise InputError(f"--text names {column!r}, which is the label or the user. Name the column of text.")
        source = replace(fitting.source, not_features=(*fitting.source.not_features, column))
        features, caveats = self.fit_features(replace(fitting, source=source))
        shape = (len(features) + TEXT_WIDTH,)
        known = {"classes": fitting.classes, "label": fitting.spec.label, "features": features}
        layout = Layout.model_validate({"kind": self.name, "shape": shape, "text": column} | known)
        return layout.with_known(decimal=fitting.spec.decimal), caveats

    def encode(self, part: Part, layout: Layout, spec: DataSpec, name: str) -> np.ndarray:
        assert layout.text is not None
        texts = part.table.columns[part.table.find(layout.text, "the model")]
        return np.hstack([super().encode(part, layout, spec, name), pack(texts)])

    def fits(self, layout: Layout) -> bool:
        columns = layout.replace(shape=(layout.shape[0] - TEXT_WIDTH,))
        return layout.text is not None and super().fits(columns)

    def public_reach(self, layout: Layout) -> tuple[list[float], None]:
        return super().public_reach(layout)[0] + [0.0] * TEXT_WIDTH, None
