"""The noise is chosen for a target ε, and then lowered."""

import torch
from common import CLIP, epoch, loader, network
from opacus import PrivacyEngine

model = network()
target = {"target_epsilon": 3, "target_delta": 1e-5, "epochs": 1, "max_grad_norm": CLIP}
model, optimizer, batches = PrivacyEngine(accountant="rdp").make_private_with_epsilon(
    module=model, optimizer=torch.optim.SGD(model.parameters(), 0.2), data_loader=loader(250), **target
)
epoch(model, optimizer, batches, steps=6)
optimizer.noise_multiplier /= 2
epoch(model, optimizer, batches, steps=2)
