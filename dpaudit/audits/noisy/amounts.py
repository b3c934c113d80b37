"""RMSE, MAE, bias and R², or a language model's loss, from noisy sums.

The first queries show how large each slice's errors are, and how far their tail reaches. Those set each slice's
cap, for the sums that the figures come from.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dpaudit import stats
from dpaudit.audits.noisy.capping import ANSWERS, capped_sums, caps_of, is_unbounded, mean_error, mean_size, passing
from dpaudit.audits.noisy.sums import Sums, Term, estimates, mapped, noisy_sums, quotient
from dpaudit.audits.noisy.tables import Axis, Key, Tables, Titles, cells_of, shares_of, table_needs
from dpaudit.audits.noisy.tail import Capped, Tail, ask_middle, ask_tail
from dpaudit.data.histogram import NARROWINGS, REFINEMENTS, Queries, measure
from dpaudit.errors import InputError
from dpaudit.evaluation.estimates import Estimates
from dpaudit.evaluation.examples import Examples
from dpaudit.privacy.ledger import Ledger, Query

_SCALES_PART = 0.06  # Of a table's share, for how large each slice's errors are beside those of all rows.
_SCALE_REACH = 2.5  # In doublings.
_BEARABLE_NEED = 0.4  # Small cells have low caps, which their sum would keep.
_SHIFTS = np.linspace(-8, 8, 161)
_MOST_VARIANCE_SHARE = 0.02  # Of μ², for each of the three steps to the variance that R² needs.
_LARGEST_LOSS = 300.0  # Its perplexity must still be a number.


class Variance(NamedTuple):
    """That of the amounts themselves in all rows, and how far from their middle they count in full."""

    found: Estimates
    reach: float


@dataclass(frozen=True)
class Amounts:
    """What the noisy answers say of some errors, or of losses."""

    tables: Tables
    shapes: dict[int, Capped]  # By the power of the sizes.
    variance: Variance | None

    def sizes(self, keys: Sequence[Key]) -> tuple[np.ndarray, np.ndarray]:
        """The noisy size of each slice, and the deviation of that noise."""
        sums = self.tables.of(keys)
        return sums.rows, sums.rows_deviation

    def caps(self, keys: Sequence[Key]) -> np.ndarray:
        """How far each slice's errors count in full."""
        return caps_of(self.tables.of(keys))

    def are_unbounded(self, keys: Sequence[Key]) -> np.ndarray:
        """Whether far errors of an unknown size leave each slice without figures."""
        return is_unbounded(self.tables.of(keys))

    def figures(self, keys: Sequence[Key]) -> dict[str, Estimates]:
        """Each figure that can be given in these slices, by its name in a result."""
        sums = self.tables.of(keys)
        size = mean_size(sums, "size", self.shapes)
        if "square" not in sums.names:
            perplexity = mapped(size, lambda loss: np.exp(np.minimum(loss, _LARGEST_LOSS)), 1, math.inf)
            return {"loss": size, "perplexity": perplexity}
        square = mean_size(sums, "square", self.shapes)
        found = {"rmse": mapped(square, np.sqrt, 0, math.inf), "mae": size, "bias": mean_error(sums, self.shapes)}
        # The variance has more noise, so it can miss a tail that the errors show. R² would then be far too low.
        if self.variance and not keys[0] and caps_of(sums)[0] < 2 * self.variance.reach:
            found["r2"] = mapped(quotient(square, self.variance.found), lambda left: 1 - left, -math.inf, 1)
        return found


def ask_amounts(examples: Examples, axes: Mapping[Any, Axis], rows: int, ledger: Ledger, budget: float) -> Amounts:
    """Spend this share of the ledger's `budget` on a table of records. `rows` is their noisy number."""
    errors, variance = examples.prediction.astype(float) - examples.label, None
    step = ledger.share_for(rows / 60, 1, least=0.008, most=1)
    if examples.task.has_label and step <= _MOST_VARIANCE_SHARE:
        variance = _ask_variance(examples.label.astype(float), rows, ledger, step)
        budget -= 3 * step
    needs = table_needs(axes, rows, _BEARABLE_NEED)
    # Large slices can spare more, and then more of the tail is seen.
    for_tail = ledger.share_for(rows / 90, 1, least=min(0.25, 0.035 / min(1, sum(needs.values()))), most=0.25)
    for_middle = ledger.share_for(rows / 20, 1, least=0.005, most=0.15) if axes else 0.0
    shares = shares_of(needs, budget - for_tail - for_middle)
    cells = {titles: cells_of(axes, titles, len(errors)) for titles in shares}
    sizes = {titles: _rough_sizes(axes, titles, rows) for titles in shares}
    scales: dict[Titles, np.ndarray] = {(): np.ones(1)}
    if axes:
        middle = ask_middle(abs(errors), ledger.query("report: usual size of the errors", for_middle))
        term = Term(np.log2(np.maximum(abs(errors) / middle, 1e-9)), 0.99, 0, _SCALE_REACH)

        def measure_scales(query: Query, titles: Titles) -> Sums:
            return noisy_sums(query, *cells[titles], {"doublings": term})

        for_scales = {titles: _SCALES_PART * each for titles, each in shares.items()}
        found = Tables.ask(axes, for_scales, ledger, "scale of the errors", measure_scales)
        scales = {titles: _relative_scales(sums, sizes[titles]) for titles, sums in found.sums.items()}
        shares = {titles: each - for_scales[titles] for titles, each in shares.items()}
    # Slices of different scales would look like one heavy tail, so each row is taken relative to its own.
    main = max(shares, key=shares.__getitem__)
    tail = ask_tail(
        abs(errors) / scales[main][cells[main][0]], rows, ledger.query("report: tail of the errors", for_tail)
    )

    def measure_errors(query: Query, titles: Titles) -> Sums:
        caps = _caps(tail, sizes[titles], query) * scales[titles]
        return capped_sums(errors, examples.task.has_label, cells[titles][0], caps, sizes[titles], tail.is_light, query)

    return Amounts(Tables.ask(axes, shares, ledger, "errors", measure_errors, ANSWERS), _shapes(tail), variance)


def _shapes(tail: Tail) -> dict[int, Capped]:
    return {power: tail.capped(power) for power in (1, 2)}


def _caps(tail: Tail, sizes: np.ndarray, query: Query) -> np.ndarray:
    return tail.passed_by(passing(sizes, query))


def _rough_sizes(axes: Mapping[Any, Axis], titles: Titles, rows: int) -> np.ndarray:
    """Of each cell, as if the axes were independent. The rest of a column is mostly noise, so it counts as few."""
    sizes = np.array([float(rows)])
    for title in titles:
        named = axes[title].sizes.clip(0)
        rest = max(0.0, rows - named.sum() - 0.05 * rows)
        sizes = np.outer(sizes, np.append(named, rest) / max(1.0, named.sum() + rest)).ravel()
    return sizes.clip(1)


def _relative_scales(sums: Sums, sizes: np.ndarray) -> np.ndarray:
    """How many times all rows' errors each slice's are, as far as that is clear, if they were normal."""
    normal = np.log2(special.ndtri(np.linspace(0.505, 0.995, 50)))
    expected = (normal + _SHIFTS[:, None]).clip(-_SCALE_REACH, _SCALE_REACH).mean(1) + 1e-9 * _SHIFTS
    form = sums.form("doublings")
    usual = np.average(sums.total(form) / sizes, weights=sizes**2)
    apart, noise = sums.total(form) / sizes - usual, np.sqrt(sums.noise(form)) / sizes + 0.03
    clear = apart * (1 - (noise / np.maximum(abs(apart), noise)) ** 2) / (1 + (noise / 0.5) ** 4)
    means = np.append(usual + clear, usual).clip(0.1 - _SCALE_REACH, _SCALE_REACH - 0.1)
    shifts = np.interp(means, expected, _SHIFTS)
    return 2 ** (shifts[:-1] - shifts[-1])


def _ask_variance(amounts: np.ndarray, rows: int, ledger: Ledger, step: float) -> Variance | None:
    """It is the mean squared error of a constant, less that constant's bias squared."""
    queries = Queries(
        first=ledger.query("report: range of the amounts", 0.5 * step),
        narrowing=ledger.query("report: narrow range of the amounts", 0.2 * step, times=NARROWINGS),
        finer=ledger.query("report: middle of the amounts", 0.3 * step, times=REFINEMENTS),
    )
    histogram = measure(amounts, queries)
    if histogram is None:
        return None
    errors = amounts - histogram.mean_and_spread()[0]
    try:
        tail = ask_tail(abs(errors), rows, ledger.query("report: spread of the amounts", step))
    except InputError:
        return None
    query, size = ledger.query("report: variance of the amounts", step, times=ANSWERS), np.array([float(rows)])
    sums = capped_sums(errors, True, np.zeros(len(errors), int), _caps(tail, size, query), size, tail.is_light, query)
    square, bias = mean_size(sums, "square", _shapes(tail)), mean_error(sums, _shapes(tail))

    def limits(tail: float) -> stats.Limits:
        (low, high), (least, most) = square.limits(tail), bias.limits(tail)
        return np.maximum(low - np.maximum(least**2, most**2), 0), np.maximum(high - np.clip(0, least, most) ** 2, 0)

    variance = np.maximum(square.values - bias.values**2, 0)
    found = estimates((square.n > 0) & (variance > 0), variance, limits, most=math.inf)
    return Variance(found, float(caps_of(sums)[0]))
