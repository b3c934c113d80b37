"""A helper keeps its own clip norm, and the accountant is given another data set's size."""

from common import BATCH, CLIP, SIGMA, STEPS, clipped_sums, descend, gradients, network, noised, poisson_batch
from opacus.accountants import RDPAccountant


def private_sums(each_record, clip):
    return clipped_sums(each_record, 2.0)


model, accountant = network(), RDPAccountant()
for _ in range(STEPS):
    descend(model, noised(private_sums(gradients(model, *poisson_batch()), clip=CLIP)))
    accountant.step(noise_multiplier=SIGMA, sample_rate=BATCH / 60_000)
