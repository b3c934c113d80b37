"""What the preprocessing may spend. It follows from public facts alone: ε, δ, and the numbers of rows and columns."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.privacy.gaussian import gaussian_mu
from dpaudit.privacy.ledger import Entry, Ledger
from dpaudit.privacy.randomness import Randomness

_LEAST_SHARE, _MOST_SHARE = 0.15, 0.35  # Of μ². Small tables need more.
_ONE_SCALE_SHARE = 0.03  # For images, whose values all share one scale.
_ROWS_PER_DEVIATION = 60  # What the first look aims for.
_CATEGORY_DELTA = 0.1  # The share of δ for the chance that one person's category is named.
_EXACT_DEVIATION = 1.0  # Without noise, counts are still held to this, so that single rows set no knots.


@dataclass(frozen=True)
class Look:
    """Noisy counts, with one histogram for each column. Without `randomness`, the exact counts."""

    deviation: float = _EXACT_DEVIATION
    randomness: Randomness | None = None

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        if self.randomness is None:
            return counts.astype(float)
        noise = np.empty(len(counts))
        self.randomness.fill_normal(noise)
        return counts + self.deviation * noise


@dataclass(frozen=True)
class Looks:
    """Each look at the rows. `finer` is taken twice. A category is named if its noisy count passes `threshold`."""

    first: Look = Look()
    finer: Look = Look()
    centring: Look = Look()
    threshold: float = 4.0


@dataclass(frozen=True)
class Needs:
    """The histograms in each look. One unit adds at most 1 to one bin of each."""

    numbers: int
    categories: int = 0  # Columns whose categories are not declared.
    centred: int = 0


def allow(
    needs: Needs, epsilon: float, delta: float, units: int, replaces: bool, randomness: Randomness
) -> tuple[Looks, Ledger]:
    """The looks, and the entries that they cost. `replaces` means that a neighbour swaps one record for another."""
    reach = math.sqrt(2) if replaces else 1.0  # One bin falls as another rises.
    first_count = needs.numbers + needs.categories
    # A hidden-state ε is added to this one in full, so less is taken.
    whole = gaussian_mu(0.55 * epsilon, delta / 2) if replaces else gaussian_mu(epsilon, delta)
    wanted = 2 * first_count * (_ROWS_PER_DEVIATION / units / whole) ** 2
    total = whole**2 * min(_MOST_SHARE, max(_ONE_SCALE_SHARE if needs == Needs(numbers=1) else _LEAST_SHARE, wanted))
    category_delta = _CATEGORY_DELTA * delta if needs.categories else None
    entries = []

    def look(name: str, histograms: int, share: float, times: int = 1, extra_delta: float | None = None) -> Look:
        multiplier = math.sqrt(times / (share * total))
        if histograms:
            entry = Entry(name=name, noise_multiplier=multiplier, sample_rate=1, steps=times, is_preprocessing=True)
            entries.append(entry.with_known(delta=extra_delta))
        return Look(multiplier * reach * math.sqrt(histograms), randomness)

    first = look("ranges and category lists" if needs.categories else "ranges", first_count, 0.45, 1, category_delta)
    finer = look("knots" if needs.centred else "scales", needs.numbers, 0.4, times=2)
    centring = look("centring", needs.centred, 0.15)
    # A count of 1 passes this with a chance of δ / columns.
    threshold = 1 - first.deviation * special.ndtri(category_delta / needs.categories) if category_delta else math.inf
    return Looks(first, finer, centring, float(threshold)), tuple(entries)
