"""Privacy for each user: users are Poisson-sampled, and the gradient of a user's mean loss is clipped as one."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.data.dataset import Rows
from dpaudit.errors import InputError
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.engines.base import Engine
from dpaudit.training.engines.fast import FastEngine
from dpaudit.training.inputs import Inputs
from dpaudit.training.losses import IGNORED, Loss
from dpaudit.training.mechanisms.base import Mechanism, Workbench
from dpaudit.training.spec import TrainingSpec

MAX_ROWS = 512  # A user with more takes a fresh sample of this many each time.


class PoissonUsers(Mechanism):
    """A batch is a list with each sampled user's row indices."""

    unit = "user"
    batches = "users"

    @classmethod
    def check(cls, asked: TrainingSpec) -> None:
        if asked.recipe.augment:
            raise InputError("--augment needs privacy for each record, not for each user. Leave it out.")

    @classmethod
    def count_units(cls, rows: Rows) -> int:
        return len(rows_by_user(rows))

    def steps_on(self, units: int) -> int:
        """Rows are set aside from each user, and few users vanish, so the steps stay."""
        return self.recipe.steps

    def plain_engine(self, network: nn.Module, loss: Loss) -> Engine:
        return FastEngine(network, loss)  # Each user still counts once, which needs a factor for each.

    def draw_batches(self, inputs: Inputs, randomness: Randomness) -> Iterator[list[np.ndarray]]:
        users = rows_by_user(inputs.rows)
        while True:
            yield [users[index] for index in randomness.poisson_batch(len(users), self.sample_rate)]

    def add_gradients(self, bench: Workbench, batch: list[np.ndarray]) -> None:
        for _, x, y in padded_chunks(
            bench.inputs, batch, self.rows_at_once(bench, batch), bench.randomness.generator()
        ):
            self.add_chunk(bench, x, y)

    def rows_at_once(self, bench: Workbench, batch: list[np.ndarray]) -> int:
        """The size of a chunk."""
        return bench.chunk

    def add_chunk(self, bench: Workbench, x: Tensor, y: Tensor) -> None:
        """Add the gradients of the users whose padded labels are the rows of `y`."""
        # The engine averages over the padded width; this turns that into the mean of the real rows.
        unpad = y.shape[1] / (y != IGNORED).sum(1)
        bench.engine.add(x, y.flatten(), partial(self._factors, bench, unpad), y.shape[1], bench.masks)

    def _factors(self, bench: Workbench, unpad: Tensor, norms: Tensor) -> Tensor:
        return unpad * bench.clipping(unpad * norms) if self.noise else unpad


def rows_by_user(rows: Rows) -> list[np.ndarray]:
    """The row indices of each user who has any."""
    if rows.users is None:
        raise InputError("This model is trained by user, so the data must name each row's user. Pass --user.")
    return [own for own in rows.users.members() if len(own)]


def padded_chunks(
    inputs: Inputs, users: list[np.ndarray], chunk: int, rng: np.random.Generator
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Positions in `users`, their inputs, and their labels shaped (users, rows), padded with ignored rows."""
    waiting = sorted(range(len(users)), key=lambda index: -len(users[index]))
    while waiting:
        width = min(MAX_ROWS, len(users[waiting[0]]))
        count = max(1, chunk // width)
        positions, waiting = waiting[:count], waiting[count:]
        chosen = [_at_most(users[index], width, rng) for index in positions]
        x, y = inputs.get(np.concatenate([np.resize(rows, width) for rows in chosen]))
        sizes = torch.tensor([len(rows) for rows in chosen], device=y.device)
        is_padding = torch.arange(width, device=y.device) >= sizes[:, None]
        yield positions, x, y.view(-1, width).masked_fill(is_padding, IGNORED)


def _at_most(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rows if len(rows) <= count else rng.choice(rows, count, replace=False)
