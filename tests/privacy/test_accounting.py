import math

import numpy as np
import pytest
from scipy import stats

from dpaudit.errors import InputError
from dpaudit.privacy.accounting import calibrate, running_bound, spent
from dpaudit.privacy.randomness import Randomness
from dpaudit.privacy.statement import default_delta
from tests.helpers import pld_epsilon


@pytest.mark.parametrize(
    ("history", "delta"),
    [
        ([(1, 0.01, 1000)], 1e-5),
        ([(1, 0.2, 500)], 1e-5),
        ([(1.23, 512 / 60000, 4680)], 1e-5),
        ([(0.7, 0.004, 5000)], 1e-6),
        ([(8, 0.14, 140)], 1e-5),
        ([(30, 0.01, 100)], 1e-5),
        ([(2, 0.5, 1)], 1e-7),
        ([(1, 0.01, 300), (2, 0.05, 100), (5, 1, 2)], 1e-5),
    ],
)
def test_epsilon_is_a_tight_upper_bound_on_pld(history, delta):
    ours, theirs = spent(tuple(history), delta).epsilon, pld_epsilon(history, delta)
    assert theirs - 1e-3 <= ours <= theirs + max(0.02, 0.02 * theirs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("z", "q", "steps", "delta"), [(1, 0.01, 1000, 1e-5), (0.8, 0.05, 200, 1e-7), (2, 0.02, 500, 1e-9)]
)
def test_epsilon_agrees_with_opacus(z, q, steps, delta):
    from opacus.accountants import PRVAccountant

    theirs = PRVAccountant()
    theirs.history = [(z, q, steps)]
    upper = theirs.get_epsilon(delta, eps_error=0.01)
    assert upper - 0.025 <= spent(((z, q, steps),), delta).epsilon <= upper + 1e-3


# The true values come from composing under an exponential tilt, where rounding cannot hide the tail.
@pytest.mark.parametrize(
    ("z", "q", "steps", "delta", "truth"),
    [(1, 0.001, 10_000, 1e-12, 1.1844), (1, 0.01, 100, 1e-14, 3.398), (2, 0.01, 10_000, 1e-12, 3.7591)],
)
def test_a_tiny_delta_is_never_understated(z, q, steps, delta, truth):
    assert truth <= spent(((z, q, steps),), delta).epsilon <= 1.01 * truth


def test_a_long_schedule_is_rounded_toward_less_noise():
    history = tuple((1.5 * 0.9997**step, 0.05, 1) for step in range(1000))
    rounded_up = [(history[start][0], 0.05, 200) for start in range(0, 1000, 200)]
    assert pld_epsilon(rounded_up, 1e-5) < 7.14 < spent(history, 1e-5).epsilon < 7.23


def test_full_batch_is_the_exact_gaussian():
    assert spent(((1, 1, 1),), 1e-5).epsilon == pytest.approx(4.37718, abs=1e-5)


def test_five_steps_and_five_more_cost_ten():
    assert spent(((1, 0.1, 5), (1, 0.1, 5)), 1e-5).epsilon == pytest.approx(spent(((1, 0.1, 10),), 1e-5).epsilon, 1e-3)


@pytest.mark.parametrize(
    ("z", "q", "steps", "delta"),
    [
        (0.01, 0.01, 100, 1e-5),
        (1e-4, 0.1, 10, 1e-5),
        (1, 0.01, 100, 1e-14),
        (50, 0.01, 1, 0.5),
        (1e7, 0.5, 10, 1e-5),
    ],
)
def test_edge_cases_give_a_finite_non_negative_bound(z, q, steps, delta):
    assert 0 <= spent(((z, q, steps),), delta).epsilon < math.inf


def test_no_steps_cost_nothing():
    assert spent(((1, 0.1, 0),), 1e-5).epsilon == 0


@pytest.mark.parametrize("target", [0.05, 0.5, 3, 50])
def test_calibration_spends_its_target_and_no_more(target):
    z = calibrate(target, 0.05, 200, 1e-5)
    assert 0.99 * target <= spent(((z, 0.05, 200),), 1e-5).epsilon <= target


def test_a_target_already_spent_is_refused():
    with pytest.raises(InputError, match="Raise --epsilon"):
        calibrate(1, 1.0, 10, 1e-5, before=((1, 1, 1),))


def test_the_progress_figure_never_understates():
    bound = running_bound(((1.5, 0.1, 100),), 1e-5)
    assert bound(40) >= pld_epsilon([(1.5, 0.1, 40)], 1e-5)
    assert bound(100) == spent(((1.5, 0.1, 100),), 1e-5).epsilon


@pytest.mark.parametrize("records", [10, 99_999, 100_000, 600_000, 10**7])
def test_default_delta_is_below_one_over_n(records):
    assert default_delta(records) < 1 / records


def test_sampling_includes_each_record_independently():
    randomness, included = Randomness(0), np.zeros((20_000, 12))
    for row in included:
        row[randomness.poisson_batch(12, 0.3)] += 1
    assert included.max() == 1
    assert np.abs(included.mean(0) - 0.3).max() < 0.012
    assert np.abs(np.corrcoef(included.T) - np.eye(12)).max() < 0.03


def test_noise_is_normal_and_unseeded_noise_never_repeats():
    draws = np.empty((3, 50_000), np.float32)
    for seed, row in zip((1, None, None), draws, strict=True):
        Randomness(seed).fill_normal(row)
    assert stats.kstest(draws[0], "norm").pvalue > 0.001
    assert not np.array_equal(draws[1], draws[2])


def test_seeds_that_agree_in_32_bits_give_different_noise():
    draws = np.empty((2, 8), np.float32)
    Randomness(5).fill_normal(draws[0])
    Randomness(5 + 2**32).fill_normal(draws[1])
    assert not np.array_equal(*draws)
