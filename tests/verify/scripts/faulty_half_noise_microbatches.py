"""Microbatches, with the noise for one clip norm."""

from common import STEPS, descend, microbatch_sums, network, noised

model = network()
for _ in range(STEPS):
    descend(model, noised(microbatch_sums(model)), 5)
