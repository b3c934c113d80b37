"""Hugging Face's Trainer, which takes a tiny BERT's own loss and prefetches through accelerate."""

import torch
from common import STEPS, made_private
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

records = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(1, 30, (800, 6))]
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
model = BertForSequenceClassification(BertConfig(vocab_size=30, max_position_embeddings=6, **sizes)).train()
model.bert.embeddings.requires_grad_(False)
adam = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
_, optimizer, batches = made_private(model, DataLoader(records, 20), adam)


class PrivateTrainer(Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(batches)

    def training_step(self, model, inputs, num_items_in_batch=None):
        optimizer.zero_grad()
        return super().training_step(model, inputs)


options = TrainingArguments("out", max_steps=STEPS, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True)
PrivateTrainer(model, options, train_dataset=records, optimizers=(optimizer, None)).train()
