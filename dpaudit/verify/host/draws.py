"""The ways in which scripts draw a batch. Each draw is shown to the watcher, which may put other records in its place.

Nothing here knows which draw is the batch. `calibration.py` finds that out by trying.
"""

from __future__ import annotations

import operator
import sys
from typing import Any, Callable, ClassVar, Sized

import torch
from torch import Tensor
from torch.utils.data import DataLoader, dataloader

from .patching import after_import, patch
from .steps import Draw, Source
from .watch import Watcher

try:
    import numpy as np
except ImportError:
    np = None  # type: ignore[assignment]

# From the draw that says most about the sampler to the one that says least.
KINDS = ("coins", "loader", "indices", "single coins", "rows")
_LEAST_POPULATION = 8
_COMPARISONS = ("lt", "le", "gt", "ge")


class Draws:
    """`randomness.py` hands over what the generators give. Loaders and indexing are watched here."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.loader: Any = None  # The place of the loader whose sampler is running.
        self.uniform: tuple[Tensor, str] | None = None  # The last numbers that may become coins, and their place.
        self.order: Tensor | None = None  # The last permutation.
        self.gathered: tuple[Any, int, list[int] | None] = (None, 0, None)
        self.flips: dict[str, _Flips] = {}
        self.datasets: dict[int, Any] = {}  # Kept, so that no other takes the id of one.
        _Coin.draws = self
        for name in _COMPARISONS:
            for owner, spelling in ((Tensor, f"__{name}__"), (Tensor, name), (torch, name)):
                patch(owner, spelling, self._comparing(name))
        patch(Tensor, "__getitem__", self._get_rows)
        for owner in (torch, Tensor):
            patch(owner, "index_select", self._select_rows)
        patch(DataLoader, "_get_iterator", self._iterator)
        patch(dataloader._BaseDataLoaderIter, "_next_index", self._next_index)
        after_import("dpaudit.privacy.randomness", lambda module: patch(module.Randomness, "poisson_batch", self._own))

    def _offer(self, kind: str, place: Any, population: int, records: list[int], **known: Any) -> list[int] | None:
        if population < _LEAST_POPULATION or not self.watcher.is_outside or self.watcher.is_in_gradient:
            return None
        return self.watcher.draw(Draw(Source(kind, place), population, records, **known))

    def _own(self, original: Any, randomness: Any, records: int, sample_rate: float) -> Any:
        """dpaudit's sampler draws from a cipher. Only what it returns is believed, and not its rate."""
        drawn = original(randomness, records, sample_rate)
        chosen = self._offer("coins", "dpaudit", records, drawn.tolist())
        return drawn if chosen is None else np.array(chosen, drawn.dtype)

    # A coin for each record.

    def uniforms(self, drawn: Any, place: str) -> Any:
        """Uniform numbers become coins when they are compared with a rate."""
        if isinstance(drawn, float):
            return drawn if self.loader else _Coin.at(drawn, place)
        if drawn.ndim != 1 or len(drawn) < _LEAST_POPULATION:
            return drawn
        if isinstance(drawn, Tensor):
            self.uniform = drawn, place
            return drawn
        return _marked(drawn, self, place, is_order=False)

    def _comparing(self, name: str) -> Any:
        def compare(original: Any, *arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            if self.uniform is None or len(arguments) != 2 or arguments[0] is not self.uniform[0]:
                return result
            place, self.uniform = self.uniform[1], None
            return self.coins(result, place, highest_chance(name, arguments[1])) if self.watcher.is_outside else result

        return compare

    def coins(self, mask: Any, place: str, rate: float | None) -> Any:
        """The same ones and zeros, or those of another batch."""
        if getattr(mask, "ndim", 0) != 1 or not self.watcher.is_outside:
            return mask
        chosen = self._offer("coins", place, len(mask), _where(mask), rate=rate)
        if chosen is not None:
            mask[:] = 0
            mask[chosen] = 1
        return mask

    def flip(self, place: str, is_in: bool, rate: float | None) -> bool:
        """One record's coin, in a loop over the records."""
        if not self.watcher.is_outside or self.loader:
            return is_in
        flips = self.flips.get(place)
        progress = self.watcher.normals, self.watcher.step.optimizer_steps
        if flips is None or flips.progress != progress or flips.count == flips.population:
            # A loop ends unseen, so its length is that of the shortest one so far.
            population = flips.count if flips else None
            if flips and flips.population:
                population = min(flips.count, flips.population) if flips.count > 1 else flips.population
            draw = Draw(Source("single coins", place), population or 0, [], rate)
            chosen = self.watcher.draw(draw)
            progress = self.watcher.normals, self.watcher.step.optimizer_steps
            flips = self.flips[place] = _Flips(draw, chosen, progress, population)
        return flips.next(is_in, rate)

    # Lists of records.

    def indices(self, drawn: Any, population: int, place: str) -> Any:
        """Numbers below `population`, in a list, an array or a tensor."""
        if not isinstance(drawn, list) and getattr(drawn, "ndim", 0) != 1:
            return drawn
        if not self.watcher.is_outside or self.loader:
            return drawn
        chosen = self._offer("indices", place, population, _listed(drawn))
        return drawn if chosen is None else _like(drawn, chosen)

    def permutation(self, drawn: Any, place: str) -> Any:
        """A batch is a slice of it."""
        if isinstance(drawn, Tensor):
            self.order = drawn
            return drawn
        return _marked(drawn, self, place, is_order=True)

    def _iterator(self, original: Any, loader: DataLoader[Any]) -> Any:
        """Workers would not survive a fork. The main process draws the batches either way."""
        settings = dict(vars(loader))
        vars(loader).update(num_workers=0, timeout=0)
        try:
            iterator = original(loader)
        finally:
            vars(loader).update(settings)
        batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler  # It may have no length.
        sampler = getattr(loader.batch_sampler, "sampler", batches)
        iterator._watched_sampler = type(sampler).__name__
        return iterator

    def _next_index(self, original: Any, iterator: Any) -> Any:
        dataset = iterator._dataset
        if isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized):
            return original(iterator)
        place = self.loader = getattr(iterator, "_watched_sampler", ""), len(dataset)
        try:
            drawn = original(iterator)
        finally:
            self.loader = None
        try:
            records = [operator.index(each) for each in _listed(drawn)]
        except TypeError:  # A loader of single records, or of keys.
            return drawn
        chosen = self._offer("loader", place, len(dataset), records)
        if len(self.datasets) < 100:
            self.datasets[id(dataset)] = dataset
        self.watcher.took_from(id(dataset), len(dataset))
        return drawn if chosen is None else _like(drawn, chosen)

    # Rows of a tensor, however they were chosen.

    def _get_rows(self, original: Any, tensor: Tensor, index: Any) -> Any:
        first = index[0] if type(index) is tuple and index else index
        if type(first) is not int and type(tensor) is Tensor:
            chosen = self._rows(tensor, first)
            if chosen is not None and tensor is self.order:
                return torch.tensor(chosen, dtype=tensor.dtype)
            if chosen is not None:
                index = (chosen, *index[1:]) if type(index) is tuple else torch.tensor(chosen, dtype=torch.long)
        return original(tensor, index)

    def _select_rows(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 3 and arguments[1] == 0 and type(arguments[0]) is Tensor:
            chosen = self._rows(arguments[0], arguments[2])
            if chosen is not None:
                arguments = (arguments[0], 0, torch.tensor(chosen, dtype=torch.long))
        return original(*arguments, **keywords)

    def _rows(self, tensor: Tensor, index: Any) -> list[int] | None:
        watcher = self.watcher
        is_slice = type(index) is slice and index.stop is not None
        if not (is_slice or type(index) is list or getattr(index, "ndim", 0) == 1):
            return None
        if watcher.is_in_gradient or not watcher.is_outside or self.loader:
            return None
        if tensor.requires_grad or not tensor.ndim or len(tensor) < _LEAST_POPULATION or tensor.is_sparse:
            return None
        population, chosen = len(tensor), None
        if tensor is self.order:
            if not is_slice:
                return None
            drawn = Tensor.narrow(tensor, 0, *_span(index, population)).tolist()
            return self._offer("indices", population, population, drawn)
        if not watcher.knows_steps or watcher.source == Source("rows", population):
            last_index, last_population, chosen = self.gathered
            is_same = last_index == index if is_slice and type(last_index) is slice else last_index is index
            was_used = any(each.was_used for each in watcher.step.draws[-1:])
            if not is_same or last_population != population or was_used:  # Labels are taken by the same index.
                records = list(range(*index.indices(population))) if is_slice else _where(index, unless_numbers=True)
                chosen = self._offer("rows", population, population, records, are_positions=is_slice)
                self.gathered = index, population, chosen
        watcher.took_from(tensor.data_ptr(), population)
        return chosen


class _Flips:
    """One loop's coins."""

    def __init__(self, draw: Draw, chosen: list[int] | None, progress: Any, population: int | None) -> None:
        self.draw, self.progress, self.population, self.count = draw, progress, population, 0
        self.chosen = None if chosen is None else set(chosen)

    def next(self, is_in: bool, rate: float | None) -> bool:
        record, self.count = self.count, self.count + 1
        self.draw.population = max(self.draw.population, self.count)
        self.draw.rate = max(rate or 0, self.draw.rate or 0) or None
        if is_in:
            self.draw.records.append(record)
        return is_in if self.chosen is None else record in self.chosen


def _flipping(name: str) -> Callable[[Any, Any], Any]:
    def compare(coin: _Coin, rate: Any) -> Any:
        is_in = getattr(operator, name)(float(coin), rate)
        return (
            coin.draws.flip(coin.place, bool(is_in), highest_chance(name, rate)) if isinstance(rate, float) else is_in
        )

    return compare


class _Coin(float):
    """A uniform number that reports its comparison with a rate."""

    draws: ClassVar[Draws]
    place: str
    __lt__, __le__, __gt__, __ge__ = map(_flipping, _COMPARISONS)

    @classmethod
    def at(cls, value: float, place: str) -> _Coin:
        coin = cls(value)
        coin.place = place
        return coin

    def __reduce__(self) -> Any:
        return float, (float(self),)


if np is not None:

    class _Marked(np.ndarray):
        """NumPy's arrays cannot be patched. This one reports a comparison or a slice, and gives plain results."""

        mark: tuple[Draws, str, bool] | None = None

        def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
            if "out" in keywords:
                keywords["out"] = tuple(map(_plain, keywords["out"]))
            result = getattr(ufunc, method)(*map(_plain, inputs), **keywords)
            names = {np.less: "lt", np.less_equal: "le", np.greater: "gt", np.greater_equal: "ge"}
            if self.mark and not self.mark[2] and ufunc in names and inputs[0] is self:
                return self.mark[0].coins(result, self.mark[1], highest_chance(names[ufunc], inputs[1]))
            return result

        def __getitem__(self, index: Any) -> Any:
            part = _plain(self)[index]
            if self.mark and self.mark[2] and type(index) is slice:
                return self.mark[0].indices(part, len(self), self.mark[1])
            return part

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _plain(self).__reduce_ex__(protocol)


def _marked(array: Any, draws: Draws, place: str, is_order: bool) -> Any:
    marked = array.view(_Marked)
    marked.mark = draws, place, is_order
    return marked


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, _Marked) else value


def highest_chance(comparison: str, threshold: Any) -> float | None:
    """The highest with which a uniform number passes. There may be a threshold for each record."""
    try:
        values = torch.as_tensor(threshold, dtype=torch.float64) if not isinstance(threshold, float) else None
    except (TypeError, RuntimeError):
        return None
    if values is not None and not values.numel():
        return None
    low, high = (threshold, threshold) if values is None else (float(values.min()), float(values.max()))
    return min(1.0, max(0.0, float(high if comparison[0] == "l" else 1 - low)))


def _where(values: Any, unless_numbers: bool = False) -> list[int]:
    """The places of a mask's ones."""
    is_mask = "bool" in str(getattr(values, "dtype", ""))
    if unless_numbers and not is_mask:
        return _listed(values)
    return values.nonzero().flatten().tolist() if isinstance(values, Tensor) else np.flatnonzero(values).tolist()


def _span(index: slice, population: int) -> tuple[int, int]:
    start, stop, _ = index.indices(population)
    return start, max(0, stop - start)


def _listed(values: Any) -> list[int]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _like(drawn: Any, records: list[int]) -> Any:
    if isinstance(drawn, Tensor):
        return torch.tensor(records, dtype=drawn.dtype)
    return sys.modules["numpy"].array(records, drawn.dtype) if hasattr(drawn, "dtype") else records
