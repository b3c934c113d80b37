"""The one shape that a folder's images are brought to. Each image votes for its own."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dpaudit.data.survey import Survey

MAX_SIDE = 224  # Larger images are reduced to this, unless --image-size says otherwise.
_SIDES = np.array([8, 16, 32, 64, 128, MAX_SIDE])
_EXACT_SHARE, _ROUGH_SHARE = 0.03, 0.1  # Of μ².

Shape = tuple[int, ...]  # Channels, height and width.


def own_shape(is_grey: bool, size: tuple[int, int], side: int | None) -> Shape:
    """The shape that an image would get if it were alone."""
    height, width = (side, side) if side else size
    shrink = 1.0 if side else min(1.0, MAX_SIDE / max(height, width))
    return 1 if is_grey else 3, max(1, round(height * shrink)), max(1, round(width * shrink))


def commonest_shape(counts: dict[Shape, float]) -> Shape:
    """The commonest size, in colour if any of these shapes is."""
    return max(shape[0] for shape in counts), *max(counts, key=counts.__getitem__)[1:]


def voted_shape(shapes: Sequence[Shape], side: int | None, survey: Survey) -> Shape:
    """As `commonest_shape`, among the shapes whose noisy count passes a threshold. Failing those, a square."""
    counts = {"x".join(map(str, shape)): count for shape, count in Counter(shapes).items()}
    survey.key_to(sorted(counts.items()))
    # The share of δ is tiny, since δ itself may yet fall once the images are counted.
    common = survey.allowance.look("image shapes", _EXACT_SHARE, delta_share=1e-3).common(counts)
    if common:
        return commonest_shape({tuple(map(int, name.split("x"))): count for name, count in common.items()})
    sides = np.array([side]) if side else _SIDES
    votes = np.zeros((2, len(sides)))
    for channels, height, width in shapes:
        votes[int(channels == 3), np.abs(np.log(sides**2 / (height * width))).argmin()] += 1
    winner = int(survey.allowance.look("rough image shapes", _ROUGH_SHARE)(votes.ravel()).argmax())
    is_colour, index = divmod(winner, len(sides))
    return 3 if is_colour else 1, int(sides[index]), int(sides[index])
