"""The encoding of a table under private preprocessing. It is bounded, so no outlier can hurt it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.data.dataset import Feature
from dpaudit.data.table_features import slots_of

TYPICAL_LENGTH = 2.0  # Of an encoded row. The default clip norm goes with it.
_RANK_SPREAD = 0.7
_LEAST_SPREAD = 0.1  # Of the number of knots.


class KnotEncoder(nn.Module):
    """A number becomes its weights on the two nearest knots, and its rank among them. A category takes one slot.

    The weights let a linear model follow any curve, and the rank lets it find a trend from few rows.
    Everything is centred by the noisy shares.
    """

    numeric: Tensor
    categorical: Tensor
    knots: Tensor
    last: Tensor
    starts: Tensor
    slot_of_code: Tensor
    code_starts: Tensor
    shares: Tensor
    rank_center: Tensor
    rank_scale: Tensor

    def __init__(self, features: Sequence[Feature]) -> None:
        super().__init__()
        starts = np.cumsum([0, *(each.slot_count for each in features)])
        numeric = [index for index, each in enumerate(features) if each.knots]
        categorical = [index for index, each in enumerate(features) if not each.knots]
        all_knots = [each.knots for each in features if each.knots]
        padded = np.full((len(numeric), max(map(len, all_knots), default=2)), np.inf)
        for row, knots in zip(padded, all_knots, strict=True):
            row[: len(knots)] = knots
        slots = [starts[index] + slots_of(features[index]) for index in categorical]
        ranks = np.array([_rank_scaling(features[index]) for index in numeric]).reshape(-1, 2)
        shares = np.concatenate([each.shares or [] for each in features])
        whole = {
            "numeric": numeric,
            "categorical": categorical,
            "last": [len(knots) - 1 for knots in all_knots],
            "starts": starts[numeric],
            "slot_of_code": np.concatenate([[], *slots]),
            "code_starts": np.cumsum([0, *map(len, slots)])[:-1],
        }
        for name, indices in whole.items():
            self.register_buffer(name, torch.tensor(np.array(indices, np.int64)), persistent=False)
        for name, values in {"shares": shares, "rank_center": ranks[:, 0], "rank_scale": ranks[:, 1]}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)
        self.register_buffer("knots", torch.tensor(padded), persistent=False)
        self.width = len(shares) + len(numeric)
        self.factor = TYPICAL_LENGTH / math.sqrt(sum(map(_square_length, features)))

    def forward(self, x: Tensor) -> Tensor:
        encoded = torch.cat([-self.shares, self.shares.new_zeros(len(self.numeric))]).repeat(len(x), 1)
        slots = self.slot_of_code[x[:, self.categorical].long() + self.code_starts]
        encoded.scatter_add_(1, slots, encoded.new_ones(slots.shape))
        values = x[:, self.numeric].double()
        is_missing = values.isnan()
        below, weight = self._place(values.nan_to_num(0.0))
        weight = weight.masked_fill(is_missing, 0)
        encoded.scatter_add_(1, self.starts + torch.where(is_missing, self.last + 1, below), 1 - weight)
        encoded.scatter_add_(1, self.starts + below + 1, weight)
        ranks = (below + weight - self.rank_center) / self.rank_scale
        encoded[:, len(self.shares) :] = ranks.masked_fill(is_missing, 0)
        return encoded.mul_(self.factor)

    def _place(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The knot at or below each value, and how far the value is toward the next."""
        above = torch.searchsorted(self.knots, values.detach().T.contiguous(), right=True).T
        below = (above - 1).clamp_min(0).minimum(self.last - 1)
        low, high = self.knots.T.gather(0, below), self.knots.T.gather(0, below + 1)
        return below, ((values - low) / (high - low)).clamp(0, 1).float()


def _rank_scaling(feature: Feature) -> tuple[float, float]:
    weights = np.array(feature.shares or [])[:-1] + 1e-3
    ranks = np.arange(len(weights))
    center = np.average(ranks, weights=weights)
    spread = math.sqrt(np.average((ranks - center) ** 2, weights=weights))
    # A column that is nearly always one value must not blow its other rows up.
    return float(center), max(spread, len(weights) * _LEAST_SPREAD) / _RANK_SPREAD


def _square_length(feature: Feature) -> float:
    """What the column adds to a typical row's."""
    variance = max(0.05, 1 - sum(share**2 for share in feature.shares or []))
    return 0.7 * variance + 0.8 * _RANK_SPREAD**2 * min(1, 2 * variance) if feature.knots else variance
