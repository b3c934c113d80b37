"""Privacy for each user: users are sampled, and a user's whole update is clipped as one.

The update is one gradient step on the mean loss of the user's rows. With personal heads this is CENTAUR
(Shen et al. 2023): a sampled user first fits a head of their own, which never leaves them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.models.classifier import Classifier
from dpaudit.models.personal import PersonalHeads, fit_heads
from dpaudit.training.engines.base import IGNORED
from dpaudit.training.engines.fast import FastEngine
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Trainer

MAX_ROWS = 512  # A user with more takes a fresh sample of this many each time.


def rows_by_user(inputs: Inputs) -> list[np.ndarray]:
    assert inputs.rows.users is not None
    return [rows for rows in inputs.rows.users.members() if len(rows)]


def padded_chunks(
    inputs: Inputs, users: list[np.ndarray], chunk: int, rng: np.random.Generator
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Positions in `users`, their inputs, and their labels shaped (users, rows), padded with ignored rows."""
    order = sorted(range(len(users)), key=lambda index: -len(users[index]))
    while order:
        width = min(MAX_ROWS, len(users[order[0]]))
        count = max(1, chunk // width)
        part, order = order[:count], order[count:]
        chosen = [users[i] if len(users[i]) <= width else rng.choice(users[i], width, replace=False) for i in part]
        x, y = inputs.get(np.concatenate([np.resize(rows, width) for rows in chosen]))
        sizes = torch.tensor([len(rows) for rows in chosen], device=y.device)
        yield part, x, y.view(-1, width).masked_fill(torch.arange(width, device=y.device) >= sizes[:, None], IGNORED)


class _WithHeads(nn.Module):
    """The shared body under each user's own head. The heads are constants, so only the body gets a gradient."""

    def __init__(self, body: nn.Module, classes: int) -> None:
        super().__init__()
        self.body, self.classes = body, classes
        self.labels: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        features = self.body(x)
        if self.labels is None:  # While the engine is being checked, any fixed head will do.
            return features.sum(1, keepdim=True) * torch.arange(self.classes, device=x.device)
        features = features.unflatten(0, self.labels.shape)
        return PersonalHeads.apply_to(features, fit_heads(features.detach(), self.labels, self.classes)).flatten(0, 1)


class UserTrainer(Trainer):
    def __init__(self, model: Classifier, inputs: Inputs, *arguments: Any) -> None:
        self.users = rows_by_user(inputs)
        super().__init__(model, inputs, *arguments)
        self.rng = self.randomness.generator()
        if self.plan is None:  # Each user still counts once, which needs per-user factors.
            self.engine = FastEngine(self.network)

    def units(self) -> int:
        return len(self.users)

    def build_network(self) -> nn.Module:
        spec = self.model.spec
        return _WithHeads(self.model.trainable(), len(spec.layout.classes)) if spec.personal else self.model.trainable()

    def sum_gradients(self, batch: np.ndarray) -> None:
        self.gradient.zero_()
        for _, x, y in padded_chunks(self.inputs, [self.users[index] for index in batch], self.chunk, self.rng):
            # The engine averages over the padded width; this turns that into the mean of the real rows.
            unpad = y.shape[1] / (y != IGNORED).sum(1)

            def scale(norms: Tensor, unpad: Tensor = unpad) -> Tensor:
                return unpad * self.clipping(unpad * norms) if self.plan else unpad

            if isinstance(self.network, _WithHeads):
                self.network.labels = y
            self.engine.add(x, y.flatten(), scale, y.shape[1], self.masks)


@torch.no_grad()
def final_heads(model: Classifier, inputs: Inputs) -> PersonalHeads:
    """Every user's head on the finished body."""
    assert inputs.rows.users is not None
    users, body, heads = rows_by_user(inputs), model.trainable().eval(), dict[int, Tensor]()
    for part, x, y in padded_chunks(inputs, users, 2048, np.random.default_rng(0)):
        fitted = fit_heads(body(x).unflatten(0, y.shape), y, len(model.spec.layout.classes))
        heads |= dict(zip(part, fitted.cpu(), strict=True))
    return PersonalHeads(inputs.rows.users.present(), torch.stack([heads[index] for index in range(len(users))]))
