"""What the batches that a script drew show of its sampler."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize
from scipy import stats as distributions

from dpaudit import stats
from dpaudit.record import Interval
from dpaudit.verify.observation import Batches
from dpaudit.verify.result import Sampling

WITH_REPLACEMENT = "records are drawn with replacement, so one can be in a batch twice"
_RISK = 1e-6  # Of accusing a sound script, in each test.


@dataclass(frozen=True)
class Sampler:
    """How batches are drawn. `least_rate` is what the rate is all but surely above."""

    kind: Sampling | None = None
    population: int | None = None
    batch_size: float | None = None
    rate: float | None = None
    rate_ci: Interval | None = None
    least_rate: float | None = None
    flaw: str | None = None  # What shows that batches of the right sizes are no Poisson samples.


def sampler_of(batches: Batches | None, records: int | None, claimed_rate: float | None) -> Sampler:
    """`records` is the number of training records, if the user stated it."""
    if batches is None or not batches.sizes:
        return Sampler()
    sizes, population = np.array(batches.sizes), batches.population or records
    if population is None and claimed_rate == 1 and len(set(batches.sizes)) == 1:
        population = batches.sizes[0]
    if population is not None and population < sizes.max():
        population = None
    if batches.rate is not None and population:
        rate = min(1.0, batches.rate)
        is_fixed = rate < 1 and _kind(sizes, population, False, False) == "fixed-size"
        sampler = Sampler("fixed-size" if is_fixed else "poisson", population, float(sizes.mean()), rate, None, rate)
    else:
        sampler = _from_sizes(sizes, population, batches.is_permuted, claimed_rate)
    flaw = _flaw(batches, sampler) if sampler.kind == "poisson" and sampler.rate != 1 else None
    return replace(sampler, kind="other", flaw=flaw) if flaw else sampler


def _from_sizes(sizes: np.ndarray, population: int | None, is_permuted: bool, claimed_rate: float | None) -> Sampler:
    kind = _kind(sizes, population, is_permuted, may_be_whole=claimed_rate in (None, 1))
    if kind in ("shuffle", "fixed-size") or (sizes == population).all():
        rate = population and float(sizes.max() / population)
        return Sampler(kind, population, float(sizes.max()), rate, None, rate)
    if population is None:
        return Sampler(kind, batch_size=float(sizes.mean()))
    drawn, chances = int(sizes.sum()), population * len(sizes)
    low, high = stats.proportion_limits(drawn, chances)
    least = stats.proportion_limits(drawn, chances, _RISK)[0]
    shares = [float(each) for each in (drawn / chances, low, high, least)]
    if sizes.all():  # A loop may never show the model an empty batch, and the rest are larger than the average.
        shares = [_rate_behind(share, population) for share in shares]
    rate, low_rate, high_rate, least_rate = shares
    return Sampler(kind, population, rate * population, rate, (low_rate, high_rate), least_rate)


def _rate_behind(share: float, population: int) -> float:
    """The Poisson rate at which the batches that are not empty hold this share of the records, on average."""

    def excess(rate: float) -> float:
        return rate / distributions.binom.sf(0, population, rate) - share

    smallest = share * 1e-6
    if excess(smallest) >= 0:  # Batches of one record fit any rate that is small enough.
        return 0.0
    return float(optimize.brentq(excess, smallest, share))


def _kind(sizes: np.ndarray, population: int | None, is_permuted: bool, may_be_whole: bool) -> Sampling | None:
    if (sizes == population).all():
        return "poisson"  # At a rate of 1.
    mean = float(sizes.mean())
    law = distributions.binom(population, mean / population) if population else distributions.poisson(mean)
    commonest = max(Counter(sizes.tolist()).values())
    chances = law.pmf(np.arange(math.ceil(mean + 10 * law.std() + 2)))
    if distributions.binom.sf(commonest - 1, len(sizes), chances).sum() < _RISK:
        if population is None and len(set(sizes.tolist())) == 1 and may_be_whole and not is_permuted:
            return None  # It may be the whole data each time.
        if mean >= 5 or len(set(sizes.tolist())) <= 2:  # Small batches also crowd together if empty ones go unseen.
            return "shuffle" if is_permuted else "fixed-size"
    if commonest > len(sizes) / 2 and mean >= 5:
        return None
    dispersion = distributions.chi2.cdf(((sizes - mean) ** 2).sum() / (law.var() or 1), len(sizes) - 1)
    return "other" if mean >= 10 and not _RISK < dispersion < 1 - _RISK else "poisson"


def _flaw(batches: Batches, sampler: Sampler) -> str | None:
    steps, population, rate = len(batches.sizes), sampler.population, sampler.rate
    if batches.has_duplicates and batches.most_draws == 1:
        return WITH_REPLACEMENT
    if batches.most_uses is None or not population or not rate:
        return None
    # Two Poisson samples agree on each record with this chance.
    if batches.repeats and steps**2 * (1 - 2 * rate * (1 - rate)) ** population < _RISK * 1e-3:
        return "the same batches come again, as when the sampler is seeded anew each epoch"
    if batches.rate is not None:
        return None
    if population * distributions.binom.sf(batches.most_uses - 1, steps, min(1, 1.05 * rate)) < _RISK:
        return "some records are drawn far more often than others"
    if population * distributions.binom.logcdf(batches.most_uses, steps, sampler.least_rate) < math.log(_RISK):
        return "the records are shuffled and cut into batches, so each comes once an epoch"
    return None
