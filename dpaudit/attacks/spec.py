"""What an attack is asked for."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dpaudit.data.dataset import Layout
from dpaudit.data.kinds import kind_of


@dataclass(frozen=True)
class AttackSpec:
    """Without `radii`, the kind of data chooses some. Without `rows`, every test row is attacked."""

    radii: tuple[float, ...] = ()
    norm: Literal["linf", "l2"] = "linf"
    strength: str = "pgd"
    steps: int = 20
    rows: int | None = None
    accuracy_only: bool = False
    hold: tuple[str, ...] = ()  # Columns that may not move.
    seed: int = 0
    sample_seed: int = 0

    def radii_for(self, layout: Layout) -> list[float]:
        """The radii for a whole curve."""
        return list(self.radii) or kind_of(layout).default_radii(layout, self.norm)

    def radii_for_study(self, layout: Layout) -> list[float]:
        """The radii where many models are attacked: by default only the middle one."""
        return list(self.radii) or self.radii_for(layout)[1:2]

    def sample(self, test_rows: int) -> np.ndarray:
        """The rows to attack. They are the same for every model of one data set, so that figures can be compared."""
        return np.sort(np.random.default_rng(self.sample_seed).permutation(test_rows)[: self.rows])
