"""Opacus's hooks on a small CNN, with argparse, a seed, loader workers, and a save after every step."""

import argparse

import torch
from common import epoch, first, made_private
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args()
    torch.manual_seed(1)
    data = TensorDataset(torch.rand(3000, 1, 28, 28), torch.randint(10, (3000,)))
    layers = [nn.Conv2d(1, 16, 8, 2, 3), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Conv2d(16, 32, 4, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.MaxPool2d(2, 1), nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10))
    model, optimizer, batches = made_private(model, DataLoader(data, arguments.batch_size, num_workers=2))
    for batch in first(batches):
        epoch(model, optimizer, [batch])
        torch.save(model.state_dict(), "model.pt")
