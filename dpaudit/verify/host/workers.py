"""A loader's workers would not survive a fork, so the script's own process loads the batches, as its one worker."""

from __future__ import annotations

import contextlib
import random
import sys
from types import SimpleNamespace
from typing import Any, Callable, Iterator

import torch
from torch.utils import data

from . import patching
from .patching import patch


def stand_in(on_unrun_workers: Callable[[], None]) -> None:
    """Give a data set what it expects of a worker: its `worker_init_fn`, and an answer from `get_worker_info`.

    `on_unrun_workers` hears of a streaming loader with several, each of which would have drawn batches of its own.
    """
    worker: Any = None

    def iterate(original: Any, loader: Any) -> Any:
        nonlocal worker
        if loader.num_workers > 1 and isinstance(loader.dataset, data.IterableDataset) and torch.is_grad_enabled():
            on_unrun_workers()
        if loader.num_workers:
            worker = SimpleNamespace(id=0, num_workers=1, seed=torch.initial_seed() % 2**63, dataset=loader.dataset)
            if loader.worker_init_fn:
                with _without_seeding():
                    loader.worker_init_fn(0)
        return original(loader)

    def worker_info(original: Any) -> Any:
        # torch itself would put batches in shared memory, where a replay could change them.
        return worker if worker and patching.is_users(sys._getframe(2).f_code.co_filename) else original()

    patch(data.DataLoader, "__iter__", iterate)
    patch(data, "get_worker_info", worker_info)


@contextlib.contextmanager
def _without_seeding() -> Iterator[None]:
    """A worker's seeds do not reach the generators that draw the noise."""
    seeders = [(torch, "manual_seed"), (torch.random, "manual_seed"), (random, "seed")]
    seeders += [(sys.modules["numpy.random"], "seed")] if "numpy.random" in sys.modules else []
    originals = [getattr(owner, name) for owner, name in seeders]
    for owner, name in seeders:
        setattr(owner, name, lambda *arguments, **keywords: None)
    try:
        yield
    finally:
        for (owner, name), original in zip(seeders, originals):
            setattr(owner, name, original)
