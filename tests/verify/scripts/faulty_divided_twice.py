"""The noise is scaled for the mean and then added to the sum, which is never set back to zero."""

from common import BATCH, CLIP, SIGMA, STEPS, clipped_sums, descend, gradients, network, noised, poisson_batch

model, sums = network(), [0, 0, 0, 0]
for _ in range(STEPS):
    sums = [old + new for old, new in zip(sums, clipped_sums(gradients(model, *poisson_batch())), strict=True)]
    descend(model, noised(sums, SIGMA * CLIP / BATCH))
