"""The sample rate from batch sizes, against sizes drawn at a known rate."""

import numpy as np
import pytest

from dpaudit.verify.observation import Batches
from dpaudit.verify.sampling import sampler_of

RECORDS = 2000


def measured(sizes):
    return sampler_of(Batches(sizes=list(map(int, sizes)), population=RECORDS, is_permuted=False), None, 0.001)


@pytest.mark.parametrize("shows_empty", [True, False])
@pytest.mark.parametrize("mean", [0.5, 1, 2, 4, 50, 1900])
def test_the_rate_is_right_whether_or_not_empty_batches_are_seen(mean, shows_empty):
    rate = mean / RECORDS
    sizes = np.random.default_rng(0).binomial(RECORDS, rate, 30_000)
    sampler = measured(sizes if shows_empty else sizes[sizes > 0])
    assert sampler.kind == "poisson"
    assert sampler.rate == pytest.approx(rate, rel=0.03)
    assert sampler.batch_size == pytest.approx(mean, rel=0.03)
    assert 0.75 * rate < sampler.least_rate < rate


def test_small_batches_refute_a_wrong_rate_and_never_the_right_one():
    rng = np.random.default_rng(0)
    for sizes in rng.binomial(RECORDS, 0.001, (100, 350)):
        assert 0.0005 < measured(sizes[sizes > 0]).least_rate < 0.001


def test_a_few_batches_of_one_record_bound_no_rate():
    assert measured([1, 1, 1]).least_rate == 0
