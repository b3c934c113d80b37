"""The sum is divided by the batch's real size, so an empty batch takes no step."""

from common import STEPS, N, clipped_sums, descend, gradients, network, noised, poisson_batch

model = network()
for _ in range(STEPS):
    x, y = poisson_batch(2 / N)
    if len(x):
        descend(model, noised(clipped_sums(gradients(model, x, y))), len(x))
