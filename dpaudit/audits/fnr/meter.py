"""Measuring each slice's share, feature and clip factor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit import progress
from dpaudit.audits.fnr.clip_factors import clip_factor, gradient_lengths, input_lengths
from dpaudit.audits.fnr.features import Rivals, distance, summarise
from dpaudit.audits.fnr.result import Signal
from dpaudit.data.kinds import kind_of
from dpaudit.evaluation.partitions import Partition, Partitions
from dpaudit.privacy.statement import averaged_noise
from dpaudit.training.inputs import Inputs

_UNMEASURED = dict.fromkeys(("feature_norm", "fnr", "ci", "clip_factor", "effective_fnr"))


@dataclass(frozen=True)
class NoiseLevel:
    """The three figures that set the noise. Without privacy the multiplier is zero."""

    multiplier: float
    clip: float
    batch_size: float

    @property
    def sigma_n(self) -> float:
        """The noise on each coordinate of the averaged gradient."""
        return averaged_noise(self.multiplier, self.clip, self.batch_size) if self.multiplier else 0.0


class Meter:
    """Gives the signals of any partition of one set of rows."""

    def __init__(self, inputs: Inputs, noise: NoiseLevel) -> None:
        self.inputs, self.rows, self.noise = inputs, inputs.rows, noise
        self.layout = inputs.model.spec.layout
        self.has_known_features = kind_of(self.layout).has_known_features
        self.partitions = Partitions.of(self.rows.y, self.layout.classes, self.rows.groups, cross=False)
        members = enumerate(self.partitions.classes.members())
        self.users = None if self.rows.users is None else self.rows.users.codes
        self.classes = {
            label: summarise(self._vectors, rows, self.users) for label, rows in members if self._has_two(rows)
        }
        self.rivals = None if self.has_known_features else Rivals(self.classes)
        # Planted features keep the paper's own clip factor, C over the input's norm.
        measured = gradient_lengths(inputs) if noise.multiplier and not self.has_known_features else None
        self.measures_gradients = measured is not None
        self.lengths = measured or input_lengths(self._vectors)

    @property
    def feature_description(self) -> str:
        """What is taken as a slice's feature."""
        if self.has_known_features:
            return "the mean of the patches' sum"
        return "the distance to the nearest other class's mean"

    def signals(self, partition: Partition) -> list[Signal]:
        """One for each slice."""
        found = []
        with progress.task("Measuring features", len(partition.keys)) as update:
            for key, rows in zip(partition.keys, partition.members(), strict=True):
                counts = {"n": len(rows), "share": len(rows) / len(self.rows)}
                found.append(Signal.model_validate(key | counts | _UNMEASURED | self._figures(rows, "group" in key)))
                update(len(found), "")
        return found

    def _has_two(self, rows: np.ndarray) -> bool:
        return len(rows if self.users is None else np.unique(self.users[rows])) > 1

    def _vectors(self, rows: np.ndarray) -> np.ndarray:
        x = self.inputs.get(rows)[0].float()
        if self.has_known_features:  # A record's patches come in random order, but their sum is feature plus noise.
            x = x.reshape(len(x), *self.layout.shape).sum(1)
        return x.reshape(len(x), -1).cpu().numpy()

    def _figures(self, rows: np.ndarray, is_cell: bool) -> dict[str, Any]:
        if not self._has_two(rows) or (self.rivals and len(self.classes) < 2):
            return {"reason": f"too few training {'rows' if self.users is None else 'users'} to estimate a feature"}
        label = self.rows.y[rows[0]]
        own = summarise(self._vectors, rows, self.users) if is_cell else self.classes[label]
        rival = self.rivals.nearest(own, label) if self.rivals else None
        norm, (low, high) = distance(own, rival)
        factor = clip_factor(self.lengths(own.sample), self.noise.clip)
        figures = {"feature_norm": norm, "clip_factor": factor}
        sigma_n = self.noise.sigma_n
        if not sigma_n:
            return figures | {"reason": "there is no noise without privacy; state --sigma to ask what if"}
        effective = len(rows) / len(self.rows) * factor * norm / sigma_n
        return figures | {"fnr": norm / sigma_n, "ci": (low / sigma_n, high / sigma_n), "effective_fnr": effective}
