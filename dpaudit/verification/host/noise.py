"""The noise on each tensor, from replays that differ in nothing else."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.verification.host.watch import Arrays

_RISK = 1e-6
_NEGLIGIBLE = 1e-3  # Of the usual noise.


@dataclass(frozen=True)
class Level:
    """A standard deviation, and the degrees of freedom behind it."""

    deviation: float
    freedom: int

    def scaled_to(self, chance: float) -> float:
        """The true deviation lies below this with about that chance."""
        return self.deviation * math.sqrt(self.freedom / special.chdtri(self.freedom, chance))


def _level(draws: np.ndarray) -> Level:
    """Of (replays, coordinates). What a whole tensor shares is left out, since it hides no difference between them."""
    residuals = draws - draws.mean(0, dtype=float)
    freedom = (len(draws) - 1) * draws.shape[1]
    if draws.shape[1] > 1:
        residuals -= residuals.mean(1, keepdims=True)
        freedom -= len(draws) - 1
    return Level(math.sqrt(float(np.square(residuals).sum()) / freedom), freedom)


def _pooled(levels: list[Level]) -> Level:
    freedom = sum(each.freedom for each in levels)
    return Level(math.sqrt(sum(each.deviation**2 * each.freedom for each in levels) / freedom), freedom)


def noise_levels(replays: list[Arrays]) -> tuple[Level, dict[str, Level]]:
    """The usual level, and each tensor's. A tensor has the usual one unless its own is clearly another."""
    own = {name: _level(np.array([each[name] for each in replays])) for name in replays[0]}
    loudest = max(each.deviation for each in own.values())
    noised = {name: each for name, each in own.items() if each.deviation > _NEGLIGIBLE * loudest}
    levels = {name: Level(0.0, 1) for name in own}
    if not noised:
        return Level(0.0, 1), levels
    largest = max(noised.values(), key=lambda each: each.freedom)

    def is_alike(level: Level) -> bool:
        chance = special.fdtr(level.freedom, largest.freedom, (level.deviation / largest.deviation) ** 2)
        return bool(_RISK < chance < 1 - _RISK)

    usual = _pooled([each for each in noised.values() if is_alike(each)])
    return usual, levels | {name: usual if is_alike(each) else each for name, each in noised.items()}


def multiplier(shift: Arrays, levels: dict[str, Level]) -> tuple[float, tuple[float, float]]:
    """The noise over a probe's shift, each tensor by its own noise, with a range that chance all but never leaves."""
    squares = {name: float(np.square(each, dtype=float).sum()) for name, each in shift.items()}
    least = 1e-6 * sum(squares.values())
    squares = {name: each for name, each in squares.items() if each > least}
    if any(not levels[name].deviation for name in squares):
        return 0.0, (0.0, 0.0)

    def at(chance: float | None) -> float:
        deviations = {
            name: levels[name].deviation if chance is None else levels[name].scaled_to(chance) for name in squares
        }
        return sum(square / deviations[name] ** 2 for name, square in squares.items()) ** -0.5

    return at(None), (at(_RISK), at(1 - _RISK))
