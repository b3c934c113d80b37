"""Opacus's adaptive clipping, on a model that is built on the meta device and first trained on public records."""

import torch
from common import epoch, loader, made_private, network

with torch.device("meta"):
    model = network()
    model(torch.empty(1, 40))
model.to_empty(device="cpu")
for layer in model[0], model[-1]:
    layer.reset_parameters()
public = [(torch.randn(100, 40), torch.randint(3, (100,))) for _ in range(6)]
epoch(model, torch.optim.SGD(model.parameters(), 0.1), public)
options = {"target_unclipped_quantile": 0.5, "clipbound_learning_rate": 0.2, "unclipped_num_std": 2.5}
options |= {"clipping": "adaptive", "max_clipbound": 100.0, "min_clipbound": 0.01}
epoch(*made_private(model, loader(), **options), steps=16)
