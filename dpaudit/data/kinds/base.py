"""The questions that every kind of data answers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from dpaudit.data.dataset import Layout, Part, Source
from dpaudit.data.spec import DataSpec
from dpaudit.data.survey import Survey
from dpaudit.errors import InputError
from dpaudit.notices import Notice

DEFAULT_RADII = {"linf": [0.01, 0.02, 0.05], "l2": [0.1, 0.25, 0.5]}


@dataclass(frozen=True)
class Fitting:
    """What a layout is fitted to."""

    source: Source
    train: Part
    test: Part
    classes: list[str]
    spec: DataSpec
    for_foreign_model: bool  # Someone else's model does its own scaling.
    survey: Survey | None = None  # Without one, the rows are read exactly.


@dataclass(frozen=True)
class Shift:
    """A way to move data away from where it was: `rotation` in degrees, `padding` in pixels, or `noise`."""

    kind: str
    amount: float


class Kind(ABC):
    """A kind of data. The defaults here suit any record that is a block of numbers."""

    name: str
    default_architecture = "mlp"
    has_columns = False  # Its features are named columns, which the model encodes.
    is_picture = False  # Its records can be shown, padded and given to a backbone.
    has_known_features = False  # Its features were planted, so they need no estimate, and it has no long tail.

    # Reading.

    @abstractmethod
    def fit_layout(self, fitting: Fitting) -> tuple[Layout, list[Notice]]:
        """The layout, and a caveat for each thing that it takes from the rows."""

    @abstractmethod
    def encode(self, part: Part, layout: Layout, spec: DataSpec, name: str) -> np.ndarray:
        """The records of `part`, from the source called `name`, as a model with this layout takes them."""

    def fits(self, layout: Layout) -> bool:
        """Whether a stored layout is whole."""
        return True

    def converted_to(self, layout: Layout, part: Part) -> Part:
        """Public records, brought as close to the private ones' form as this kind allows."""
        return part

    # Models.

    @abstractmethod
    def stand_ins(self, layout: Layout, like: np.ndarray, count: int) -> np.ndarray:
        """Made-up records in the form of `like`, to probe a network without showing it a real one."""

    def default_normalisation(self, layout: Layout) -> tuple[list[float], list[float]]:
        """A mean and standard deviation for built-in networks. They must not come from the data."""
        return [], []

    def default_views(self, layout: Layout) -> list[str]:
        """The random views that keep a record's meaning, if there are any."""
        return []

    def for_release(self, layout: Layout) -> Layout:
        """The layout without whatever describes single people and is not needed to run the model."""
        return layout

    def from_release(self, layout: Layout, x: np.ndarray) -> Layout:
        """The layout with what `for_release` left out taken from these records instead."""
        return layout

    # Attacks.

    def movable_columns(self, layout: Layout) -> list[int] | None:
        """The columns that an attack may move, each by a share of its range. None if every value may move."""
        return None

    def public_reach(self, layout: Layout) -> tuple[list[float], tuple[float, float] | None]:
        """For adversarial training: how far a radius of 1 moves each value, and the bounds to stay within.

        Neither may come from a look at the rows that the release does not account for.
        """
        if layout.held:
            return np.isin(np.arange(math.prod(layout.shape)), layout.held, invert=True).astype(float).tolist(), None
        return [1.0], None if layout.has_measured_bounds else layout.bounds

    def radius_span(self, layout: Layout) -> float | None:
        """The radius that crosses the whole range of an input, if it has one."""
        return layout.bounds[1] - layout.bounds[0] if layout.bounds else None

    def default_radii(self, layout: Layout, norm: str) -> list[float]:
        """Three radii, from mild to harsh."""
        span = self.radius_span(layout) or 1.0
        return [span * radius for radius in DEFAULT_RADII[norm]]

    # Studies of pre-training.

    default_rotations: tuple[float, ...] = (0.0,)

    def fresh_sample(self, spec: DataSpec) -> Part | None:
        """More records from the same distribution, if they can be had for nothing."""
        return None

    def shifted(self, x: np.ndarray, layout: Layout, shift: Shift, spec: DataSpec) -> np.ndarray:
        """The records after a shift."""
        raise InputError(
            f"A {shift.kind} shift of {shift.amount:g} cannot apply to {self.name} data. "
            "Change --shift or --shift-kind."
        )
