"""The clip norm is the last batch's median norm, and the noise is cut off at two deviations."""

import torch
from common import CLIP, SIGMA, STEPS, clipped_sums, descend, gradients, network, norms, poisson_batch

model, clip = network(), CLIP
for _ in range(STEPS):
    each_record = gradients(model, *poisson_batch())
    sums = clipped_sums(each_record, clip)
    descend(model, [each + SIGMA * clip * torch.randn_like(each).clamp(-2, 2) for each in sums])
    clip = norms(each_record).median()
