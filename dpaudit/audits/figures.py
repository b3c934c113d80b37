"""Whatever a command measured, for the gate and the findings to read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dpaudit.audits.disparity import Disparity
from dpaudit.data.names import Column
from dpaudit.privacy.statement import Privacy
from dpaudit.tasks.metric import Metric

if TYPE_CHECKING:  # These load torch.
    from dpaudit.audits.attack import Robustness
    from dpaudit.audits.fnr import Fnr
    from dpaudit.audits.membership import Membership


@dataclass(frozen=True)
class Figures:
    """An audit that did not run is None."""

    privacy: Privacy
    disparity: Disparity | None = None
    fnr: Fnr | None = None
    attack: Robustness | None = None
    membership: Membership | None = None
    groups: dict[str, Column] | None = None  # Of the rows, for --min-cell, if `disparity` is not there to show them.

    @property
    def is_noisy(self) -> bool:
        """Whether they are those of a report under --report-epsilon."""
        return self.disparity is not None and self.disparity.overall.n_ci is not None

    @property
    def headline(self) -> Metric | None:
        """The metric that the model's task is judged by, if any was measured."""
        overall = self.disparity.overall if self.disparity else self.attack.clean if self.attack else None
        return overall.headline if overall else None
