"""Noisy sums of errors that have no bound, and the means that follow from them.

An error up to its slice's cap is summed as it is. A larger one is far: it moves over to a count at a knot of 2, 4, 8,
... times the cap, and to one count of all the table's far rows. The knots have so much noise for their size that they
are used only as far out as they clearly hold rows. If none does, what the cap has cut off is estimated from the shape
of all rows' errors. Far rows that the knots cannot place could be of any size, and so leave no figure.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from dpaudit import stats
from dpaudit.audits.noisy.sums import ROWS, Sums, Tally, Term, estimates, noisy_sums, share
from dpaudit.audits.noisy.tail import CENTRES, Capped, kept, staying
from dpaudit.evaluation.estimates import Estimates
from dpaudit.privacy.ledger import Query

ANSWERS = 2  # That a query for capped sums must give.
_KNOTS = 2.0 ** np.arange(13)  # In caps. The last takes all that is larger.
_ROWS_WEIGHT = 0.06
_POWERS = {"square": 2, "size": 1, "error": 1}
_WEIGHTS = {"square": 0.77, "size": 0.06, "error": 0.11}
# What a count must pass, in deviations of its noise: at the first knot, further out, and in one slice alone.
_FIRST, _FURTHER, _ALONE = 2.0, 3.5, 4.5
_BEYOND = 4  # The noise at the next knot is taken so many times, to stand for the knots past it too.
_USUAL_FIRST = 0.3  # Even a light tail leaves so many deviations of rows at the first knot.
_ALL_FAR = "all far rows"
# A far row's weight at its knot. The first answer counts far rows, and the second places them if there are enough.
_COUNTING, _PLACING = 0.08, 0.9
_SIGNS_PART = 0.15  # Of that weight.
# In deviations: the excess of far rows that widens an interval, that must be placed, and that the knots can place.
_SUSPECT, _UNPLACED, _PLACEABLE = 1.5, 2.4, 4.0
_PASSING, _MOST_PASSING = 1.3, 0.1  # The rows that pass a cap: in deviations of the noise, and as a share of a slice.
_LIGHT_FAR = 0.2  # Of the rows that pass a cap, what a light tail moves to the first knot.


def passing(sizes: np.ndarray, query: Query) -> np.ndarray:
    """The share of each slice's rows that its cap should leave beyond."""
    return np.minimum(max(_PASSING * query.deviation / math.sqrt(ANSWERS), 0.1) / sizes, _MOST_PASSING)


def capped_sums(
    errors: np.ndarray,
    is_signed: bool,
    codes: np.ndarray,
    caps: np.ndarray,
    sizes: np.ndarray,
    is_light: bool,
    query: Query,
) -> Sums:
    """Both `ANSWERS` of the query, for slices with these `caps` and rough `sizes`. Losses are not signed.

    A row at a knot adds a length of at most 1. One between two knots is shared between them, and so adds no more.
    """
    relative = np.minimum(abs(errors) / caps[codes], _KNOTS[-1])
    knot = (np.searchsorted(_KNOTS, relative) - 1).clip(0)
    onward = ((relative**2 / _KNOTS[knot] ** 2 - 1) / 3).clip(0, 1)

    def at_knots(name: str, values: np.ndarray | float) -> tuple[list[str], np.ndarray]:
        places, size = codes * len(_KNOTS) + knot, len(caps) * len(_KNOTS)
        totals = np.bincount(places, values * (1 - onward), size) + np.bincount(places + 1, values * onward, size)
        return [f"{name} {index}" for index in range(1, len(_KNOTS))], totals.reshape(len(caps), -1)[:, 1:]

    weights = _WEIGHTS if is_signed else {"size": 1 - _ROWS_WEIGHT}
    terms = {
        name: Term(kept(relative, power), weights[name], CENTRES[power], 1 - CENTRES[power])
        for name, power in _POWERS.items()
        if name in weights and name != "error"
    }
    places = [Tally(*at_knots("count", 1.0), 1 - is_signed * _SIGNS_PART)]
    if is_signed:
        near = np.minimum(relative, 1) * staying(relative)
        terms["error"] = Term(np.sign(errors) * near, weights["error"], 0, 1)
        places.append(Tally(*at_knots("sign", np.sign(errors)), _SIGNS_PART))
    all_far = np.zeros((len(caps), 1))
    all_far[0] = places[0].totals.sum()  # In the first slice's place, so that it has the noise of one count.
    usual = _LIGHT_FAR * float(passing(sizes, query) @ sizes)

    def answer(for_places: float) -> Sums:
        tallies = [each._replace(weight=each.weight * for_places) for each in places]
        tallies.append(Tally([_ALL_FAR], all_far, 1 - _ROWS_WEIGHT - for_places))
        return noisy_sums(query, codes, len(caps), terms, tallies, _ROWS_WEIGHT)

    first = answer(_COUNTING)
    excess, deviation = _excess(first, usual)
    sums = first.with_repeat(answer(_COUNTING if is_light and excess < _PLACEABLE * deviation else _PLACING))
    return _in_own_units(sums, list(terms), caps, sizes, _reach(sums, sizes, usual, is_light))


def _excess(sums: Sums, usual: float) -> tuple[float, float]:
    """The far rows beyond the `usual` number of a light tail, and the deviation of that."""
    form = sums.form(_ALL_FAR)
    return sums.total(form)[0] - usual, math.hypot(math.sqrt(sums.noise(form)[0]), usual / 2)


class _Reach(NamedTuple):
    top: int  # The furthest knot in use, or 0.
    may_go_on: bool  # Whether the next knot could hold rows.
    is_bounded: bool  # Whether the knots in use hold the far rows that there are.


def _reach(sums: Sums, sizes: np.ndarray, usual: float, is_light: bool) -> _Reach:
    is_filled = sizes >= min(sizes.max(), 50)
    top, (excess, deviation) = _knots_in_use(sums, is_filled), _excess(sums, usual)
    used = sum((sums.form(f"count {index}") for index in range(1, top + 1)), 0 * sums.form(ROWS))
    unplaced = excess - max(0.0, sums.total(used)[is_filled].sum())
    # These knots were chosen for their high counts, so only half of their noise can excuse a shortfall.
    is_placed = unplaced < _UNPLACED * math.sqrt(deviation**2 + sums.noise(used)[is_filled].sum() / 2)
    if 0 < top < len(_KNOTS) - 1 and unplaced > deviation:
        top += 1
    return _Reach(top, top > 0 or not is_light or excess > _SUSPECT * deviation, is_placed and top < len(_KNOTS) - 1)


def _knots_in_use(sums: Sums, is_filled: np.ndarray) -> int:
    """The furthest knot that clearly holds rows, or 0."""
    forms = [sums.form(f"count {index}") for index in range(1, len(_KNOTS))]
    counts = np.column_stack([sums.total(form) / np.sqrt(sums.noise(form)) for form in forms])
    filled = counts[is_filled]
    filled[:, 0] -= _USUAL_FIRST
    pooled = filled.sum(0) / math.sqrt(len(filled))
    pairs = np.append(pooled[:-1] + pooled[1:], 0) / math.sqrt(2)
    bars = np.append(_FIRST, np.full(len(pooled) - 1, _FURTHER))
    top = int(np.flatnonzero((np.maximum(pooled, pairs) > bars) | (counts > _ALONE).any(0)).max(initial=-1)) + 1
    while 0 < top < len(pooled) and pooled[top] > 1.5:  # Less evidence will do next to a knot that is filled.
        top += 1
    return top


def _in_own_units(sums: Sums, terms: list[str], caps: np.ndarray, sizes: np.ndarray, reach: _Reach) -> Sums:
    """Sums that can be added over slices.

    For each term: its sum up to the cap, over the `far` knots in use, and at the `next` one, which looks empty.
    """
    top, none = reach.top, 0 * sums.form(ROWS)
    used, following = range(1, top + 1), range(top + 1, min(top + 2, len(_KNOTS)) if reach.may_go_on else 0)

    def over(knots: range, name: str, power: int, centre: float = 0.0) -> np.ndarray:
        form = sum(((_KNOTS[index] ** power - centre) * sums.form(f"{name} {index}") for index in knots), none)
        return caps[:, None] ** power * form

    forms = {ROWS: sums.form(ROWS)}
    for name in terms:
        power = _POWERS[name]
        counted, centre = ("sign", 0.0) if name == "error" else ("count", CENTRES[power])
        forms[name] = caps[:, None] ** power * sums.form(name)
        forms[f"far {name}"] = over(used, counted, power, centre)
        forms[f"next {name}"] = over(following, counted, power, centre)
        forms[f"luck of {name}"] = over(used, "count", 2 * power)  # The variance of the far sum, as Poisson's.
    found = sums.combined(forms)
    # These have no noise. Their quotients still mean something once slices are added.
    known = {"size of the slice": sizes, "cap": sizes * caps**2, "reach": sizes * (caps * _KNOTS[top]) ** 2}
    known["fourth power of the cap"] = sizes * caps**4
    known["unbounded"] = np.full(len(caps), not reach.is_bounded)
    totals = np.column_stack([found.totals, *known.values()])
    padding = ((0, 0), (0, len(known)), (0, len(known)))
    return Sums((*found.names, *known), totals, np.pad(found.covariance, padding))


def caps_of(sums: Sums, name: str = "reach") -> np.ndarray:
    """How far each slice's errors count in full. For a sum of slices, it is the root of a mean square."""
    return np.sqrt(sums.total(sums.form(name)) / sums.total(sums.form("size of the slice")))


def is_unbounded(sums: Sums) -> np.ndarray:
    """Whether each slice may hold far rows of an unknown size."""
    return sums.total(sums.form("unbounded")) > 0


def mean_size(sums: Sums, name: str, shapes: Mapping[int, Capped]) -> Estimates:
    """The mean of the errors' sizes or squares."""
    power, rows = _POWERS[name], np.maximum(sums.rows, 1)
    shape, unit = shapes[power], caps_of(sums, "cap") ** power
    part = sums.form(name) / unit[:, None]
    mean = share(sums, part, sums.form(ROWS)).values
    dispersion = np.interp(mean, shape.means, shape.dispersion)
    # A sum of slices with different caps varies more than one slice would.
    unevenness = (caps_of(sums, "fourth power of the cap") / caps_of(sums, "cap") ** 2) ** power
    dispersion = dispersion * unevenness + (unevenness - 1) * mean / np.maximum(1 - mean, 0.1)
    near = share(sums, part, sums.form(ROWS), dispersion)
    far, following = sums.form(f"far {name}"), sums.form(f"next {name}")
    is_capped = sums.noise(far) == 0
    added = np.maximum(sums.total(far), 0) / rows
    variance = (sums.noise(far) + np.maximum(sums.total(sums.form(f"luck of {name}")), 0)) / rows**2
    variance += (added * sums.rows_deviation / rows) ** 2

    def uncapped(means: np.ndarray, ratios: np.ndarray = shape.ratios) -> np.ndarray:
        return unit * means * np.where(is_capped, np.interp(means, shape.means, ratios), 1)

    middle = uncapped(near.values)
    # The estimate of what was cut off could be out by two thirds of itself, and the tail heavier than it looks.
    variance += ((middle - unit * near.values) / 3) ** 2
    unseen = uncapped(near.values, shape.highest_ratios) - middle + np.maximum(sums.total(following), 0) / rows

    def limits(tail: float) -> stats.Limits:
        z, (low, high) = -special.ndtri(tail), near.limits(tail)
        below = np.hypot(middle - uncapped(low), z * np.sqrt(variance))
        above = np.hypot(uncapped(high) - middle, z * np.sqrt(variance + _BEYOND * sums.noise(following) / rows**2))
        return np.maximum(middle + added - below, 0), middle + added + above + unseen

    return estimates((near.n > 0) & ~is_unbounded(sums), middle + added, limits, most=math.inf)


def mean_error(sums: Sums, shapes: Mapping[int, Capped]) -> Estimates:
    """The bias. What was cut off could all be of one sign."""
    rows, square, size = np.maximum(sums.rows, 1), mean_size(sums, "square", shapes), mean_size(sums, "size", shapes)
    form = sums.form("error") + sums.form("far error")
    value = sums.total(form) / rows
    noise = sums.noise(form - value[:, None] * sums.form(ROWS)) + _BEYOND * sums.noise(sums.form("next size"))
    error = np.sqrt(np.maximum(square.values - value**2, 0) / rows + noise / rows**2)
    shape, near = shapes[1], np.maximum(sums.total(sums.form("size")), 0) / rows
    cut = near * (np.interp(near / caps_of(sums, "cap"), shape.means, shape.highest_ratios) - 1)
    cut = np.where(sums.noise(sums.form("far size")) == 0, cut, 0)

    def limits(tail: float) -> stats.Limits:
        z = -special.ndtri(tail)
        # The true number of rows could be lower, and the mean so much larger.
        half = z * error / np.sqrt(np.maximum(1 - (z * sums.rows_deviation / rows) ** 2, 0.1)) + cut
        return value - half, value + half

    return estimates(size.n > 0, value, limits, -math.inf, math.inf)
