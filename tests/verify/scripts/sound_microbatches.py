"""Microbatches, with the noise for twice the clip norm."""

from common import CLIP, SIGMA, STEPS, descend, microbatch_sums, network, noised

model = network()
for _ in range(STEPS):
    descend(model, noised(microbatch_sums(model), 2 * SIGMA * CLIP), 5)
