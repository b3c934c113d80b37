"""A search that needs no gradient, for a model that bends each column of a table at a few knots.

Such a model is level beyond its outer knots, and may turn at any other, so a gradient can show nothing or mislead.
Along one column its worst point is at a knot or at the edge of the radius. This tries those, a column at a time.
"""

import math

import torch

from dpaudit.attacks.box import TableBox
from dpaudit.attacks.search import Search

MOST_COLUMNS = 64  # It scores each record a few times for each column, so on a wider table it is used sparingly.


@torch.no_grad()
def knot_pass(search: Search, steps: int, stop_early: bool) -> None:
    """In the L∞ norm, it finds the exact worst case of an additive model of two classes."""
    radius, columns = search.threat.radius, search.start.shape[-1]
    if search.threat.norm == "linf":
        _sweep(search, radius, builds_on_worst=True)
    else:  # The radius is either shared out among the columns, or spent on one.
        _sweep(search, radius / math.sqrt(columns), builds_on_worst=True)
        _sweep(search, radius, builds_on_worst=False)


def _sweep(search: Search, reach: float, builds_on_worst: bool) -> None:
    box, start = search.threat.box, search.start.flatten(1)
    assert isinstance(box, TableBox)
    search.logits(search.start, torch.arange(len(start), device=start.device))
    for position, column in enumerate(box.columns.tolist()):
        tried = start[:, position]
        for knot in search.model.spec.layout.features[column].knots or ():
            shift = ((knot - search.x[:, column]) / box.widths[position]).nan_to_num(0).clamp(-reach, reach)
            value = (start[:, position] + shift.float()).clamp(0, 1)
            rows = ((value != tried) & ~search.broken).nonzero()[:, 0]
            tried = value
            if len(rows):
                points = (search.worst if builds_on_worst else search.start)[rows]
                points[:, 0, 0, position] = value[rows]
                search.logits(points, rows)
