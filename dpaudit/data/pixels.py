"""One image file as 8-bit pixels, as a person would see it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dpaudit.data.units import refuse_if_few
from dpaudit.errors import InputError, brief
from dpaudit.record import Interval

_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning)
_USUAL_PEAKS = (1, 255, 65535)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The image. Any failure to read it becomes an error that names the file."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            # Given a path, Pillow maps the file into memory, and then scrambles a rotated TIFF.
            with path.open("rb") as stream, Image.open(stream) as image:
                yield image
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(f"Cannot read the image {path} ({brief(error)}). Replace or remove it.") from None


def upright_size(image: Image.Image) -> tuple[int, int]:
    """(height, width) once the camera's rotation is applied."""
    lies_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    # Pillow reports a TIFF's size upright already.
    return image.size if lies_on_its_side and image.format != "TIFF" else (image.height, image.width)


def is_deep(mode: str) -> bool:
    """Whether a pixel has more than 8 bits, so that its range is not known."""
    return mode == "F" or mode.startswith("I")


def deep_range(paths: list[Path], declared: Interval | None) -> Interval | None:
    """The one range by which all 16-bit, 32-bit and float images are scaled."""
    found = {}
    for path in paths:
        with opened(path) as image:
            if is_deep(image.mode):
                values = np.asarray(image)
                found[path] = float(values.min()), float(values.max())
    if not found:
        return None
    highs = np.array([high for _, high in found.values()])
    peak = next((peak for peak in _USUAL_PEAKS if highs.max() <= peak * (1 + 1e-6)), _USUAL_PEAKS[-1])
    least, most = declared or (0, peak)
    slack = 1e-6 * (most - least)
    for path, (low, high) in found.items():
        if not least - slack <= low <= high <= most + slack:
            raise InputError(
                f"{path} has values from {low:g} to {high:g}, outside {least:g} to {most:g}. "
                "Declare the images' range with --bounds LOW,HIGH."
            )
    if not declared and peak > 1:
        smaller = _USUAL_PEAKS[_USUAL_PEAKS.index(peak) - 1]
        refuse_if_few(highs > smaller, f"a pixel above {smaller}")
    return float(least), float(most)


def read_pixels(path: Path, shape: tuple[int, ...], deep: Interval | None) -> np.ndarray:
    """The image as bytes of this (channels, height, width). `deep` is what `deep_range` found."""
    channels, height, width = shape
    with opened(path) as file:
        image = ImageOps.exif_transpose(file)
        if deep and is_deep(image.mode):
            shares = (np.asarray(image, float) - deep[0]) / (deep[1] - deep[0])
            image = Image.fromarray((255 * shares).round().clip(0, 255).astype(np.uint8))
        elif image.has_transparency_data:
            image = _flattened(image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _flattened(image: Image.Image) -> Image.Image:
    """On white, unless the drawing itself is white and would vanish."""
    values = np.asarray(image)
    is_white = values[values[..., 3] > 0][:, :3].min(initial=255) >= 240
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white else "white"), image)
