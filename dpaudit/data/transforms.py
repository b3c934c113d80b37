"""Changes to whole sets of images."""

import numpy as np
from scipy import ndimage


def rotate_images(x: np.ndarray, degrees: float) -> np.ndarray:
    """Turn (N, C, H, W) images anticlockwise about their centre, filling corners with the nearest pixel."""
    if degrees % 90 == 0 and (x.shape[2] == x.shape[3] or degrees % 180 == 0):
        return np.rot90(x, int(degrees // 90), (2, 3)).copy()
    return ndimage.rotate(x, degrees, axes=(2, 3), reshape=False, order=1, mode="nearest")
