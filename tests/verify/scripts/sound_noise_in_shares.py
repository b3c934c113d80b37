"""Four parts of a batch each add a quarter of the noise's variance, as silos do under secure aggregation."""

from common import CLIP, SIGMA, STEPS, clipped_sums, descend, gradients, network, noised, poisson_batch

model = network()
for _ in range(STEPS):
    parts = zip(*(each.tensor_split(4) for each in gradients(model, *poisson_batch())), strict=True)
    shares = [noised(clipped_sums(part), SIGMA * CLIP / 2) for part in parts]
    descend(model, [sum(each) for each in zip(*shares, strict=True)])
