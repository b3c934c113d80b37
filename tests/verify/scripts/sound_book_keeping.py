"""Norms from hooks, a clip and a noise for each layer, a model that returns its loss, and a moving average."""

import copy

import torch
from common import BATCH, RATE, SIGMA, STEPS, N, X, Y
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(40, 16, bias=False), nn.Linear(16, 3, bias=False)

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.last(self.first(x).tanh()), labels, reduction="sum")}


def keep(layer, inputs, output):
    def clip(gradient, a=inputs[0].detach()):  # noqa: B008
        factors = (clips[layer] / (gradient.norm(dim=1) * a.norm(dim=1))).clamp(max=1)
        sums[layer] = (factors[:, None] * gradient).T @ a

    output.register_hook(clip)


model, sums = Model(), {}
average, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
clips = {model.first: 1.0, model.last: 0.1}
for layer in clips:
    layer.register_forward_hook(keep)
for _ in range(STEPS):
    chosen = torch.randperm(N)[: int(torch.distributions.Binomial(N, RATE).sample())]
    model(x=X[chosen], labels=Y[chosen])["loss"].backward()
    for layer, clip in clips.items():
        layer.weight.grad = torch.normal(sums[layer], 2**0.5 * SIGMA * clip) / BATCH
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    for old, new in zip(average.parameters(), model.parameters(), strict=True):
        old.data.lerp_(new.data, 0.1)
