"""Every source of randomness that the script has, so that a replay can repeat it or draw afresh."""

import gc
import os
import random
import re
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch

from dpaudit.verification.host import places
from dpaudit.verification.host.patching import patch

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_UNSEEDED_TORCH = torch.Generator().initial_seed()  # A new generator always starts from this one.
_LARGEST_TYPED_SEED = 10**5


class Generators:
    """The operating system's bytes come from a stream of ours, or no step could be repeated."""

    def __init__(self, script: str) -> None:
        self.typed = set(re.findall(r"\d+", Path(script).read_text(errors="replace") + " ".join(sys.argv)))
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
            if generator is torch.default_generator or "seed" not in places.lines:
                places.note("seed")
            if self.is_in_step:
                places.note("seed in a step")
            return original(*arguments, **keywords)

        return seed

    def _drawing(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.is_in_step:
            places.note("noise")
        return original(*arguments, **keywords)

    def find(self) -> None:
        """Look for the generators that the script holds. The collector does not list them, but lists their holders."""
        held = gc.get_referents(*gc.get_objects())
        frame: FrameType | None = sys._getframe()
        while frame:
            held += frame.f_locals.values()
            frame = frame.f_back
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
