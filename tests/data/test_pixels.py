"""Images are read as a person sees them, and both splits in the same units."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dpaudit.errors import InputError
from tests.helpers import dataset_of

RAMP = np.arange(8 * 12).reshape(8, 12) * 2


def read_folder(image, suffix, save=None, **options):
    for name in "ab":
        Path(f"images/{name}").mkdir(parents=True, exist_ok=True)
        for index in range(5):
            image.save(f"images/{name}/{index}.{suffix}", **(save or {}))
    return dataset_of({"data": "images", "test_data": "images", **options}).train.x[0]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ((RAMP / 255).astype("f4"), {}),
        (RAMP.astype("f4"), {}),
        (RAMP.astype("i4"), {}),
        (RAMP.astype("u2") * 257, {}),
        ((RAMP * 2 - 100).astype("f4"), {"bounds": "-100,410"}),
    ],
)
def test_deep_images_keep_their_shades(values, options):
    assert np.array_equal(read_folder(Image.fromarray(values), "tiff", **options)[0], RAMP)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_is_visible(ink):
    values = np.dstack([np.full((8, 12, 3), ink), RAMP]).astype("u1")
    assert np.array_equal(read_folder(Image.fromarray(values), "png")[0], RAMP if ink else 255 - RAMP)


@pytest.mark.parametrize("suffix", ["png", "tiff", "jpg"])
def test_a_rotated_photo_is_not_squashed(suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    found = read_folder(
        Image.fromarray(RAMP.astype("u1")),
        suffix,
        {"exif": exif, "quality": 100} if suffix == "jpg" else {"exif": exif},
    )
    assert found[0] == pytest.approx(np.rot90(RAMP, -1), abs=2)


def save_images(train, test):
    np.savez(
        "d.npz",
        train_images=train,
        train_labels=np.arange(len(train))[:, None] % 2,
        test_images=test,
        test_labels=np.arange(len(test))[:, None] % 2,
    )


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
def test_one_pixel_does_not_set_the_units(dtype):
    x = np.random.default_rng(0).integers(0, 2, (120, 8, 8)).astype(dtype)
    x[3, 0, 0] = 2
    save_images(x[:100], x[100:])
    with pytest.raises(InputError, match=r"Only 1 of 120.*--bounds"):
        dataset_of({"data": "d.npz"})
    dataset = dataset_of({"data": "d.npz", "bounds": "0,2"})
    assert (dataset.train.x.dtype, dataset.test.x.dtype, dataset.layout.bounds) == ("f4", "f4", (0, 2))


@pytest.mark.parametrize(("train_peak", "test_peak", "dtype"), [(4000, 200, "f4"), (200, 2, "u1")])
def test_both_splits_are_read_alike(cli, train_peak, test_peak, dtype):
    rng = np.random.default_rng(0)
    save_images(rng.integers(0, train_peak, (60, 8, 8)), rng.integers(0, test_peak, (20, 8, 8)))
    dataset = dataset_of({"data": "d.npz"})
    assert dataset.train.x.dtype == dataset.test.x.dtype == dtype
    cli.json("train --data d.npz --sigma 1 --steps 2 --arch linear")
    cli.json("disparity model.pt")
