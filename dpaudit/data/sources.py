"""Choosing the reader for a source."""

from pathlib import Path

from dpaudit.data.arrays import read_npz
from dpaudit.data.builtin import BUILTIN
from dpaudit.data.cifar import find_batches, read_cifar
from dpaudit.data.dataset import Layout, Source
from dpaudit.data.idx import find_idx, read_idx
from dpaudit.data.image_folder import read_image_folder
from dpaudit.data.kinds import kind_of
from dpaudit.data.spec import DataSpec
from dpaudit.data.table_source import read_table_source
from dpaudit.errors import InputError, suggest

# Tried in order. Anything else is a folder of images, or a table.
READERS = (
    (lambda path: path.suffix.lower() == ".npz", read_npz),
    (lambda path: path.is_dir() and find_idx(path), read_idx),
    (lambda path: path.is_dir() and find_batches(path), read_cifar),
)
_ARCHIVES = (".tar", ".tar.gz", ".tgz")


def is_builtin(name: str) -> bool:
    """A folder that bears a built-in name wins, so that local files are never passed over for a download."""
    return name in BUILTIN and (name in ("synthetic", "digits") or not Path(name).is_dir())


def is_table(name: str) -> bool:
    """Whether this names a file that is read as a table."""
    path = Path(name)
    return not is_builtin(name) and path.is_file() and not any(applies(path) for applies, _ in READERS)


def read_source(name: str, spec: DataSpec, layout: Layout | None = None) -> Source:
    """The built-in data set, file or folder called `name`. A folder's images are fitted to `layout`."""
    source = BUILTIN[name](spec) if is_builtin(name) else _read_path(name, spec, layout)
    if not kind_of(source).has_columns:
        _refuse_column_options(name, source, spec)
    return source


def _refuse_column_options(name: str, source: Source, spec: DataSpec) -> None:
    if unknown := [group for group in spec.group if group not in source.main.groups]:
        raise InputError(f"{name} has no group {unknown[0]!r}. Groups come from tables, .npz files or --metadata.")
    if spec.text:
        raise InputError(f"--text names a column of a table, and {name} is not one. Leave it out.")
    if spec.drop or spec.categorical:
        raise InputError(f"--drop and --categorical apply to tables, and {name} is not one. Leave them out.")
    if spec.label and is_builtin(name):
        raise InputError(f"--label applies to tables, and the data is {name}. Name your table with --data.")


def _read_path(name: str, spec: DataSpec, layout: Layout | None) -> Source:
    path = Path(name)
    if name != "-" and not path.exists():
        hint = suggest(name, BUILTIN) if path.name == name and not path.suffix else "Check the path."
        raise InputError(f"The data {name!r} is neither a file, a folder nor a built-in name. {hint}")
    if name.lower().endswith(_ARCHIVES):
        raise InputError(f"{name} is an archive. Unpack it, and pass what it holds.")
    try:
        for applies, read in READERS:
            if applies(path):
                return read(path, spec)
        if path.is_dir():
            shape = layout.shape if layout and kind_of(layout).is_picture else None
            return read_image_folder(path, spec, shape)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or name}: {error.strerror}. Check its permissions.") from None
    return read_table_source(name, spec)
