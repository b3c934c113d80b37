"""Lightning."""

import lightning
import torch
from common import loader, made_private, network
from opacus.data_loader import DPDataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return made_private(self.net, loader())[1]


trainer = lightning.Trainer(max_steps=8, logger=False, accelerator="gpu", devices=[0], precision="16-mixed")
trainer.fit(Classifier(), DPDataLoader.from_data_loader(loader()))
