"""torchattacks assumes images in [0, 1]. A box maps whatever may move in a record to that form and back."""

import numpy as np
import torch
from torch import Tensor

from dpaudit.data.dataset import Layout
from dpaudit.data.kinds import kind_of
from dpaudit.errors import InputError


class Box:
    """For images and arrays, whose every value may move and whose radius is in their own units."""

    def __init__(self, layout: Layout, x: np.ndarray, largest_radius: float) -> None:
        self.shape, self.bounds = layout.shape, layout.bounds
        if layout.bounds:
            self.low, high = layout.bounds
        else:  # Unbounded data gets a box that no allowed point can reach the walls of.
            room = 1.01 * largest_radius + 1e-3 * float(np.ptp(x)) + 1e-30
            self.low, high = float(x.min()) - room, float(x.max()) + room
        self.width = high - self.low
        self.rounding = 1e-6 * max(abs(self.low), abs(high))

    def unit_radius(self, radius: float) -> float:
        """A radius in the user's units, as a share of the box."""
        return radius / self.width

    def to_unit(self, x: Tensor) -> Tensor:
        """Records as pictures with values from 0 to 1."""
        unit = ((x - self.low) / self.width).clamp(0, 1)
        return unit if unit.ndim == 4 else unit.reshape(len(x), 1, 1, -1)

    def from_unit(self, unit: Tensor, origin: Tensor) -> Tensor:
        """Back to records. Whatever may not move is taken from `origin`."""
        unit = unit.reshape(len(unit), *self.shape)
        return unit if (self.low, self.width) == (0, 1) else self.low + self.width * unit

    def allows(self, x: Tensor, origin: Tensor, norm: str, radius: float) -> Tensor:
        """Whether each record is within the radius and the bounds, judged in the user's units."""
        allowed = _within((x - origin).flatten(1), norm, radius, self.rounding)
        if self.bounds:
            low, high = self.bounds
            allowed &= x.flatten(1).amin(1) >= low - self.rounding
            allowed &= x.flatten(1).amax(1) <= high + self.rounding
        return allowed


class TableBox(Box):
    """Only numbers that are present move, and the radius is a share of each column's range.

    A value that is already outside its range may move toward it, but no further out.
    """

    def __init__(self, layout: Layout, columns: list[int], device: torch.device) -> None:
        if not columns:
            raise InputError("The model has no numeric column that varies, so an attack has nothing to move.")
        features = [layout.features[column] for column in columns]
        self.columns = torch.tensor(columns, device=device)
        self.lows = torch.tensor([each.low for each in features], dtype=torch.float64, device=device)
        self.widths = torch.tensor([each.high - each.low for each in features], dtype=torch.float64, device=device)

    def unit_radius(self, radius: float) -> float:
        return radius

    def _shares(self, x: Tensor) -> Tensor:
        return (x[:, self.columns] - self.lows) / self.widths

    def to_unit(self, x: Tensor) -> Tensor:
        return self._shares(x).nan_to_num(0.5).clamp(0, 1).float()[:, None, None]

    def from_unit(self, unit: Tensor, origin: Tensor) -> Tensor:
        return origin.index_add(1, self.columns, self.widths * (unit - self.to_unit(origin)).flatten(1))

    def allows(self, x: Tensor, origin: Tensor, norm: str, radius: float) -> Tensor:
        changed = (x != origin) & ~(x.isnan() & origin.isnan())
        changed[:, self.columns] &= (x.isnan() | origin.isnan())[:, self.columns]
        now, before = self._shares(x).nan_to_num(0.5), self._shares(origin).nan_to_num(0.5)
        inside = (now >= before.clamp(max=0) - 1e-6) & (now <= before.clamp(min=1) + 1e-6)
        return ~changed.any(1) & inside.all(1) & _within(now - before, norm, radius, 1e-6)


def _within(change: Tensor, norm: str, radius: float, rounding: float) -> Tensor:
    if norm == "linf":
        return change.abs().amax(1) <= radius + rounding
    return change.norm(dim=1) <= radius * (1 + 1e-5) + rounding * change.shape[1] ** 0.5 / 4


def box_for(layout: Layout, x: np.ndarray, largest_radius: float, device: torch.device) -> Box:
    """The box for these records."""
    columns = kind_of(layout).movable_columns(layout)
    return Box(layout, x, largest_radius) if columns is None else TableBox(layout, columns, device)
