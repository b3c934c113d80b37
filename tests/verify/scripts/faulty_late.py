"""The noise is halved late in the run, and the last step has none."""

from common import CLIP, SIGMA, clipped_sums, descend, gradients, network, noised, poisson_batch

model = network()
for step in range(14):
    sums = clipped_sums(gradients(model, *poisson_batch()))
    descend(model, noised(sums, SIGMA * CLIP / (1 if step < 8 else 2)) if step < 13 else sums)
