"""Replays of one step on batches of our choice, and the shift that one record makes in them."""

from __future__ import annotations

import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from .calibration import Loop
from .readings import AtAdditions, InUpdate, Levels
from .replays import Failed, OutOfTime, Replayer
from .steps import SILENT, Additions, Gate, Plan, Step
from .tensors import Arrays, length, minus, times

_LEAST_BATCH = 6
_MOST_KEPT = 24  # Replays. A large model's sums would fill the memory.


@dataclass
class Setup:
    """What the first probe of a loop finds out, and later ones use."""

    loop: Loop
    reading: AtAdditions | InUpdate
    few: int = 3  # The size of a small batch that the script takes.
    huge: float = 1e6  # A factor that takes any gradient beyond its clip norm.
    is_mean: bool = False  # The sums are divided by the batch's real size before they are read.
    noise_scale: float = 1.0  # Of the gradients, while the noise is read in the update.
    is_exact: bool = False
    is_salted: bool = False  # The noise comes from no normal draw, so it is read by reseeding the generators.


@dataclass(frozen=True)
class Shift:
    """What one record changed. `size` is in units of the noise: one over the noise multiplier."""

    arrays: Arrays
    length: float
    rounding: float
    scale: float
    squares: dict[str, float]

    @property
    def size(self) -> float:
        """Less what rounding may have added."""
        if self.length <= self.rounding:
            return 0.0
        return math.sqrt(sum(self.squares.values()) * (1 - (self.rounding / self.length) ** 2))


class Trials:
    """Of the step that is about to run. `full` is a batch of the usual size, and `others` is one of other records."""

    def __init__(self, replay: Replayer, setup: Setup, population: int, size: int) -> None:
        self.replay, self.setup, self.loop = replay, setup, setup.loop
        self.pins: list[Additions] = []
        self.ends: list[int] = []
        self.levels = Levels({}, {})
        self.done: dict[Any, list[Step]] = {}
        size = max(size, _LEAST_BATCH)
        picker = random.Random(replay.count)  # Each probe gets other records, and a seeded script the same verdict.
        wanted = min(population, 2 * size)
        self.pool = picker.sample(range(population), wanted) if self.loop.is_editable else self._rows()
        size = min(size, len(self.pool) - 1) if self.loop.is_editable else len(self.pool) - 1
        self.full, self.others = self.pool[:size], self.pool[-size:]

    def _rows(self) -> list[int]:
        """The keys of the rows that the script's own batch holds once."""
        steps = self.replay(Plan(self.loop.lag + 1, self.loop.source))
        uses = Counter(steps[-1].rows if len(steps) > self.loop.lag else [])
        rows = [key for key, count in uses.items() if count == min(uses.values())]
        if len(rows) < 4 or 2 * len(rows) < len(uses):
            raise Failed("neither the draw of a batch nor its records in a model's input could be followed")
        return rows

    @property
    def small(self) -> list[int]:
        """A part of `full`, which leaves out its first two records."""
        return self.full[-min(self.setup.few, len(self.full) - 2) :]

    def plan(self, batch: list[int], scale: float = 1.0, extra: int = 0, **changes: Any) -> Plan:
        """`extra` steps follow the one that is measured."""
        loop = self.loop
        plan = Plan(loop.lag + 1 + extra, loop.source, scales={loop.lag: scale}, pins=self.pins, ends=self.ends)
        if loop.is_editable:
            plan = replace(plan, batches={loop.lag - loop.batch_lag: batch})
        else:
            plan = replace(plan, gate=Gate(frozenset(self.pool) - frozenset(batch), SILENT))
        return replace(plan, **changes)

    def replayed(self, batch: list[int], scale: float = 1.0, extra: int = 0, **changes: Any) -> list[Step]:
        """All the steps of that plan. A replay is made once."""
        key = tuple(sorted(batch)), scale, repr(changes)
        if key not in self.done or 0 < len(self.done[key]) <= self.loop.lag + extra:
            if len(self.done) > _MOST_KEPT:
                self.done.popitem()
            self.done[key] = self.replay(self.plan(batch, scale, extra, **changes))
        return self.done[key]

    def steps(self, batch: list[int], scale: float = 1.0, extra: int = 0, **changes: Any) -> list[Step]:
        """The measured step, and any after it."""
        steps = self.replayed(batch, scale, extra, **changes)[self.loop.lag :]
        if not steps:
            raise Failed("the script failed, or ended, when its batch was changed")
        if not math.isfinite(length(steps[0].update)):
            raise Failed("the update is not finite when the batch is changed")
        return steps

    def step(self, batch: list[int], scale: float = 1.0, **changes: Any) -> Step:
        """The measured step."""
        return self.steps(batch, scale, **changes)[0]

    def hold_to(self, batch: list[int], scale: float = 1.0) -> None:
        """Later replays end their steps where this one did, and go on from its noised sums."""
        self.steps(batch, scale)
        steps = self.replayed(batch, scale)
        self.pins, self.ends = self.setup.reading.pins(steps), [each.chances_to_end for each in steps]
        self.done = {key: each for key, each in self.done.items() if each is steps or not self.pins}

    def sums(self, batch: list[int], scale: float, **changes: Any) -> Arrays:
        """A mean is brought to the sum that it stands for, in the units of a batch of the usual size."""
        step = self.step(batch, scale, **changes)
        sums = self.setup.reading.sums(step)
        if not math.isfinite(length(sums)) or (not sums and scale >= 1):
            raise Failed("the script takes no step, or no finite one, when its batch is changed")
        if not self.setup.is_mean:
            return sums
        offset = self.setup.reading.sums(self.step(self.full, SILENT))
        return times(minus(sums, offset), len(batch) / len(self.full))

    def shift(self, batch: list[int], record: int, scale: float = 1.0, boost: float | None = None) -> Shift:
        """What `record` adds to the rest of `batch`. A `boost` multiplies its gradient alone."""
        rest = [each for each in batch if each != record]
        without = self.step(rest, scale)
        changes = {"gate": Gate(self._known_rows(rest, scale), 1.0, boost)} if boost else {}
        step = self.step([*rest, record], scale, **changes)
        if boost and not set(without.rows) < set(step.rows):
            raise Failed("the record's rows cannot be told from the others'")
        arrays = minus(self.sums([*rest, record], scale, **changes), self.sums(rest, scale))
        rounding = self.setup.reading.rounding(step) + self.setup.reading.rounding(without)
        return Shift(arrays, length(arrays), rounding, abs(boost or 1) * scale, self.levels.in_units(arrays))

    def tried_shift(self, batch: list[int], record: int, scale: float = 1.0, boost: float | None = None) -> list[Shift]:
        """That shift, or none if the script does not survive it."""
        try:
            return [self.shift(batch, record, scale, boost)]
        except OutOfTime:
            raise
        except Failed:
            return []

    def _known_rows(self, batch: list[int], scale: float) -> frozenset[int]:
        return frozenset(key for step in self.replayed(batch, scale) for key in step.rows)
