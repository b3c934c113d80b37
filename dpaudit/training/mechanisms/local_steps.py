"""CENTAUR's local steps: each user trains a copy of the shared body under their own fixed head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpaudit.models.personal import PersonalHeads
from dpaudit.training.losses import IGNORED

LOCAL_RATE = 0.05


def halves(y: Tensor) -> tuple[Tensor, Tensor]:
    """Each user's labels, dealt at random into two parts. A lone row is in both.

    A head can fit a few rows under any body, so the same rows would teach the body nothing.
    """
    is_real = y != IGNORED
    counts = is_real.sum(1, keepdim=True)
    ranks = torch.rand(y.shape, device=y.device).masked_fill(~is_real, 2).argsort(1).argsort(1)
    is_first = ranks < (counts + 1) // 2
    return y.masked_fill(~is_first, IGNORED), y.masked_fill(is_first & (counts > 1), IGNORED)


def local_gradients(body: nn.Module, x: Tensor, y: Tensor, heads: Tensor, steps: int) -> dict[nn.Parameter, Tensor]:
    """Each user's mean gradient over so many steps, which is their change of the body over the length of those steps.

    `x` is (users, rows, ...), and `y` is (users, rows), padded with ignored labels.
    """
    shared = dict(body.named_parameters())

    def loss(weights: dict[str, Tensor], rows: Tensor, labels: Tensor, head: Tensor) -> Tensor:
        features = torch.func.functional_call(body, weights, (rows,))
        logits = PersonalHeads.apply_to(features[None], head[None])[0]
        losses = functional.cross_entropy(logits, labels.clamp_min(0), reduction="none") * (labels != IGNORED)
        return losses.sum() / (labels != IGNORED).sum()

    start = {name: each.detach() for name, each in shared.items()}
    total = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0))(start, x, y, heads)
    for _ in range(steps - 1):
        weights = {name: torch.add(start[name], each, alpha=-LOCAL_RATE) for name, each in total.items()}
        for name, gradient in torch.vmap(torch.func.grad(loss))(weights, x, y, heads).items():
            total[name] = total[name] + gradient
    return {shared[name]: each / steps for name, each in total.items()}
