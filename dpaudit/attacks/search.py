"""The state of an attack on one chunk of records: the worst point seen so far for each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpaudit.attacks.box import Box
from dpaudit.models.classifier import Classifier


@dataclass(frozen=True)
class Threat:
    """What an adversary may do to a record."""

    box: Box
    norm: str
    radius: float


def others_minus_own(logits: Tensor, y: Tensor, soft: bool) -> Tensor:
    """The best wrong logit minus the right one. The soft form has the direction of cross-entropy's gradient,
    but never underflows, so large logits cannot hide from it."""
    others = logits.scatter(1, y[:, None], -torch.inf)
    return (others.logsumexp(1) if soft else others.amax(1)) - logits.gather(1, y[:, None])[:, 0]


class Search:
    """Watches every point that an attack evaluates, since attacks return only their last one."""

    def __init__(self, model: Classifier, threat: Threat, x: Tensor, y: Tensor) -> None:
        self.model, self.threat, self.x, self.y = model, threat, x, y
        self.start = threat.box.to_unit(x)
        self.worst = self.start.clone()
        self.score = torch.full((len(x),), -torch.inf, device=x.device)
        self.broken = torch.zeros(len(x), dtype=torch.bool, device=x.device)
        self.flat = torch.zeros_like(self.broken)  # No gradient at the record itself.

    def logits(self, unit: Tensor, rows: Tensor, may_stray: bool = False) -> Tensor:
        """The model's logits at points proposed for these rows. Points that `may_stray` are checked first."""
        box = self.threat.box
        origin = self.x[rows] if may_stray or type(box) is not Box else self.x  # A plain box needs none.
        x = box.from_unit(unit, origin)
        logits = self.model(x).float()
        with torch.no_grad():
            y = self.y[rows]
            wrong, score = logits.argmax(1) != y, others_minus_own(logits, y, soft=True)
            was = self.broken[rows]
            better = ((wrong & ~was) | ((wrong == was) & (score > self.score[rows]))) & score.isfinite()
            if may_stray:
                better &= box.allows(x, origin, self.threat.norm, self.threat.radius)
            improved = rows[better]
            self.worst[improved], self.score[improved] = unit[better], score[better]
            self.broken[improved] = wrong[better]
        return logits

    def worst_points(self) -> Tensor:
        """Each record's worst point so far, in the user's units."""
        return self.threat.box.from_unit(self.worst, self.x)
