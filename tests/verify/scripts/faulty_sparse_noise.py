import torch
from common import CLIP, SIGMA, STEPS, clipped_sums, descend, gradients, poisson_batch
from torch import nn


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(400, 3)

    def forward(self, x):
        return self.table((x[:, 0].abs() * 100).long() % 400)


model = Lookup()
for _ in range(STEPS):
    (total,) = clipped_sums(gradients(model, *poisson_batch()))
    is_used = total.any(1, keepdim=True)
    descend(model, [total + is_used * SIGMA * CLIP * torch.randn_like(total)])
