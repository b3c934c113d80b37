"""DP-SGD with canaries among the rows."""

from dataclasses import dataclass

from dpaudit.training.mechanisms import PoissonRecords


@dataclass(frozen=True)
class WithCanaries(PoissonRecords):
    """The rate, steps and noise are those claimed. Only the divisor grows, by the canaries expected."""

    expected_canaries: int = 0

    @property
    def batch_size(self) -> float:
        return self.sample_rate * (self.units + self.expected_canaries)
