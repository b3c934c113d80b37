"""The cryptographic generator's time over NumPy's SFC64, for the noise and the sampling of one step.

python benchmarks/noise.py
"""

import timeit

import numpy as np

from dpaudit.privacy.randomness import Randomness

ours, numpy = Randomness(None), np.random.Generator(np.random.SFC64())


def ratio(first, second):
    return min(timeit.repeat(first, number=50, repeat=7)) / min(timeit.repeat(second, number=50, repeat=7))


for size in (500, 26_000, 269_000):
    out = np.empty(size, np.float32)
    found = ratio(lambda out=out: ours.fill_normal(out), lambda out=out: numpy.standard_normal(out=out, dtype="f4"))
    print(f"{size:,} normals: {found:.2f}×")
found = ratio(
    lambda: ours.poisson_batch(60_000, 0.01),
    lambda: numpy.choice(60_000, numpy.binomial(60_000, 0.01), replace=False, shuffle=False),
)
print(f"A batch of 600 from 60,000: {found:.2f}×")
