"""Images in one folder for each class, optionally below `train` and `test` folders."""

from collections import Counter
from pathlib import Path, PurePosixPath

import numpy as np

from dpaudit import notices, progress
from dpaudit.data.column import Column
from dpaudit.data.dataset import ImageFiles, Part, Source
from dpaudit.data.groups import read_groups
from dpaudit.data.image_shape import commonest_shape, own_shape
from dpaudit.data.names import MISSING
from dpaudit.data.pixels import deep_range, is_deep, opened, read_pixels, upright_size
from dpaudit.data.spec import DataSpec
from dpaudit.data.table_reader import read_table
from dpaudit.errors import InputError, listing
from dpaudit.files import MAX_UNPACKED_BYTES

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".jfif"}
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_GREY = {"1", "L", "LA", "I", "I;16", "I;16B", "F"}


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def read_image_folder(folder: Path, spec: DataSpec, shape: tuple[int, ...] | None = None) -> Source:
    """Read the images, fitted to `shape` (channels, height, width) if a model already fixes it."""
    children = {path.name.lower(): path for path in _visible(folder) if path.is_dir()}
    roots = [next((children[name] for name in names if name in children), None) for names in (_TRAIN, _TEST)]
    splits = [root for root in roots if root and any(path.is_dir() for path in _visible(root))]
    if splits and (unused := [path.name for path in children.values() if path not in splits]):
        notices.warn("folders-unused", folder=folder, names=unused)
    files = [_list_images(root) for root in splits or [folder]]
    everything = [path for split in files for path, _ in split]
    sizes, modes = _sizes_and_modes(everything)
    image_files = None
    if shape is None:
        own = [own_shape(mode in _GREY, size, spec.image_size) for size, mode in zip(sizes, modes, strict=True)]
        shape, image_files = commonest_shape(dict(Counter(own))), ImageFiles(tuple(own[: len(files[0])]))
    _check_shape(shape, sizes, modes)
    deep = deep_range(everything, spec.bounds) if any(map(is_deep, modes)) else None
    x = np.empty((len(everything), *shape), np.uint8)
    with progress.task("Reading images", len(x)) as update:
        for index, path in enumerate(everything):
            x[index] = read_pixels(path, shape, deep)
            update(index + 1, "")
    groups = _metadata_groups(folder, everything, spec)
    parts, start = [], 0
    for split in files:
        rows = np.arange(start, start + len(split))
        labels = Column.of([name for _, name in split]).rename(str)
        parts.append(Part(x[start : start + len(split)], labels, {k: g.take(rows) for k, g in groups.items()}))
        start += len(split)
    order = tuple(sorted({name for split in files for _, name in split}))  # As torchvision numbers them.
    test = parts[1] if len(parts) > 1 else None
    return Source("image", parts[0], test, deep_range=deep, class_order=order, image_files=image_files)


def _list_images(root: Path) -> list[tuple[Path, str]]:
    images, strays = [], []
    for child in _visible(root):
        found = sorted(path for path in child.rglob("*") if path.is_file()) if child.is_dir() else [child]
        for path in found:
            hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
            if path != child and path.suffix.lower() in SUFFIXES and not hidden:
                images.append((path, child.name))
            elif not hidden:
                strays.append(path.relative_to(root))
        if child.is_dir() and (not images or images[-1][1] != child.name):
            strays.append(child.relative_to(root))
    if not images:
        raise InputError(
            f"{root} holds no data that dpaudit reads. It needs IDX files, CIFAR-10 batches, "
            "or one folder of images for each class."
        )
    if strays:
        notices.warn("files-skipped", folder=root, names=strays)
    return images


def _sizes_and_modes(paths: list[Path]) -> tuple[list[tuple[int, int]], list[str]]:
    sizes, modes = [], []
    for path in paths:
        with opened(path) as image:
            sizes.append(upright_size(image))
            modes.append(image.mode)
    return sizes, modes


def _check_shape(shape: tuple[int, ...], sizes: list[tuple[int, int]], modes: list[str]) -> None:
    if len(sizes) * np.prod(shape) > 4 * MAX_UNPACKED_BYTES:
        raise InputError(f"{len(sizes):,} images of shape {shape} need too much memory. Lower --image-size.")
    if resized := len(sizes) - sizes.count((shape[1], shape[2])):
        notices.warn("images-resized", images=resized, width=shape[2], height=shape[1])
    mode = "L" if shape[0] == 1 else "RGB"
    if converted := len(modes) - modes.count(mode):
        notices.warn("images-converted", images=converted, mode="grey" if mode == "L" else "RGB")


def _metadata_groups(folder: Path, paths: list[Path], spec: DataSpec) -> dict[str, Column]:
    if spec.metadata is None:
        if spec.group:
            raise InputError("Groups of images come from a table of file names. Pass it as --metadata.")
        return {}
    if not spec.group:
        raise InputError("--metadata needs --group, to name the column that defines the groups.")
    table = read_table(spec.metadata, spec, spec.group)
    # The column of file names is whichever matches the most images.
    matches = (_match_rows(column, paths) for column in table.columns.values())
    rows, ambiguous = max(matches, key=lambda match: (match[0] >= 0).sum() + len(match[1]))
    if ambiguous:
        raise InputError(
            f"In {table.name}, these names fit more than one image or row: {listing(ambiguous, 3)}. "
            f"Give each image once, by its path below {folder}."
        )
    if not (rows >= 0).any():
        raise InputError(f"No column of {table.name} names the images. Add one, with paths below {folder}.")
    if unmatched := int((rows < 0).sum()):
        notices.warn("images-without-metadata", images=unmatched, file=table.name)
    groups = {}
    for name, group in read_groups(table, spec).items():
        names = tuple(dict.fromkeys((*group.names, MISSING))) if unmatched else group.names
        groups[name] = Column(np.where(rows < 0, len(names) - 1, group.codes[rows]), names)
    return groups


def _match_rows(column: Column, paths: list[Path]) -> tuple[np.ndarray, list[str]]:
    """Each image's row, or -1, by the longest end of its path that the column holds; and any unclear names."""
    keys = [str(PurePosixPath(name.strip().replace("\\", "/"))).casefold() for name in column.names]
    row_of = {keys[code]: row for row, code in enumerate(column.codes)}
    listed = Counter(keys[code] for code in column.codes)
    found = []
    for path in paths:
        parts = PurePosixPath(path.absolute().as_posix().casefold()).parts
        ends = [str(PurePosixPath(*parts[start:])) for start in range(len(parts))] + [path.stem.casefold()]
        found.append(next((end for end in ends if end in row_of), None))
    unclear = [key for key, uses in Counter(found).items() if key is not None and (uses > 1 or listed[key] > 1)]
    return np.array([-1 if key is None else row_of[key] for key in found]), unclear
