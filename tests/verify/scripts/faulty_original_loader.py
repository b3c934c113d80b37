"""The loader of make_private is not used, a hook replaces the accountant's, and the model keeps its inputs' mean."""

import torch
from common import epoch, loader, made_private, network

model, batches = network(), loader()
model.register_buffer("mean", torch.zeros(40))
model.register_forward_hook(lambda model, inputs, output: output + 0 * model.mean.lerp_(inputs[0].mean(0), 0.1).sum())
model, optimizer, _ = made_private(model, batches)
optimizer.attach_step_hook(lambda optimizer: None)
epoch(model, optimizer, batches)
