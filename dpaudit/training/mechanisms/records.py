"""DP-SGD: records are Poisson-sampled, and each one's gradient is clipped."""

from collections.abc import Iterator

import numpy as np

from dpaudit.privacy.randomness import Randomness
from dpaudit.training.inputs import Inputs, split_evenly
from dpaudit.training.losses import IGNORED
from dpaudit.training.mechanisms.base import Mechanism, Workbench


class PoissonRecords(Mechanism):
    """A batch is an array of row indices."""

    batches = "records"

    def draw_batches(self, inputs: Inputs, randomness: Randomness) -> Iterator[np.ndarray]:
        while True:
            yield randomness.poisson_batch(len(inputs), self.sample_rate)

    def add_gradients(self, bench: Workbench, batch: np.ndarray) -> None:
        if bench.needs_pairs and len(batch) < 2:
            return
        views = self.recipe.views
        for chunk, padding in split_evenly(batch, bench.chunk, bench.size_multiple):
            x, y = bench.inputs.get(chunk, views, self.recipe.augment)
            if padding:
                y[-padding * views :] = 0 if y.is_floating_point() else IGNORED  # Soft labels, or classes.
            bench.engine.add(x, y, bench.clipping, views, bench.masks)
