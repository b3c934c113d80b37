"""A head is trained beside the private model, by a plain optimizer."""

import torch
from common import first, loader, made_private, network

body, optimizer, batches = made_private(network(), loader())
head = torch.nn.Linear(3, 3)
plain = torch.optim.SGD(head.parameters(), 0.1)
for x, y in first(batches):
    optimizer.zero_grad()
    plain.zero_grad()
    torch.nn.functional.cross_entropy(head(body(x)), y).backward()
    optimizer.step()
    plain.step()
