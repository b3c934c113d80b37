"""Federated averaging. One local model serves every user, and users are drawn by Python's random."""

import copy
import random

import torch
from common import STEPS, X, Y, clipped_sums, descend, epoch, network, noised
from torch.utils.data import DataLoader, TensorDataset

model = network()
local = copy.deepcopy(model)
users = [TensorDataset(x, y) for x, y in zip(X.view(200, 10, 40), Y.view(200, 10), strict=True)]
for _ in range(STEPS):
    total = [torch.zeros_like(each) for each in model.parameters()]
    for user in [user for user in users if random.random() < 0.025]:
        local.load_state_dict(model.state_dict())
        epoch(local, torch.optim.SGD(local.parameters(), 0.3), DataLoader(user, 5, shuffle=True))
        change = [(old - new).detach()[None] for old, new in zip(model.parameters(), local.parameters(), strict=True)]
        total = [a + b for a, b in zip(total, clipped_sums(change), strict=True)]
    descend(model, noised(total), 5)
