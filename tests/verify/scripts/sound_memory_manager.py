"""Large batches, computed in parts, to a target ε."""

import torch
from common import epoch, loader, network
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager

model = network()
model, optimizer, batches = PrivacyEngine(accountant="rdp").make_private_with_epsilon(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-3),
    data_loader=loader(200),
    epochs=1,
    target_epsilon=4,
    target_delta=1e-5,
    max_grad_norm=2.0,
)
with BatchMemoryManager(data_loader=batches, max_physical_batch_size=128, optimizer=optimizer) as parts:
    epoch(model, optimizer, parts, steps=None)
