"""The script's randomness: watching how batches are drawn, and steering every draw in a replay."""

import gc
import os
import random
import re
import sys
import time
import traceback
from collections import Counter
from collections.abc import Sized
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpaudit.verify.host import patching
from dpaudit.verify.host.patching import patch

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_UNSEEDED_TORCH = torch.Generator().initial_seed()  # A new generator always starts from this one.
_LARGEST_TYPED_SEED = 10**5
_LEAST_POPULATION = 16
_MOST_DRY_BATCHES, _DRY_SECONDS = 3000, 0.7

# `usual` only keeps a batch from being empty. `first` and `second` differ in one record.
Steering = Literal["usual", "empty", "first", "second"]


class Generators:
    """Every source of randomness that the script has, so that a replay can repeat it or draw afresh.

    The operating system's bytes come from a stream of ours, or no step could be repeated.
    """

    def __init__(self, source: str) -> None:
        self.typed = set(re.findall(r"\d+", source + " ".join(sys.argv)))
        self.system = random.Random(os.urandom(16))
        self.seeds: dict[int, Any] = {}
        self.found: list[Any] = []
        self.is_in_step = False
        for owner, name in ((os, "urandom"), (random, "_urandom")):
            setattr(owner, name, self.system.randbytes)
        self.shared = {"numpy": np.random.mtrand._rand, "python": random._inst}
        patch(torch, "manual_seed", self._seeding(torch.default_generator))
        patch(np.random, "seed", self._seeding(self.shared["numpy"]))
        patch(random, "seed", self._seeding(self.shared["python"]))
        for owner, names in ((torch, ("randn", "randn_like", "normal")), (np.random, ("normal", "randn"))):
            for name in names:
                patch(owner, name, self._drawing)

    def _seeding(self, generator: Any) -> Any:
        def seed(original: Any, *arguments: Any, **keywords: Any) -> Any:
            self.seeds[id(generator)] = next(iter([*arguments, *keywords.values()]), None)
            if generator is torch.default_generator or "seed" not in patching.lines:
                patching.note("seed")
            if self.is_in_step:
                patching.note("seed in a step")
            return original(*arguments, **keywords)

        return seed

    def _drawing(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.is_in_step:
            patching.note("noise")
        return original(*arguments, **keywords)

    def find(self) -> None:
        """Look for the generators that the script holds. The collector does not list them, but lists their holders."""
        held = gc.get_referents(*gc.get_objects())
        for frame, _ in traceback.walk_stack(sys._getframe()):
            held += frame.f_locals.values()
        held += gc.get_referents(*(each for each in held if type(each) in (dict, tuple) and not gc.is_tracked(each)))
        own = [each for each in held if issubclass(type(each), _KINDS) and type(each) is not random.SystemRandom]
        every = (torch.default_generator, *self.shared.values(), self.system, *self.found, *own)
        self.found = list({id(each): each for each in every}.values())

    def is_fixed(self, generator: Any) -> bool:
        """Whether it would start alike in every run. A seed counts if it is small, or is written in the script."""
        seed = self.seeds.get(id(generator))
        if isinstance(generator, torch.Generator):
            seed = generator.initial_seed()
        elif isinstance(generator, np.random.Generator):
            seed = getattr(generator.bit_generator.seed_seq, "entropy", None)
        return isinstance(seed, int) and (
            seed < _LARGEST_TYPED_SEED or seed == _UNSEEDED_TORCH or str(seed) in self.typed
        )

    def salt(self, salt: int, spare_fixed: bool = False) -> None:
        """Move each generator to a stream that only this `salt` gives."""
        for position, each in enumerate(self.found):
            if spare_fixed and self.is_fixed(each):
                continue
            seed = (1_000_003 * salt + 7919 * position + 10**6) % 2**32
            if isinstance(each, torch.Generator):
                each.manual_seed(seed)
            elif isinstance(each, np.random.Generator):
                each.bit_generator.state = type(each.bit_generator)(seed).state
            else:
                each.seed(seed)


class Draws:
    """Watches how batches are drawn, and steers a draw in a replay.

    A Poisson batch comes from a number for each record, and any other from a list of indices.
    """

    def __init__(self) -> None:
        self.steering: Steering | None = None
        self.was_steered = False
        self.is_in_model = False
        self.recent: list[tuple[int, str]] = []  # The population and kind of each draw since training began.
        self.last_permuted: int | None = None
        self.loaders: dict[int, DataLoader[Any]] = {}
        self.delivered: Counter[int] = Counter()  # The records that each loader has given.
        self.latest: int | None = None  # The loader that gave the last batch, and the one that feeds training.
        self.feeding: int | None = None
        self.last_sizes: dict[int, int] = {}  # Of each loader's last batch.
        self.before_training: set[int] | None = None  # The loaders that gave a batch before the first gradient.
        self.since_gradient: Counter[int] = Counter()  # The records that each has given since the latest one.
        self._patch_numbers()
        patch(DataLoader, "__iter__", self._iterate)
        patch(_BaseDataLoaderIter, "_next_index", self._next_index)

    def _patch_numbers(self) -> None:
        uniform = {torch: ("rand",), np.random: ("rand", "random", "random_sample", "uniform")}
        for owner, names in uniform.items():
            for name in names:
                patch(owner, name, self._uniform)
        for owner, name in ((torch, "bernoulli"), (np.random, "binomial")):
            patch(owner, name, self._coins)
        for owner, name in ((torch, "randperm"), (np.random, "permutation"), (np.random, "choice")):
            patch(owner, name, self._indices)

        class Watched(np.random.Generator):
            """NumPy's own class cannot be patched."""

        for name, wrapper in {"random": self._uniform, "uniform": self._uniform, "binomial": self._coins}.items():
            patch(Watched, name, wrapper)
        for name in ("permutation", "choice"):
            patch(Watched, name, self._indices)
        patch(
            np.random, "default_rng", lambda original, *seed, **named: Watched(original(*seed, **named).bit_generator)
        )

    @property
    def population(self) -> int | None:
        """The number of records that batches are drawn from."""
        if self.recent:
            return max(self.recent)[0]
        dataset = self.loaders[self.feeding].dataset if self.feeding else None
        return len(dataset) if isinstance(dataset, Sized) else self.last_permuted

    def _is_batch_draw(self, drawn: Any) -> bool:
        return not self.is_in_model and getattr(drawn, "ndim", 0) == 1 and len(drawn) >= _LEAST_POPULATION

    def _uniform(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        drawn = original(*arguments, **keywords)
        return self._steered(drawn, included=0, excluded=1) if self._is_batch_draw(drawn) else drawn

    def _coins(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        drawn = original(*arguments, **keywords)
        return self._steered(drawn, included=1, excluded=0) if self._is_batch_draw(drawn) else drawn

    def _steered(self, drawn: Any, included: int, excluded: int) -> Any:
        self._note(len(drawn), "each")
        if self.steering is None or len(drawn) != self.population:
            return drawn
        drawn[:4] = included
        if self.was_steered or (self.feeding and self.steering != "empty"):
            return drawn
        if self.steering == "empty":
            drawn[:] = excluded
        elif self.steering != "usual":
            drawn[-2], drawn[-1] = (included, excluded) if self.steering == "first" else (excluded, included)
        self.was_steered = True
        return drawn

    def _indices(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        drawn = original(*arguments, **keywords)
        source = next((each for each in arguments if not isinstance(each, np.random.Generator)), None)
        if self.is_in_model or not isinstance(source, int | np.integer) or source < _LEAST_POPULATION:
            return drawn
        if getattr(drawn, "ndim", 0) != 1 or not len(drawn):
            return drawn
        if len(drawn) == source:
            self.last_permuted = int(source)
        self._note(int(source), "permutation" if len(drawn) == source else "choice")
        if self.steering in ("first", "second") and not (self.was_steered or self.feeding):
            drawn[0], self.was_steered = (drawn[0] + (self.steering == "second")) % source, True
        return drawn

    def _note(self, population: int, kind: str) -> None:
        self.recent.append((population, kind))
        if not self.feeding and population == self.population:
            patching.note("batches")

    def begin(self) -> None:
        """Training starts here. Earlier draws may have made or split the data."""
        self.recent, self.feeding = [], self.latest
        self.delivered = Counter(self.last_sizes)

    def note_gradient(self) -> None:
        """Some records' gradient has been taken."""
        if self.before_training is None:
            self.before_training = set(self.last_sizes)
        self.since_gradient = Counter()

    def settle(self, records: int) -> None:
        """After a first step on so many records, decide which loader draws the batches, if any does.

        It is one that gave a batch before that step, and about one more after it. A loader for evaluation gives
        none or many, and one that only cuts a batch into parts is new each time.
        """
        fitting = [
            loader
            for loader, given in self.since_gradient.items()
            if loader in (self.before_training or ()) and given <= 3 * records + _LEAST_POPULATION
        ]
        self.feeding = fitting[-1] if fitting else None

    def _iterate(self, original: Any, loader: DataLoader[Any]) -> Any:
        # Workers would not survive a fork. The main process draws the batches either way.
        vars(loader).update(num_workers=0, timeout=0, persistent_workers=False)
        iterator = original(loader)
        self.loaders[id(loader)], iterator._watched_loader = loader, id(loader)
        return iterator

    def _next_index(self, original: Any, iterator: Any) -> Any:
        indices, loader = original(iterator), getattr(iterator, "_watched_loader", None)
        if loader is None or not hasattr(indices, "__len__"):
            return indices
        self.latest, self.last_sizes[loader] = loader, len(indices)
        self.delivered[loader] += len(indices)
        self.since_gradient[loader] += len(indices)
        if loader != self.feeding:
            return indices
        patching.note("batches")
        if self.steering in ("first", "second") and not self.was_steered and len(indices) and indices[-1] is not None:
            other = (int(indices[-1]) + (self.steering == "second")) % len(iterator._dataset)
            indices, self.was_steered = [*indices[:-1], other], True
        return indices

    def dry_run(self) -> tuple[list[int], bool] | None:
        """The sizes of many more of the loader's batches, and whether an epoch holds no record twice."""
        loader = self.loaders.get(self.feeding or 0)
        if loader is None or not isinstance(loader.dataset, Sized):
            return None
        sampler: Any = loader.batch_sampler or loader.sampler
        if type(sampler).__name__ == "BatchSplittingSampler":  # Opacus's BatchMemoryManager.
            sampler = sampler.sampler
        sizes: list[int] = []
        is_permuted, end = True, time.monotonic() + _DRY_SECONDS
        for _ in range(_MOST_DRY_BATCHES):
            epoch: list[int] = []
            for batch in sampler:
                sizes.append(len(batch))
                epoch += map(int, batch)
                if len(sizes) >= _MOST_DRY_BATCHES or (len(sizes) > 30 and time.monotonic() > end):
                    return sizes, is_permuted and len(set(epoch)) == len(epoch)
            is_permuted = is_permuted and len(set(epoch)) == len(epoch) > max(sizes, default=0)
        return None
