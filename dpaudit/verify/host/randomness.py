"""The script's generators: torch's, NumPy's, Python's and the operating system's.

In a replay, two batches must get the same noise, and a record the same augmentation in both. So a normal draw becomes
a known number, and any other draw but the batch's is the same for every record.
"""

from __future__ import annotations

import os
import random
import re
import sys
import zlib
from collections import Counter
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from . import patching
from .draws import Draws, highest_chance, np
from .patching import after_import, patch
from .tensors import FAINT, is_in_transform, unseen
from .watch import Watcher

_UNSEEDED_TORCH = torch.Generator().initial_seed()  # A new generator always starts from this one.
_LARGEST_TYPED_SEED = 10**5
_STEADY_SEED = 11
_MEAN, _DEVIATION = ("mean", "loc", "mu"), ("std", "scale", "sigma")
_WITH_MOMENTS = ("normal", "normal_", "gauss", "normalvariate")
_NORMAL = (*_WITH_MOMENTS, "randn", "randn_like", "standard_normal")
_UNIFORM = ("rand", "rand_like", "uniform_", "random", "random_sample", "uniform")
_COINS = ("bernoulli", "bernoulli_", "binomial")
_ORDERS = ("randperm", "permutation")
_TORCH = "normal randn randn_like rand rand_like bernoulli randperm randint randint_like multinomial"
_TENSOR = "normal_ uniform_ bernoulli bernoulli_ random_ exponential_ multinomial"
_NUMPY = """
    normal randn standard_normal rand random random_sample uniform binomial permutation choice randint integers shuffle
    beta laplace
"""
_PYTHON = "gauss normalvariate random uniform sample choices choice randint randrange shuffle"
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"


class Randomness:
    """`source` is the script's code, in which a seed may be written."""

    def __init__(self, watcher: Watcher, draws: Draws, source: str) -> None:
        self.watcher, self.draws = watcher, draws
        self.typed = set(re.findall(r"\d+", source + " ".join(sys.argv)))
        self.generators: dict[int, Any] = {}
        self.seeds: dict[int, Any] = {}
        self.is_drawing = False
        self.noise_generator: Any = None
        self.counts: Counter[Any] = Counter()  # Of the normal draws at each place, in a replay.
        self.signs = torch.Generator()
        self.system = random.Random(os.urandom(16))
        self._patch_torch()
        self._patch_python()
        if np is not None:
            self._patch_numpy()
        after_import("dpaudit.privacy.randomness", lambda module: patch(module.Randomness, "fill_normal", self._fill))

    def _patch_torch(self) -> None:
        self.randint = torch.randint
        for name in _TORCH.split():
            patch(torch, name, self._tap(name, torch.default_generator))
        for name in _TENSOR.split():
            patch(Tensor, name, self._tap(name, torch.default_generator, skipped=name.endswith("_")))
        patch(torch, "manual_seed", self._seeding(torch.default_generator))

    def _patch_python(self) -> None:
        """The operating system's bytes come from a stream of ours, or no step could be repeated."""
        for owner, name in ((os, "urandom"), (random, "_urandom")):
            setattr(owner, name, self._system_bytes)
        for name in _PYTHON.split():
            patch(random, name, self._tap(name, random._inst))
            patch(random.Random, name, self._tap(name, None, skipped=True))
        patch(random.SystemRandom, "random", self._tap("random", None, skipped=True))
        patch(random, "seed", self._seeding(random._inst))

    def _system_bytes(self, count: int) -> bytes:
        return self.system.getrandbits(8 * count).to_bytes(count, "big") if count else b""

    def _patch_numpy(self) -> None:
        shared = np.random.mtrand._rand
        for name in filter(lambda name: hasattr(np.random, name), _NUMPY.split()):
            patch(np.random, name, self._tap(name, shared))
        patch(np.random, "seed", self._seeding(shared))
        for kind in (
            np.random.Generator,
            np.random.RandomState,
        ):  # These cannot be patched, so a subclass takes the place of each.
            watched = patching.stand_in_class(kind)
            for name in filter(lambda name: hasattr(watched, name), _NUMPY.split()):
                patch(watched, name, self._tap(name, None, skipped=True))
            setattr(np.random, kind.__name__, watched)

        def made(original: Any, *seed: Any, **named: Any) -> Any:
            return np.random.Generator(original(*seed, **named).bit_generator)

        patch(np.random, "default_rng", made)

    def _seeding(self, generator: Any) -> Any:
        def seed(original: Any, *arguments: Any, **keywords: Any) -> Any:
            self.seeds[id(generator)] = next(iter([*arguments, *keywords.values()]), None)
            if generator is torch.default_generator or "seed" not in patching.lines:
                patching.note("seed")
            if self.watcher.has_begun:
                patching.note("seed in a step")
            return original(*arguments, **keywords)

        return seed

    @property
    def has_fixed_seed(self) -> bool:
        """Whether the noise would be the same in every run. A seed counts if it is small, or is in the script."""
        generator = self.noise_generator
        seed = self.seeds.get(id(generator))
        if isinstance(generator, torch.Generator):
            seed = generator.initial_seed()
        elif hasattr(generator, "bit_generator"):
            seed = getattr(generator.bit_generator._seed_seq, "entropy", None)
        is_known = isinstance(seed, int) and (seed < _LARGEST_TYPED_SEED or seed == _UNSEEDED_TORCH)
        return is_known or str(seed) in self.typed

    def _tap(self, name: str, shared: Any, skipped: bool = False) -> Any:
        """`skipped` says that the first argument is the generator, or the tensor that is filled."""

        def tap(original: Any, *arguments: Any, **keywords: Any) -> Any:
            watcher = self.watcher
            generator = keywords.get("generator") or shared or arguments[0]
            if self.is_drawing or watcher.is_busy or generator is self.system:
                return original(*arguments, **keywords)
            place = patching.place()
            if len(self.generators) < 1000:
                self.generators[id(generator)] = generator
            is_steered = watcher.plan is not None and not watcher.plan.is_natural
            is_sampling = watcher.source is not None and watcher.source.place in (place, self.draws.loader)
            is_steadied = is_steered and watcher.source is not None and not is_sampling
            self.is_drawing = True
            try:
                drawn = (
                    self._steadily(generator, original, arguments, keywords)
                    if is_steadied
                    else original(*arguments, **keywords)
                )
            finally:
                self.is_drawing = False
            given = arguments[skipped:]
            if name in _NORMAL:
                self._note_normal(drawn, generator)
                return self._known_normal(name, drawn, place, given, keywords) if is_steered else drawn
            if is_steadied and name not in _ORDERS and name not in ("choice", "multinomial"):
                drawn = self._same_for_each_row(drawn)
            return self._as_batch(name, drawn, place, given, keywords) if watcher.is_outside else drawn

        return tap

    def _steadily(self, generator: Any, original: Any, arguments: Any, keywords: Any) -> Any:
        """The draw from a fixed seed, which leaves the generator as it was."""
        generator = self.system if isinstance(generator, random.SystemRandom) else generator
        restore = _reseed(generator, _STEADY_SEED)
        try:
            return original(*arguments, **keywords)
        finally:
            restore()

    def _same_for_each_row(self, drawn: Any) -> Any:
        if isinstance(drawn, Tensor) and is_in_transform():
            return drawn * 0 + (0.6 if drawn.is_floating_point() else 0)
        if getattr(drawn, "ndim", 0) and len(drawn) not in (0, self.watcher.population):
            values = drawn.data if isinstance(drawn, Tensor) else drawn
            values[1:] = values[0]
        return drawn

    def _as_batch(self, name: str, drawn: Any, place: str, given: Any, keywords: Any) -> Any:
        draws, first = self.draws, given[0] if given else None
        if name in _UNIFORM:
            bounds = given[:2] if name.startswith("uniform") else ()
            is_unit = _are_numbers(bounds) and tuple(bounds) in ((), (0,), (0, 1))
            return draws.uniforms(drawn, place) if is_unit else drawn
        if name in _COINS:
            if name == "binomial" and not (_are_numbers([first]) and first == 1):
                return drawn
            chance = keywords.get("p", given[1] if name == "binomial" and len(given) > 1 else first)
            return drawn if chance is None else draws.coins(drawn, place, highest_chance("lt", chance))
        if name in _ORDERS:
            return draws.permutation(drawn, place) if _are_numbers([first]) else drawn
        if name == "sample" and isinstance(first, list) and draws.loader is None:
            positions = {id(each): position for position, each in enumerate(first)}
            if len(positions) == len(first):
                chosen = draws.indices([positions[id(each)] for each in drawn], len(first), place)
                return [first[each] for each in chosen]
        population = _population(name, given, keywords)
        return draws.indices(drawn, population, place) if population else drawn

    # Normal draws.

    def _note_normal(self, drawn: Any, generator: Any) -> None:
        if not self.watcher.is_outside or getattr(drawn, "is_meta", False):
            return
        values = drawn.reshape(-1) if hasattr(drawn, "reshape") else [drawn]
        first = (
            tuple(values.narrow(0, 0, 4).tolist() if isinstance(values, Tensor) else values[:4])
            if len(values) >= 4
            else None
        )
        self.watcher.drew_normals(len(values), first)
        if len(values) > 1 or self.noise_generator is None:
            self.noise_generator = generator
        if self.watcher.has_gradients:
            patching.note("noise")

    def _known_normal(self, name: str, drawn: Any, place: str, given: Any, keywords: Any) -> Any:
        """The mean, plus the deviation times a number of known size."""
        mean, deviation = 0, 1
        if name in _WITH_MOMENTS:
            mean = next((keywords[key] for key in _MEAN if key in keywords), given[0] if given else 0)
            deviation = next(
                (keywords[key] for key in _DEVIATION if key in keywords), given[1] if len(given) > 1 else 1
            )
        if not self.watcher.is_outside:
            return drawn * 0 + mean
        unit: Any = self._units(tuple(getattr(drawn, "shape", ())), place)
        if not isinstance(drawn, Tensor):
            unit = unit.numpy().astype(drawn.dtype) if hasattr(drawn, "dtype") and drawn.shape else float(unit)
            return mean + unit * deviation
        value = unit.to(drawn.dtype) * deviation
        drawn.data.copy_(value if _are_numbers([mean]) and mean == 0 else mean + value)
        return drawn

    def _units(self, shape: tuple[int, ...], place: str) -> Tensor:
        """Of one size and random signs. Draws at other places, whose number may follow the batch, change neither."""
        plan, index = self.watcher.plan, self.watcher.index
        assert plan is not None
        self.counts[place, index] += 1
        self.signs.manual_seed(zlib.crc32(repr((plan.salt, place, index, self.counts[place, index])).encode()))
        with unseen():
            signs = self.randint(2, shape, generator=self.signs, dtype=torch.float64) * 2 - 1
            return signs * plan.loud.get(index, FAINT)

    def _fill(self, original: Any, randomness: Any, out: Any) -> None:
        """dpaudit's normal numbers come from a cipher."""
        original(randomness, out)
        self._note_normal(out, None)
        if self.watcher.plan and not self.watcher.plan.is_natural:
            out[:] = self._units(out.shape, "dpaudit").numpy()

    # Replays.

    def turn_off_dropout(self) -> None:
        """Its masks follow a record's place in the batch."""
        for name in filter(lambda name: hasattr(functional, name), _DROPOUTS.split()):
            setattr(functional, name, lambda input, *rest, **named: input * 1)

        def attend(original: Any, *arguments: Any, **keywords: Any) -> Any:
            keywords.pop("dropout_p", None)
            return original(*arguments[:4], *[0.0][: len(arguments[4:])], *arguments[5:], **keywords)

        if hasattr(functional, "scaled_dot_product_attention"):
            patch(functional, "scaled_dot_product_attention", attend)

    def salt(self, salt: int) -> None:
        """Move each generator to a stream that only this `salt` gives."""
        for position, each in enumerate([torch.default_generator, self.system, *self.generators.values()]):
            if not isinstance(each, random.SystemRandom):
                _reseed(each, (1_000_003 * salt + 7919 * position + 10**6) % 2**32)


def _reseed(generator: Any, seed: int) -> Callable[[], Any]:
    """The answer puts the generator back."""
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        generator.manual_seed(seed)
        return lambda: generator.set_state(state)
    if hasattr(generator, "bit_generator"):
        bits = generator.bit_generator
        before, bits.state = bits.state, type(bits)(seed).state
        return lambda: setattr(bits, "state", before)
    is_python = isinstance(generator, random.Random)
    earlier = generator.getstate() if is_python else generator.get_state()
    generator.seed(seed)
    return lambda: generator.setstate(earlier) if is_python else generator.set_state(earlier)


def _are_numbers(values: Any) -> bool:
    return all(isinstance(each, (int, float)) or (np is not None and isinstance(each, np.number)) for each in values)


def _population(name: str, given: Any, keywords: Any) -> int | None:
    """Of a call that picks numbers from zero up."""
    first: Any = given[0] if given else None
    if name in ("sample", "choices"):
        return len(first) if isinstance(first, range) and first == range(len(first)) else None
    if name == "multinomial":
        return len(first) if isinstance(first, Tensor) and first.ndim == 1 else None
    if name not in ("choice", "randint", "integers") or not given or not _are_numbers([first]):
        return None
    high = given[1] if name != "choice" and len(given) > 1 and _are_numbers(given[1:2]) else keywords.get("high")
    if high is None:
        return int(first)
    return int(high) if first == 0 else None
