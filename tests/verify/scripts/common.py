"""The made-up data and the small parts that the scripts share."""

import itertools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

N, BATCH, SIGMA, CLIP, STEPS = 2000, 50, 1.1, 0.5, 8
RATE = BATCH / N
X = torch.randn(N, 40)
Y = X[:, :3].argmax(1)


def network(*middle):
    return nn.Sequential(nn.Linear(40, 64), *middle, nn.Tanh(), nn.Linear(64, 3))


def loader(batch_size=BATCH, **options):
    return DataLoader(TensorDataset(X, Y), batch_size, shuffle=True, **options)


def poisson_batch(rate=RATE):
    chosen = torch.rand(N) < rate
    return X[chosen], Y[chosen]


def gradients(model, x, y, weights=None):
    """Each weight's gradient for each record."""

    def loss(weights, record, label):
        return functional.cross_entropy(torch.func.functional_call(model, weights, record[None]), label[None])

    weights = weights or {name: each.detach() for name, each in model.named_parameters()}
    return list(torch.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")(weights, x, y).values())


def norms(each_record):
    return torch.cat([each.flatten(1) for each in each_record], 1).norm(dim=1)


def weighted_sums(each_record, factors):
    return [torch.tensordot(factors, each, 1) for each in each_record]


def clipped_sums(each_record, clip=CLIP):
    return weighted_sums(each_record, (clip / norms(each_record)).clamp(max=1))


def noised(sums, deviation=SIGMA * CLIP):
    return [each + deviation * torch.randn_like(each) for each in sums]


def descend(model, sums, divisor=BATCH):
    with torch.no_grad():
        for weight, each in zip(model.parameters(), sums, strict=True):
            weight -= 0.2 * each / divisor


def microbatch_sums(model):
    """Each record belongs to one of five groups, whose mean gradient is clipped."""
    chosen, sums = torch.rand(N) < RATE, [torch.zeros_like(each) for each in model.parameters()]
    for group in range(5):
        members = chosen & (torch.arange(N) % 5 == group)
        if members.any():
            mean = torch.autograd.grad(functional.cross_entropy(model(X[members]), Y[members]), model.parameters())
            sums = [a + b for a, b in zip(sums, clipped_sums([each[None] for each in mean]), strict=True)]
    return sums


def made_private(model, batches, optimizer=None, engine=None, **options):
    from opacus import PrivacyEngine

    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.2)
    options = {"noise_multiplier": SIGMA, "max_grad_norm": CLIP} | options
    return (engine or PrivacyEngine()).make_private(module=model, optimizer=optimizer, data_loader=batches, **options)


def first(batches, steps=STEPS):
    return itertools.islice(batches, steps)


def epoch(model, optimizer, batches, loss=functional.cross_entropy, steps=STEPS):
    for x, y in first(batches, steps):
        model.zero_grad()
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
