"""The Gaussian process of some rows, and the query that reveals most about one of them."""

import numpy as np
import torch
from torch import Tensor

from dpaudit import progress
from dpaudit.audits.exposure.leave_one_out import Kernel, LeaveOneOut
from dpaudit.data.dataset import Layout, Rows
from dpaudit.models.classifier import ModelSpec, build_classifier

_QUERY_STEPS = 300


class Process:
    """Regression on one-hot labels. `x` holds the flat records, as a linear model would see them."""

    def __init__(self, layout: Layout, rows: Rows, kernel: Kernel, ridge: float) -> None:
        encoder = build_classifier(ModelSpec(arch="linear", layout=layout))
        self.x = encoder.prepare(torch.tensor(rows.x)).reshape(len(rows), -1).double()
        self.mean = self.x.mean(0)
        self.scale = (self.x - self.mean).square().sum(1).mean().sqrt().clamp_min(1e-30)
        targets = torch.nn.functional.one_hot(torch.from_numpy(rows.y), len(layout.classes)).double()
        self.leave_one_out = LeaveOneOut(self.standardised(self.x), targets, kernel, ridge)

    def standardised(self, x: Tensor) -> Tensor:
        """Centred, and scaled so that the records have a mean square length of 1."""
        return (x - self.mean) / self.scale

    def kl_at(self, query: Tensor, record: int) -> Tensor:
        """How much the prediction at `query` reveals about a record."""
        return self.leave_one_out.kl_at(self.standardised(query), record)

    def most_revealing(self, record: int, seed: int) -> Tensor:
        """Gradient ascent within the data's range, from near the data's mean. It never sees the record itself."""
        low = self.x.amin(0)
        span = self.x.amax(0) - low
        noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(len(low)))
        share = ((self.mean - low) / span.clamp_min(1e-30) + 0.05 * noise).clamp(0, 1).requires_grad_()
        optimizer = torch.optim.Adam([share], maximize=True)
        with progress.task("Optimising the query", _QUERY_STEPS) as update:
            for step in range(_QUERY_STEPS):
                optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / _QUERY_STEPS)
                optimizer.zero_grad()
                (self.kl_at(low + share * span, record) + 1e-30).log().backward()
                optimizer.step()
                share.data.clamp_(0, 1)
                update(step + 1, "")
        return (low + share * span).detach()
