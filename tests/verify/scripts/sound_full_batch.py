"""Full-batch descent on plain tensors, with no module."""

import torch
from common import CLIP, SIGMA, STEPS, X, Y, clipped_sums

x, y, weight = X[:100].clone(), Y[:100].clone(), torch.zeros(40, 3)


def loss(weight, record, label):
    return torch.nn.functional.cross_entropy(record @ weight, label)


for _ in range(STEPS):
    (total,) = clipped_sums([torch.vmap(torch.func.grad(loss), (None, 0, 0))(weight, x, y)])
    weight = weight - 0.2 * (total + SIGMA * CLIP * torch.randn(40, 3)) / len(x)
