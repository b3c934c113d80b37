"""A clip for each tensor, each with the noise for its own. The generator is seeded before each step's noise."""

import torch
from common import SIGMA, STEPS, clipped_sums, descend, gradients, network, noised, poisson_batch

model = network()
for _ in range(STEPS):
    pairs = zip(gradients(model, *poisson_batch()), [0.5, 0.1, 0.3, 0.05], strict=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        descend(model, [noised(clipped_sums([each], clip), SIGMA * clip)[0] for each, clip in pairs])
