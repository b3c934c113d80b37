import torch
from common import first, loader, made_private, network
from torch.nn import functional

model, optimizer, batches = made_private(network(), loader())
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
for _ in range(3):
    losses = []
    for x, y in first(batches, 5):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    scheduler.step(sum(losses) / len(losses))
