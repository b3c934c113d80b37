"""Random views of images. A record's views are averaged and then clipped once, so ε is unchanged."""

import torch
from torch import Tensor
from torch.nn import functional


def random_views(x: Tensor, views: int, kinds: list[str]) -> Tensor:
    """`views` versions of each image in turn: shifted by up to a twelfth of its side, mirrored, or both."""
    x = x.repeat_interleave(views, 0)
    n, _, height, width = x.shape
    rows, columns = (torch.arange(side, device=x.device).expand(n, -1) for side in (height, width))
    if "flip" in kinds:
        columns = torch.where(torch.rand(n, 1, device=x.device) < 0.5, columns.flip(1), columns)
    if "shift" in kinds:
        reach = max(1, min(height, width) // 12)
        x = functional.pad(x, [reach] * 4, mode="replicate")
        rows, columns = (axis + torch.randint(2 * reach + 1, (n, 1), device=x.device) for axis in (rows, columns))
    records = torch.arange(n, device=x.device)[:, None, None]
    return x.permute(0, 2, 3, 1)[records, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
