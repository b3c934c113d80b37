"""Weights in a dict, Adam by hand, automatic clipping, two views of each record, and noise that is drawn first."""

import torch
from common import BATCH, CLIP, SIGMA, STEPS, gradients, network, norms, poisson_batch, weighted_sums

model = network()
weights = {name: each.detach().clone() for name, each in model.named_parameters()}
squares = dict.fromkeys(weights, 0)
for _ in range(STEPS):
    noise = [SIGMA * CLIP * torch.randn_like(each) for each in weights.values()]
    x, y = poisson_batch()
    views = [gradients(model, x * torch.rand_like(x) + 0.1 * torch.randn_like(x), y, weights) for _ in range(2)]
    means = [(a + b) / 2 for a, b in zip(*views, strict=True)]
    for name, total, each in zip(squares, weighted_sums(means, CLIP / (norms(means) + 0.01)), noise, strict=True):
        mean = (total + each) / BATCH
        squares[name] = 0.9 * squares[name] + 0.1 * mean**2
        weights[name] = weights[name] - 0.01 * mean / (squares[name].sqrt() + 1e-8)
