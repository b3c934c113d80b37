"""The random draws that the guarantee rests on: who is in a batch, and the noise."""

import numpy as np


class Randomness:
    """Independent streams from one seed, or from 128 bits of operating-system entropy.

    Torch's CPU generator keeps only 32 bits of its seed, few enough to search, so it draws nothing
    that must stay secret. It is used for initial weights and dropout, through `torch_seed`.
    """

    def __init__(self, seed: int | None, steps_before: int = 0) -> None:
        self._seed, self._steps_before = seed, steps_before
        self.branch(0)

    def branch(self, attempt: int) -> None:
        """Move to streams that no other attempt at this run has drawn from."""

        def stream(index: int) -> np.random.Generator:
            # Without a seed each stream gets entropy of its own, so one reveals nothing of another.
            key = (index, self._steps_before, attempt) if self._steps_before or attempt else (index,)
            return np.random.Generator(np.random.SFC64(np.random.SeedSequence(self._seed, spawn_key=key)))

        self._sampling, self._noise, self._other = stream(0), stream(1), stream(3)
        self.torch_seed = int(stream(2).integers(2**63))

    def generator(self) -> np.random.Generator:
        """For draws that the guarantee does not rest on."""
        return self._other

    def permutation(self, records: int) -> np.ndarray:
        """A secret order of the records."""
        return self._sampling.permutation(records)

    def poisson_batch(self, records: int, sample_rate: float) -> np.ndarray:
        """Indices that include each record independently with probability `sample_rate`.

        A binomial size and then a uniform subset is the same distribution, at a cost that follows the batch.
        """
        size = self._sampling.binomial(records, sample_rate)
        return self._sampling.choice(records, size, replace=False, shuffle=False)

    def fill_normal(self, out: np.ndarray) -> None:
        """Fill `out` with standard normal noise."""
        self._noise.standard_normal(out=out, dtype=out.dtype)
