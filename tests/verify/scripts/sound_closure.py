"""A closure, and noise that falls at every step."""

from common import first, loader, made_private, network
from opacus.schedulers import ExponentialNoise
from torch.nn import functional

model, optimizer, batches = made_private(network(), loader())
schedule = ExponentialNoise(optimizer, gamma=0.9)
for x, y in first(batches):

    def closure(x=x, y=y):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        return loss

    optimizer.step(closure)
    schedule.step()
