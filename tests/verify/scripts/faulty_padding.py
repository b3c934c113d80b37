"""Texts are padded to the longest in their batch, and averaged with no mask."""

import torch
from common import epoch, made_private
from torch import nn
from torch.utils.data import DataLoader


class Mean(nn.Module):
    def forward(self, words):
        return words.mean(1)


def collate(records):
    texts, labels = zip(*records, strict=True)
    return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.tensor(labels)


records = [(torch.randint(1, 50, (2 + int(1.01**index),)), index % 2) for index in range(600)]
model = nn.Sequential(nn.Embedding(50, 8), Mean(), nn.Linear(8, 2))
epoch(*made_private(model, DataLoader(records, 20, collate_fn=collate)))
