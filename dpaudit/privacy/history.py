"""A run's steps as plain numbers, and rounding a long schedule of them without ever lowering ε."""

import math

# Stretches of training, each as (noise multiplier, sample rate, steps).
History = tuple[tuple[float, float, int], ...]


def coarsened(history: History, most: int) -> History:
    """At most so many stretches. Similar ones are joined, under their least noise and their highest sample rate."""
    stretches = [stretch for stretch in history if stretch[2] > 0]
    whole = [stretch for stretch in stretches if stretch[1] == 1]
    if len(whole) > 1:  # Gaussian steps on all the rows compose exactly into one.
        noise = sum(steps / z**2 for z, _, steps in whole) ** -0.5
        stretches = [(noise, 1.0, 1), *(stretch for stretch in stretches if stretch[1] != 1)]
    width = 1e-9  # Of a bucket, in the logarithms of both.
    while len(buckets := _bucketed(stretches, width)) > most:
        width = max(1e-4, 1.25 * width)
    return tuple(buckets)


def _bucketed(stretches: list[tuple[float, float, int]], width: float) -> list[tuple[float, float, int]]:
    buckets: dict[tuple[float, float], tuple[float, float, int]] = {}
    for z, rate, steps in stretches:
        key = math.log(z) // width, math.log(rate) // width
        least_noise, highest_rate, total = buckets.get(key, (z, rate, 0))
        buckets[key] = min(least_noise, z), max(highest_rate, rate), total + steps
    return list(buckets.values())
