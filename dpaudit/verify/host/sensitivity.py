"""How far one record can move a step: real records are added and removed, at their own size and at others.

If a record's effect is the same in any batch, a few records at a few sizes show the most that it can be. If it is
not, the records are coupled, and many are tried.
"""

from __future__ import annotations

import math
import time
from typing import Any, Iterator

from .noise import Findings
from .readings import AtAdditions
from .replays import Failed, OutOfTime
from .steps import Step
from .tensors import length, minus
from .trials import Shift, Trials

_TINY = 1e-3  # No clip binds at this scale.
_COUPLED = 0.02  # Of a record's effect.
_UNBOUNDED = 30.0  # In units of the noise.
_SEARCH_SECONDS, _MOST_REMOVED = 15.0, 64
_BOOST = 1e4
_SAME_LENGTH = 1.0003  # The ratio within which a clip brings two gradients.
_SAME_RECORD = 1e-3  # Of their length, how far apart the shifts of two equal records may be.


class Sensitivity:
    """`shifts` holds all that were measured. `lone` is that of a huge gradient in a small batch."""

    def __init__(self, trials: Trials) -> None:
        self.trials, self.setup = trials, trials.setup
        self.record = trials.full[0]
        self.shifts: list[Shift] = []
        self.lone: list[Shift] = []
        self.findings: Findings = {}

    def _size(self, shift: Shift) -> float:
        return shift.size if self.trials.levels.deviations else shift.length

    @property
    def largest(self) -> Shift:
        """In units of the noise."""
        return max(self.shifts, key=self._size)

    def _small(self, scale: float, record: int | None = None) -> Shift:
        record = self.record if record is None else record
        self.shifts.append(self.trials.shift(self.trials.small, record, scale))
        return self.shifts[-1]

    def measure_briefly(self) -> None:
        """One huge gradient, and another if it seems unbounded."""
        self.lone = [self._small(self.setup.huge)]
        if self.setup.huge == 1:
            self._many_real_records()
        elif self.lone[0].size > _UNBOUNDED or not self.trials.levels.deviations:
            self.findings["growth"] = self.lone[0].length / (self._small(self.setup.huge / 100).length or math.inf)

    def measure(self, is_first: bool) -> None:
        """Everything. The first probe of a loop also settles how its sums are to be read."""
        if is_first:
            self._choose_scales()
        self.measure_briefly()
        if is_first and self.findings.get("growth", 0) > 5 and self._many_real_records():
            self._use_real_records_alone()
            self.measure_briefly()
        self.lone.append(self._small(self.setup.huge, self.trials.full[1]))
        self.measure_coupling((1.0, _TINY, self.setup.huge) if self.setup.huge > 1 else (1.0,))
        if self.setup.huge > 1:
            self._climb()
        self._compare_noises()

    def _choose_scales(self) -> None:
        trials, setup = self.trials, self.setup
        for setup.huge in (1e6, 1e3, 30.0):  # Local steps may overflow.
            if trials.tried_shift(trials.small, self.record, setup.huge):
                break
        if trials.loop.is_editable and self._interaction(setup.huge) > _COUPLED:
            setup.is_mean = True
            setup.is_mean = all(self._interaction(scale) <= _COUPLED for scale in (setup.huge, 1.0))
        self.findings["is_mean"] = setup.is_mean
        if not length(minus(trials.sums(trials.full, 1.0), trials.sums(trials.full, _TINY))):
            self._use_real_records_alone()

    def _use_real_records_alone(self) -> None:
        """The script works out its gradients, or their norms, without autograd. A scaled one would tell nothing."""
        self.setup.huge, self.shifts = 1.0, []
        self.findings.pop("growth", None)

    def _many_real_records(self) -> bool:
        """Whether three records make the longest shift, as when a clip binds. Two often do by chance."""
        records = [each for each in reversed(self.trials.pool) if each not in self.trials.small]
        shifts = [self._small(1.0, record) for record in records[:8]]
        if _count_longest(shifts) == 2:
            shifts += [self._small(1.0, record) for record in records[8:32]]
        self.findings["clip_binds"] = _count_longest(shifts) > 2
        return bool(self.findings["clip_binds"])

    def _climb(self) -> None:
        """A wrong clip lets most through a little above its norm, so gradients of that size are tried too."""
        slope = self._size(self.trials.shift(self.trials.small, self.record, _TINY)) / _TINY
        slope = slope or self._size(self._small(1.0))
        if not 0 < slope < math.inf or self.findings.get("growth", 0) > 5:
            return
        for factor in (1.15, 2.5, 2.0, 1.5, 1.3, 1.3, 1.3):
            reached = self._size(self.largest)
            if self._size(self._small(factor * reached / slope)) < 1.02 * reached and factor != 1.15:
                break

    def _compare_noises(self) -> None:
        trials, reading = self.trials, self.setup.reading
        if isinstance(reading, AtAdditions):
            sizes = [length(reading.noise(trials.step(trials.small, scale))) for scale in (1.0, self.setup.huge)]
            if abs(sizes[0] - sizes[1]) > 1e-4 * sizes[0]:
                self.findings["noise_follows_data"] = True

    # Records that affect each other.

    def _widen_if_it_matters(self, scale: float, tries: int) -> None:
        """The small batch may by chance hold a record that the full one turns on, such as one of the longest."""
        trials, size = self.trials, len(self.trials.small)
        if self._interaction(scale) > _COUPLED:
            return
        unused = [each for each in trials.others if each not in trials.full]
        for start in range(0, min(tries * size, len(unused) - size + 1), size):
            spare = unused[start : start + size]
            if self._interaction(scale, spare) > _COUPLED:
                full, trials.full = trials.full, trials.full + spare
                if self._interaction(scale) <= _COUPLED:  # It is the spare ones that the batch now turns on.
                    trials.full = full[:-size] + spare + full[-size:]
                return

    def _interaction(self, scale: float, small: list[int] | None = None) -> float:
        """By how much the other records change one record's effect, as a share of it."""
        batches = small or self.trials.small, self.trials.full
        few, many = (self.trials.shift(batch, self.record, scale) for batch in batches)
        apart = length(minus(few.arrays, many.arrays)) - 8 * (few.rounding + many.rounding)
        return max(0.0, apart) / (max(few.length, many.length) or math.inf)

    def measure_coupling(self, scales: tuple[float, ...] = (_TINY,)) -> None:
        """At these scales. If there is any, the worst record is searched for."""
        trials = self.trials
        self._widen_if_it_matters(min(scales), tries=4 if len(scales) > 1 else 1)
        by_scale = {scale: self._interaction(scale) for scale in scales}
        self.shifts += [
            trials.shift(batch, self.record, scale) for scale in scales for batch in (trials.small, trials.full)
        ]
        self.findings["interaction"] = max(by_scale.values())
        if self.findings["interaction"] <= _COUPLED:
            return
        few, many = trials.step([*trials.small, self.record]), trials.step(trials.full)
        self.findings["is_steady"] = few.generator_state == many.generator_state
        self.findings["coupling"] = self._cause(few, many)
        end, ceiling = time.monotonic() + _SEARCH_SECONDS, 2.1 * min(map(self._size, self.lone))
        if many.heard and trials.levels.deviations:  # Beyond this, the accountant's claim is plainly broken.
            ceiling = 1.1 / (many.heard[0][1] or math.inf)
        try:
            for batch, record, scale, boost in self._searched():
                if self._size(self.largest) > ceiling or time.monotonic() > end:
                    break
                self.shifts = [self.largest, *trials.tried_shift(batch, record, scale, boost)]
        except OutOfTime:
            return

    def _searched(self) -> Iterator[tuple[list[int], int, float, Any]]:
        trials, full = self.trials, self.trials.full
        tiny = self._size(trials.shift(full, self.record, _TINY))
        near_clip = 0.8 * _TINY * self._size(self.lone[0]) / tiny if 0 < tiny < math.inf else 1.0
        boosts = (_BOOST, -_BOOST) if trials.loop.is_editable and self.setup.huge > 1 else (None,)
        for scale in (1.0, near_clip, self.setup.huge):
            yield from ((full, record, scale, boost) for record in full[:2] for boost in boosts)
        if self.findings["coupling"] == "microbatches":
            yield from ((full, record, self.setup.huge, _BOOST) for record in full[2:10])
            return
        scales = [near_clip * each for each in (1, 1 / 6, 6)] if self.setup.huge > 1 else [1.0]
        for position, record in enumerate(full[:_MOST_REMOVED]):
            yield full, record, 1.0, None
            if position < 24:  # In a small batch, one record is a larger share of any total.
                neighbours = (full + full)[position + 1 : position + 1 + len(trials.small)]
                yield neighbours, record, scales[position % len(scales)], None
                yield (neighbours, record, 1.0, None) if position % 2 else (full, record, near_clip, boosts[-1])

    def _cause(self, few: Step, many: Step) -> str:
        """The first place where the small batch's records are not as they are in the full one."""
        trials, huge = self.trials, self.setup.huge
        counts = [len(trials.step(batch).rows) for batch in (trials.small, trials.full[1:])]
        if len(few.rows) > counts[0] and len(many.rows) == counts[1]:
            return "displacing"
        if few.rows and len(set(few.rows) - set(many.rows)) > len(set(few.rows)) / 2:
            return "inputs"
        for step in (few, trials.step(trials.small)):
            if _have_other_outputs(step, many):
                is_padded = {width for _, width in step.calls} != {width for _, width in many.calls}
                return "padding" if is_padded else "outputs"
        try:
            sums = [trials.sums(batch, huge) for batch in ([*trials.small, self.record], trials.full)]
        except Failed:
            return "loss"
        if (
            huge > 1
            and abs(length(sums[0]) / (length(sums[1]) or math.inf) - 1) < 0.01
            and len(trials.full) > len(trials.small) + 2
        ):
            return "sum"
        # Chunks whose rows are clipped one by one add up to far more than one clip norm each.
        is_grouped = many.gradients_taken > 1 and 1 < len(many.calls) < len(trials.full)
        most = 1.5 * len(many.calls) * max(each.length for each in self.lone)
        return "microbatches" if is_grouped and huge > 1 and length(sums[1]) <= most else "loss"


def _count_longest(shifts: list[Shift]) -> int:
    """How many are as long as the longest. Equal records count once."""
    least = max((each.length for each in shifts), default=0) / _SAME_LENGTH
    longest: list[Shift] = []
    for shift in shifts:
        distances = (length(minus(shift.arrays, each.arrays)) for each in longest)
        if shift.length > least and all(each > _SAME_RECORD * least for each in distances):
            longest.append(shift)
    return len(longest)


def _have_other_outputs(few: Step, many: Step) -> bool:
    def is_near(first: list[float], second: list[float]) -> bool:
        return all(abs(a - b) <= 1e-4 * max(map(abs, first)) for a, b in zip(first, second))

    return any(not is_near(row, many.outputs.get(key, row)) for key, row in few.outputs.items())
