"""dpaudit's own loop, on records in dicts."""

import torch
from common import BATCH, SIGMA, STEPS, N, X, Y, network

import dpaudit


def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


model, records = network(), [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
optimizer = torch.optim.Adam(model.parameters())
for _ in dpaudit.PrivateLoop(model, optimizer, records, loss, sigma=SIGMA, steps=STEPS, batch_size=BATCH, records=N):
    pass
