"""The per-example table that every audit reads."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from dpaudit.data.column import Column
from dpaudit.data.dataset import Rows


@dataclass(frozen=True)
class Examples:
    classes: list[str]
    label: np.ndarray
    groups: dict[str, Column]
    prediction: np.ndarray
    loss: np.ndarray | None = None
    margin: np.ndarray | None = None  # The true class's logit minus the best other one.
    baseline_correct: np.ndarray | None = None
    users: Column | None = None

    @classmethod
    def from_logits(cls, logits: np.ndarray, rows: Rows, classes: list[str]) -> "Examples":
        others = logits.astype(float)
        index = np.arange(len(rows))
        own = others[index, rows.y]
        others[index, rows.y] = -np.inf
        loss = np.logaddexp(0, special.logsumexp(others, axis=1) - own)
        return cls(classes, rows.y, rows.groups, logits.argmax(1), loss, own - others.max(1))

    @classmethod
    def join(cls, parts: list["Examples"], rows: Rows) -> "Examples":
        columns = [np.concatenate([getattr(p, name) for p in parts]) for name in ("prediction", "loss", "margin")]
        return cls(parts[0].classes, rows.y, rows.groups, columns[0], columns[1], columns[2], users=rows.users)

    def __len__(self) -> int:
        return len(self.label)

    @property
    def correct(self) -> np.ndarray:
        return self.prediction == self.label

    def beside(self, baseline: "Examples | None") -> "Examples":
        """This table with a baseline's results on the same rows, from which the cost of privacy follows."""
        return self if baseline is None else replace(self, baseline_correct=baseline.correct)
