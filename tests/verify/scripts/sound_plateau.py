"""One function both trains and validates, and the validation loss lowers the learning rate."""

import torch
from common import DataLoader, TensorDataset, Y, first, loader, made_private, network
from torch.nn import functional


def mean_loss(batches):
    losses = []
    for x, y in first(batches, 5):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        if loss.requires_grad:
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    return sum(losses) / len(losses)


model, optimizer, batches = made_private(network(), loader())
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
held_out = DataLoader(TensorDataset(torch.randn(500, 40), Y[:500]), 30, shuffle=True)
for _ in range(3):
    mean_loss(batches)
    with torch.no_grad():
        scheduler.step(mean_loss(held_out))
