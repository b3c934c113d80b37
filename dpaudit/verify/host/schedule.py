"""Which steps of a long run are probed: ever more rarely, and whenever the steps change."""

from __future__ import annotations

import math
import time
from typing import Any

from .steps import Step
from .tensors import length

_LEAST_GAP = 8
_GAP = 0.25  # Of the steps so far.
_FREE_SECONDS = 20.0  # Beyond these, probes take at most half of the time.


class Schedule:
    """`seconds` is the time that experiments have taken."""

    def __init__(self) -> None:
        self.start, self.seconds = time.monotonic(), 0.0
        self.kinds: set[Any] = set()
        self.probes = 0
        self.restart()

    def restart(self) -> None:
        """For another loop."""
        self.last: int | None = None  # The step of the last probe.
        self.level = self.previous = math.nan  # Logarithms of the update's length, then and a step ago.
        self.jitter, self.steps = 0.1, 0
        self.heard: float | None = None

    def is_new_kind(self, step: Step) -> bool:
        """Whether no step so far has drawn and trained as this one. A loop's first step holds what came before it."""
        self.steps += 1
        draws = frozenset(each.source.kind for each in step.draws if each.source.kind in ("coins", "loader"))
        kind = frozenset(len(each) for each in step.update.values()), len(step.update), bool(step.normals), draws
        if self.steps == 1 or not step.update or kind in self.kinds:
            return False
        self.kinds.add(kind)
        return self.steps > 2

    def is_due(self, index: int, step: Step) -> bool:
        """Whether the step after this one is to be probed. Less noise shows as a shorter update."""
        level = math.log(length(step.update) or 1e-30)
        heard = step.heard[0][1] if step.heard else None
        if self.last is None or math.isnan(self.level):
            self.last, self.level, self.previous, self.heard = self.last or index, level, level, heard
        has_changed = abs(level - self.level) > 0.08 + 5 * self.jitter
        self.jitter += 0.2 * (min(abs(level - self.previous), 3 * self.jitter + 0.01) - self.jitter)
        self.previous = level
        has_changed |= heard != self.heard and index >= self.last + _LEAST_GAP
        if not (has_changed or index >= self.last + max(_LEAST_GAP, _GAP * index)):
            return False
        if self.seconds > _FREE_SECONDS + (time.monotonic() - self.start) / 2:
            return False
        self.last, self.level, self.probes = index, math.nan, self.probes + 1
        return True

    @property
    def wants_coupling(self) -> bool:
        """A batch may lack the rare record that shows a coupling, and a penalty may begin late."""
        return self.probes <= 2 or self.probes % 2 == 0
