"""Shuffled batches and their mean, with a claim that takes nothing from sampling. NumPy adds the noise."""

import numpy as np
import torch
from common import CLIP, SIGMA, X, Y, clipped_sums, descend, gradients, network

model, x, y = network(), X[:200].numpy(), Y[:200].numpy()
for _ in range(2):
    order = np.random.permutation(200)
    for start in range(0, 200, 40):
        batch = order[start : start + 40]
        sums = [each.numpy() for each in clipped_sums(gradients(model, torch.tensor(x[batch]), torch.tensor(y[batch])))]
        sums = [torch.tensor(each + np.random.normal(0, SIGMA * CLIP, each.shape)) for each in sums]
        descend(model, sums, len(batch))
