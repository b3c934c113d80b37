"""Which images a source has, and their labels: from one folder for each class, or from a table that lists them."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path, PurePosixPath

import numpy as np

from dpaudit import notices
from dpaudit.config.run import DataConfig
from dpaudit.data.arrow import SHELVED_FILE
from dpaudit.data.dataset import Part, Source
from dpaudit.data.hugging_face import TEST_NAMES, TRAIN_NAMES
from dpaudit.data.images import SUFFIXES, ImageFile, Shape, read_images
from dpaudit.data.names import MISSING, Column, Groups
from dpaudit.data.table import Table
from dpaudit.data.table_files import read_table
from dpaudit.data.table_source import read_groups
from dpaudit.data.texts import ColumnBuilder, fetch
from dpaudit.errors import InputError, listing


@dataclass(frozen=True)
class ImageList(Collection[ImageFile]):
    """Paths from a folder. If a table lists them, messages name its lines."""

    folder: Path
    paths: Column
    table: Table | None = None

    @classmethod
    def of(cls, folder: Path, paths: Iterable[str]) -> "ImageList":
        """The paths wait on disk if they are many."""
        builder, paths = ColumnBuilder(may_shelve=True), iter(paths)
        while batch := list(islice(paths, 500)):
            builder.add(batch)
        return cls(folder, builder.column())

    def __len__(self) -> int:
        return len(self.paths)

    def __contains__(self, file: object) -> bool:
        return any(file == each for each in self)

    def __iter__(self) -> Iterator[ImageFile]:
        for row, code in enumerate(self.paths.codes):
            cell = self.paths.names[code]
            if self.table is None:
                yield ImageFile(self.folder / cell, str(self.folder / cell))
            else:
                yield self._listed(cell, f"line {self.table.lines[row]} of {self.table.name}")

    def _listed(self, cell: str, where: str) -> ImageFile:
        if cell.startswith(SHELVED_FILE):
            try:
                return ImageFile(fetch([bytes.fromhex(cell[1:])])[0], f"on {where}")
            except (ValueError, KeyError):
                cell = ""
        if not cell.strip():
            raise InputError(f"There is no image on {where}. Name one, or remove the row.")
        for spelling in (cell, cell.strip().replace("\\", "/")):
            if os.path.isfile(path := self.folder / spelling):
                return ImageFile(path, f"{path}, on {where}")
        raise InputError(f"{str(path)[-200:]!r}, on {where}, is not a file. A path starts from the table's folder.")


# A table of images.


def image_column(table: Table, spec: DataConfig) -> str | None:
    """The column that --image names, or else the one that begins with an image."""
    if spec.image:
        return table.find(spec.image, "--image")
    firsts = {title: column.names[column.codes[0]] for title, column in table.columns.items()}
    found = [title for title, cell in firsts.items() if cell.startswith(SHELVED_FILE) or _is_image(cell.strip())]
    if len(found) > 1:
        raise InputError(f"{table.name} has images in {listing(found)}. Pick one column with --image.")
    return found[0] if found else None


def listed_images(source: Source, folder: Path, spec: DataConfig, shape: Shape | None) -> Source:
    """A table's source with its images in place of its columns, if it lists any. Paths start from `folder`."""
    parts = [part for part in (source.main, source.test) if part is not None]
    title = image_column(source.main.table, spec)
    if title is None:
        return source
    if title in source.not_features:
        raise InputError(f"--image names {title!r}, which is the label or the user. Name the column of images.")
    lists = [ImageList(folder, part.table.columns[part.table.find(title, "--image")], part.table) for part in parts]
    images = read_images(lists, spec, shape, source.main.users)
    main, *test = (
        replace(part, features=x, label_table=_labels_only(part.table, spec))
        for part, x in zip(parts, images.splits, strict=True)
    )
    files = images.files and replace(images.files, read=partial(listed_images, source, folder, spec))
    source = replace(source, kind="image", main=main, test=test[0] if test else None)
    return replace(source, deep_range=images.deep_range, image_files=files)


def _labels_only(table: Table, spec: DataConfig) -> Table:
    titles = [table.find(name, "--label") for name in spec.label]
    return replace(table, columns={title: table.columns[title] for title in titles})


# A folder of images.


def read_image_folder(folder: Path, spec: DataConfig, shape: Shape | None = None) -> Source:
    """Images in one folder for each class, optionally below `train` and `test` folders.

    They are fitted to `shape`, if a model already fixes it.
    """
    children = {name.lower(): folder / name for name in _visible(folder) if (folder / name).is_dir()}
    roots = [next((children[name] for name in names if name in children), None) for names in (TRAIN_NAMES, TEST_NAMES)]
    splits = [root for root in roots if root and any((root / name).is_dir() for name in _visible(root))]
    if splits and (unused := [path.name for path in children.values() if path not in splits]):
        notices.warn("folders-unused", folder=folder, names=unused)
    lists, labels = zip(*map(_list_classes, splits or [folder]), strict=True)
    images = read_images(lists, spec, shape)
    groups = _metadata_groups(folder, (Path(file.name) for file in chain(*lists)), spec)
    parts, start = [], 0
    for x, classes in zip(images.splits, labels, strict=True):
        rows = np.arange(start, start + len(x))
        parts.append(Part(x, classes, {name: group.take(rows) for name, group in groups.items()}))
        start += len(x)
    order = tuple(sorted({name for classes in labels for name in classes.names}))  # As torchvision numbers them.
    test = parts[1] if len(parts) > 1 else None
    return Source("image", parts[0], test, deep_range=images.deep_range, class_order=order, image_files=images.files)


def _visible(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith((".", "__MACOSX")))


def _is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def _files_below(root: Path, folder: str, hidden_folders: bool = False) -> Iterator[str]:
    """Sorted by each part of their paths, which start from `root`. A link to a folder is not followed."""
    for name in sorted(os.listdir(root / folder)):
        path = os.path.join(folder, name)
        if os.path.isfile(whole := os.path.join(root, path)):
            yield from [] if name.startswith(".") else [path]
        elif os.path.isdir(whole) and not os.path.islink(whole) and (hidden_folders or not name.startswith(".")):
            yield from _files_below(root, path, hidden_folders)


def images_below(folder: Path) -> ImageList:
    """Every image, however deep it lies."""
    return ImageList.of(folder, filter(_is_image, _files_below(folder, "", hidden_folders=True)))


def _list_classes(root: Path) -> tuple[ImageList, Column]:
    counts, strays = Counter[str](), []

    def paths() -> Iterator[str]:
        for child in _visible(root):
            for path in _files_below(root, child) if (root / child).is_dir() else ():
                if _is_image(path):
                    counts[child] += 1
                    yield path
                else:
                    strays.append(path)
            if child not in counts:
                strays.append(child)

    images = ImageList.of(root, paths())
    if not images:
        raise InputError(
            f"{root} holds no data that dpaudit reads. It needs IDX files, CIFAR-10 batches, a saved dataset, "
            "or one folder of images for each class."
        )
    if strays:
        notices.warn("files-skipped", folder=root, names=strays)
    codes = np.repeat(np.arange(len(counts), dtype=np.int32), list(counts.values()))
    return images, Column(codes, tuple(counts)).rename(str)


def _metadata_groups(folder: Path, found: Iterable[Path], spec: DataConfig) -> dict[str, Column]:
    if spec.metadata is None:
        if spec.group:
            raise InputError("Groups of images come from a table of file names. Pass it as --metadata.")
        return {}
    if not spec.group:
        raise InputError("--metadata needs --group, to name the column that defines the groups.")
    table = read_table(spec.metadata, spec, spec.group)
    paths = list(found)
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

    def of_images(column: Column) -> Column:
        names = tuple(dict.fromkeys((*column.names, MISSING))) if unmatched else column.names
        codes = np.where(rows < 0, names.index(MISSING) if unmatched else 0, column.codes[rows])
        if isinstance(column, Groups):
            return replace(column, codes=codes, names=names, written=of_images(column.written))
        return Column(codes, names)

    return {name: of_images(group) for name, group in read_groups(table, spec).items()}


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
