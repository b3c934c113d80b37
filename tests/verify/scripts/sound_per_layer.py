"""Opacus's clip for each tensor, with the noise of all of them. The first layer's gradients are tiny."""

import torch
from common import SIGMA, epoch, loader, network
from opacus import PrivacyEngine

model = network()
torch.nn.init.zeros_(model[-1].weight)
options = {"noise_multiplier": SIGMA, "max_grad_norm": [0.4, 0.1, 0.3, 0.1], "clipping": "per_layer"}
optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
epoch(*PrivacyEngine().make_private(module=model, optimizer=optimizer, data_loader=loader(), **options))
