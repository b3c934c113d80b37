"""The loss is divided by the sum of the batch's class weights."""

import torch
from common import epoch, loader, made_private, network

loss = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 1.0, 30.0]))
epoch(*made_private(network(), loader(25), max_grad_norm=10.0), loss)
