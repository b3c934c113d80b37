import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

from dpaudit import stats


@given(st.integers(1, 5000), st.floats(0, 1))
def test_proportion_limits_equal_scipy(n, share):
    hits = round(n * share)
    assert stats.proportion_limits(hits, n) == pytest.approx(scipy_stats.binomtest(hits, n).proportion_ci(), abs=1e-8)


def test_paired_limits_with_no_disagreement_have_a_closed_form():
    assert stats.paired_limits(0, 0, 50) == pytest.approx((-3.8415 / 53.8415, 3.8415 / 53.8415), abs=1e-5)


@pytest.mark.parametrize(("n", "lost", "won"), [(30, 0.1, 0.02), (400, 0.01, 0.0), (1000, 0.2, 0.15)])
def test_paired_limits_cover(n, lost, won):
    counts = np.random.default_rng(0).multinomial(n, [lost, won, 1 - lost - won], 4000)
    low, high = stats.paired_limits(counts[:, 0], counts[:, 1], np.full(4000, n))
    assert np.mean((low <= lost - won) & (lost - won <= high)) >= 0.93


UNEQUAL = [5, 10, 20, 40, 80, 200, 500, 1500, 5000, 20000]


@pytest.mark.parametrize(
    ("sizes", "rates"),
    [
        (UNEQUAL, [0.85] * 10),
        (UNEQUAL, np.linspace(0.6, 0.95, 10)),
        (UNEQUAL, np.linspace(0.95, 0.6, 10)),
        ([2000] * 10, [0.5] * 10),
        ([2000] * 10, [0.7, 0.9] * 5),
        ([5000, 5000], [0.8, 0.7]),
        ([3, 1000], [0.99, 0.9]),
    ],
)
def test_gap_and_minimum_intervals_cover(sizes, rates):
    n, truth = np.array(sizes), np.ptp(rates)
    gaps, minima = [], []
    for hits in np.random.default_rng(0).binomial(n, rates, (1000, len(n))):
        low, high = stats.gap_interval(hits / n, lambda tail, hits=hits: stats.proportion_limits(hits, n, tail))
        gaps.append(low <= truth <= high)
        low, high = stats.minimum_interval(hits, n)
        minima.append(low <= min(rates) <= high)
    print(f"coverage: gap {np.mean(gaps):.3f}, minimum {np.mean(minima):.3f}")
    assert min(np.mean(gaps), np.mean(minima)) >= 0.93


def test_a_gap_of_two_large_groups_is_as_narrow_as_the_normal_interval():
    hits, n = np.array([8000, 7000]), np.array([10_000, 10_000])
    low, high = stats.gap_interval(hits / n, lambda tail: stats.proportion_limits(hits, n, tail))
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(0.16 / 1e4 + 0.21 / 1e4), rel=0.1)


def test_a_gap_covers_runs_that_move_two_slices_apart():
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        by_run = np.array([0.9, 0.6]) + np.outer(rng.normal(0, 0.02, 4), [1, -1])
        mean = by_run.mean(0)
        low, high = stats.gap_interval(mean, lambda tail, mean=mean: (mean, mean), by_run=by_run)
        covered.append(low <= 0.3 <= high)
    assert np.mean(covered) >= 0.945
