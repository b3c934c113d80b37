"""A private discriminator, and a generator that learns from it alone."""

import torch
from common import first, loader, made_private, network
from torch.nn import functional

generator = torch.nn.Sequential(torch.nn.Linear(4, 40), torch.nn.BatchNorm1d(40))
plain = torch.optim.SGD(generator.parameters(), 0.1, momentum=0.5)
critic, optimizer, batches = made_private(network(), loader(), loss_reduction="sum")
for real, _ in first(batches):
    optimizer.zero_grad()
    scores = critic(torch.cat([real, generator(torch.rand(20, 4)).detach()]))[:, 0]
    (functional.softplus(-scores[: len(real)]).sum() + functional.softplus(scores[len(real) :]).sum()).backward()
    optimizer.step()
    critic.disable_hooks()
    plain.zero_grad()
    critic(generator(torch.randn(20, 4)))[:, 0].neg().mean().backward()
    plain.step()
    critic.enable_hooks()
