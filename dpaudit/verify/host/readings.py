"""Two ways to read a replayed step: where its noise is added, or else in its update.

The first is exact, and no later treatment of the noised sum disturbs it: Adam, a second clip, a moving average. The
second needs nothing of how the noise is made or added, but takes the update to be linear in both.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from .replays import Failed
from .steps import Additions, Step
from .tensors import Arrays, length

_ROUNDING = 2.4e-7
_NEGLIGIBLE = 1e-6  # Of the loudest noise, or of a shift's square.


class AtAdditions:
    """Made from two batches of different sizes. What is added to each record, as by an augmentation, differs there."""

    def __init__(self, first: Step, second: Step) -> None:
        self.sizes = {
            place: sizes
            for place, sizes in _sizes(first.additions).items()
            if _sizes(second.additions).get(place) == sizes
        }
        self.counts: set[str] = set()
        if self.sizes:
            totals = self.sums(first), self.sums(second)
            small = [name for name, each in totals[0].items() if each.numel() == 1 and len(totals[0]) > 1]
            self.counts = {name for name in small if all(float(each[name]).is_integer() for each in totals)}

    def pins(self, steps: list[Step]) -> list[Additions]:
        """What makes another replay's noised sums the same as these."""
        return [{place: each for place, each in step.additions.items() if place in self.sizes} for step in steps]

    def _read(self, step: Step, part: int) -> Arrays:
        found = _sizes(step.additions)
        if any(found.get(place) != sizes for place, sizes in self.sizes.items()):
            raise Failed("the script adds its noise in another way when its batch is changed")
        return {f"{place} {n}": each[part] for place in self.sizes for n, each in enumerate(step.additions[place])}  # type: ignore[misc]

    def sums(self, step: Step) -> Arrays:
        """Adaptive clipping's count is halved, since its analysis centres each record's part on zero."""
        return {name: each / 2 if name in self.counts else each for name, each in self._read(step, 0).items()}

    def noise(self, step: Step) -> Arrays:
        """For standard normal draws of ±1."""
        return self._read(step, 1)

    def rounding(self, step: Step) -> float:
        """How far off `sums` may be."""
        return _ROUNDING * length(self.sums(step))


class InUpdate:
    """`names` are the tensors that count. Others are judged apart: they get no noise, or copy those that do."""

    def __init__(self) -> None:
        self.names: set[str] | None = None

    def pins(self, steps: list[Step]) -> list[Additions]:
        """Nothing can be pinned."""
        return []

    def sums(self, step: Step) -> Arrays:
        """With faint noise, or with the same in each replay."""
        return {name: each for name, each in step.update.items() if self.names is None or name in self.names}

    def rounding(self, step: Step) -> float:
        """How far off `sums` may be."""
        return math.sqrt(sum(step.rounding[name] ** 2 for name in self.sums(step)))


def _sizes(additions: Additions) -> dict[str, list[int]]:
    return {place: [each.total.numel() for each in found] for place, found in additions.items()}


@dataclass(frozen=True)
class Levels:
    """The noise's standard deviation on each coordinate. `errors` are the relative ones of estimated tensors."""

    deviations: Arrays
    errors: dict[str, float]

    @classmethod
    def exact(cls, sample: Arrays) -> Levels:
        """From noise of which each coordinate is one draw of ±1."""
        return cls({name: each.double().abs() for name, each in sample.items() if each.any()}, {})

    @classmethod
    def estimated(cls, samples: list[Arrays]) -> Levels:
        """A tensor has the level of the largest one, unless its own is clearly another."""
        sizes = {name: each.numel() for sample in samples for name, each in sample.items()}
        counts = {name: size * len(samples) for name, size in sizes.items()}
        squares = {
            name: sum(float(each[name].double().square().sum()) for each in samples if name in each) for name in sizes
        }
        own = {name: math.sqrt(squares[name] / counts[name]) for name in sizes}
        own = {name: each for name, each in own.items() if each > _NEGLIGIBLE * max(own.values())}
        if not own:
            return cls({}, {})
        usual = own[max(own, key=counts.__getitem__)]
        alike = [name for name in own if abs(math.log(own[name] / usual)) < 6 / math.sqrt(counts[name])]
        pooled = sum(counts[name] for name in alike)
        own.update(dict.fromkeys(alike, math.sqrt(sum(squares[name] for name in alike) / pooled)))
        deviations = {name: torch.full((sizes[name],), each, dtype=torch.float64) for name, each in own.items()}
        return cls(deviations, {name: 1 / math.sqrt(1.3 * (pooled if name in alike else counts[name])) for name in own})

    @property
    def coordinates(self) -> int:
        """How many get noise."""
        return sum(int(each.count_nonzero()) for each in self.deviations.values())

    @property
    def usual(self) -> float:
        """The deviation of the largest tensor."""
        largest = max(self.deviations.values(), key=len, default=None)
        return 0.0 if largest is None else float(largest.square().mean().sqrt())

    def in_units(self, shift: Arrays) -> dict[str, float]:
        """Each tensor's squared shift over its noise. It is infinite where a coordinate moves that has none."""
        least, squares = _NEGLIGIBLE * length(shift) ** 2, {}
        for name, each in shift.items():
            deviation = self.deviations.get(name, torch.zeros_like(each))
            is_bare = float(each[deviation == 0].square().sum()) > least
            squares[name] = math.inf if is_bare else float((each / deviation)[deviation > 0].square().sum())
        return squares

    def error(self, squares: dict[str, float]) -> float:
        """The relative standard error of a multiplier, given its `in_units`."""
        total = sum(squares.values())
        return (
            sum(each / total * self.errors.get(name, 0) for name, each in squares.items())
            if 0 < total < math.inf
            else 0
        )


def have_same_sizes(first: Arrays, second: Arrays) -> bool:
    """Whether two noises differ in their signs alone."""
    if first.keys() != second.keys():
        return False
    apart = {name: each.abs() - second[name].abs() for name, each in first.items()}
    return length(apart) <= 3e-3 * length(first)


def excess_kurtosis(samples: list[Arrays], levels: Levels) -> float | None:
    """Zero for normal noise. None if there are too few numbers to tell."""
    values = [
        each / levels.deviations[name] for sample in samples for name, each in sample.items() if name in levels.errors
    ]
    joined = torch.cat(values)
    return float(joined.pow(4).mean() / joined.square().mean() ** 2 - 3) if len(joined) > 5000 else None
