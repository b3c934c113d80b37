"""Full-batch training draws nothing. There, records are removed from the data's own tensors."""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .patching import patch
from .tensors import is_wrapped, unseen

_LEAST_RECORDS = 16


class WholeData:
    """The plain tensors that a script holds when it takes its first gradient.

    They are cut when the next step first hands them to a model or to `vmap`.
    """

    def __init__(self) -> None:
        self.found: list[weakref.ref[Tensor]] = []
        self.uncut: list[tuple[Tensor, Tensor]] = []  # Each tensor, and all its rows.
        self.wanted: tuple[int, list[int] | None] | None = None  # The population, and the records of the next step.
        mapping = sys.modules.get("torch._functorch.vmap")
        if hasattr(mapping, "_process_batched_inputs"):
            patch(mapping, "_process_batched_inputs", self._mapping)

    def find(self) -> None:
        """Later ones are a step's own gradients and sums."""
        self.found = [weakref.ref(each) for each in gc.get_objects() if type(each) is Tensor]

    def populations(self, rows: int) -> list[int]:
        """The likeliest numbers of records. A model took so many `rows` in a step, if there is one."""
        sizes = Counter(len(each) for each in self._alive() if each.ndim and len(each) >= _LEAST_RECORDS)
        return [size for size, count in sizes.most_common() if (size == rows if rows else count > 1)][:3]

    def cut(self) -> None:
        """Leave only the `wanted` rows in each tensor that has one for every record. Without any, all come back."""
        if self.wanted is None:
            return
        (population, records), self.wanted = self.wanted, None
        with unseen():
            for tensor, whole in self.uncut:
                tensor.data = whole
            data = [each for each in self._alive() if not each.requires_grad and each.shape[:1] == (population,)]
            self.uncut = [] if records is None else [(each, each.data) for each in data]
            for tensor, whole in self.uncut:
                tensor.data = whole[torch.tensor(records, dtype=torch.long)]

    def _alive(self) -> list[Tensor]:
        return [each for each in (reference() for reference in self.found) if each is not None and not is_wrapped(each)]

    def _mapping(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        self.cut()
        return original(*arguments, **keywords)
