"""The closure is handed on to the inner optimizer, which computes the gradient again."""

import torch
from common import first, loader, made_private, network

model, optimizer, batches = made_private(network(), loader())
for x, y in first(batches):

    def closure(x=x, y=y):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()

    closure()
    optimizer.pre_step()
    optimizer.original_optimizer.step(closure)
