"""Only gradients beyond twice the clip norm are clipped. The script also takes more steps than it claims."""

import torch
from common import CLIP, STEPS, descend, gradients, network, noised, norms, poisson_batch, weighted_sums

model = network()
for _ in range(STEPS + 1):
    each_record = gradients(model, *poisson_batch())
    lengths = norms(each_record)
    descend(model, noised(weighted_sums(each_record, torch.where(lengths > 2 * CLIP, CLIP / lengths, 1.0))))
