"""Changes to whole sets of images."""

import hashlib
from dataclasses import replace

import numpy as np

from dpaudit.data.dataset import Part, Source
from dpaudit.data.spec import DataSpec
from dpaudit.errors import InputError


def rotate_images(x: np.ndarray, degrees: float) -> np.ndarray:
    """Turn (N, C, H, W) images anticlockwise about their centre, filling corners with the nearest pixel."""
    from scipy import ndimage

    if degrees % 90 == 0 and (x.shape[2] == x.shape[3] or degrees % 180 == 0):
        return np.rot90(x, int(degrees // 90), (2, 3)).copy()
    return ndimage.rotate(x, degrees, axes=(2, 3), reshape=False, order=1, mode="nearest")


def add_noise(x: np.ndarray, std: float, bounds: tuple[float, float] | None, seed: int) -> np.ndarray:
    """Gaussian noise in the data's own units, kept within its bounds."""
    noise = std * np.random.default_rng([seed, 30]).standard_normal(x.shape, np.float32)
    if x.dtype == np.uint8:
        return (x + 255 * noise).round().clip(0, 255).astype(np.uint8)
    return (x + noise).clip(*bounds) if bounds else x + noise


def shrink_into_border(x: np.ndarray, border: int) -> np.ndarray:
    """Pad with zeros and resize back, so that the image keeps its size and its subject gets smaller."""
    return fit_images(np.pad(x, [(0, 0), (0, 0), (border, border), (border, border)]), x.shape[1:])


def fit_images(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize to (channels, height, width). Other channels are reached through grey."""
    from PIL import Image

    if x.shape[1] != shape[0]:
        x = x.mean(1, keepdims=True).astype(x.dtype).repeat(shape[0], 1)
    planes = [
        Image.fromarray(plane).resize((shape[2], shape[1]), Image.Resampling.BILINEAR) for image in x for plane in image
    ]
    return np.array([np.asarray(plane) for plane in planes]).reshape(len(x), *shape)


def pad_images(x: np.ndarray, border: int, noise: bool) -> np.ndarray:
    """8-bit images inside a border of zeros or of noise."""
    n, channels, height, width = x.shape
    padded = np.zeros((n, channels, height + 2 * border, width + 2 * border), np.uint8)
    for image, out in zip(x, padded, strict=True) if noise else ():
        # Uniform noise that follows from the image, so that a record is the same wherever it turns up.
        out.flat = np.frombuffer(hashlib.shake_128(image.tobytes()).digest(out.size), np.uint8)
    padded[:, :, border:-border, border:-border] = x
    return padded


def shape_before_padding(shape: tuple[int, ...], pad: int) -> tuple[int, ...]:
    """The (channels, height, width) to read images at, so that they have `shape` once padded."""
    channels, height, width = shape
    return channels, height - 2 * pad, width - 2 * pad


def pad_source(source: Source, spec: DataSpec) -> Source:
    """Both splits, with the border that `spec` asks for."""

    def padded(part: Part) -> Part:
        x = part.features
        if not isinstance(x, np.ndarray) or x.ndim != 4 or x.dtype != np.uint8:
            raise InputError("--pad applies to 8-bit images only. Leave it out.")
        return replace(part, features=pad_images(x, spec.pad, spec.pad_with == "noise"))

    return replace(source, main=padded(source.main), test=source.test and padded(source.test))
