"""A copy of the user's project, in which the script runs where the system allows no overlay.

Each path has its place under the copy's root, so `../data` leads where it did. What is not copied is linked.
"""

import contextlib
import os
import shutil
from collections import deque
from dataclasses import replace
from pathlib import Path

from dpaudit import notices
from dpaudit.verify.host.request import Request

_MOST_BYTES, _MOST_ENTRIES = 2**31, 20_000  # One file or folder may take a quarter of either.
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_NEVER_COPIED = (".git", ".cache", "node_modules", "site-packages")
_SYSTEM = "bin boot dev etc home lib lib64 media mnt opt proc root run sbin snap srv sys tmp usr var"  # Those in /.


def in_copy(request: Request, root: Path) -> Request:
    """Copy the script's project, the working directory and what the arguments name, and ask for a run on those."""
    copy = _Copy(root)
    script, folders = request.script, [Path(request.directory)]
    if not request.is_module:
        folders.insert(0, Path(script).resolve().parent)
        script = copy.name_for(script)
    for folder in [*folders, *map(_project_of, folders)]:
        copy.want(folder)
    args = [copy.argument_for(each) for each in request.args]
    copy.make()
    if copy.too_much:
        notices.warn("script-files-linked", path=str(copy.too_much[0]))
    return replace(request, script=script, args=args, directory=str(copy.place(request.directory)), copy=str(root))


def _project_of(folder: Path) -> Path:
    marked = (each for each in (folder, *folder.parents) if any(os.path.exists(each / m) for m in _PROJECT_MARKS))
    return next(marked, folder)


class _Copy:
    """`too_much` lists what was left out for its size."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.wanted: list[Path] = []
        self.seen = {root.parent}  # The scratch folder may lie within what is copied.
        self.folders: set[Path] = set()
        self.bytes = 0
        self.too_much: list[Path] = []

    def place(self, path: str | Path) -> Path:
        return self.root / Path(path).relative_to("/")

    def argument_for(self, argument: str) -> str:
        """The same with a path in it, alone or as in `--out=PATH`, leading into the copy."""
        flag, sign, value = ("", "", argument) if argument.startswith("/") else argument.rpartition("=")
        return flag + sign + self.name_for(value) if value.startswith(("/", "..", "~/")) else argument

    def name_for(self, name: str) -> str:
        """The path that leads to the copy of what this one names."""
        path = Path(os.path.realpath(os.path.expanduser(name)))
        if not any(os.path.exists(each) for each in (path, *path.parents[:-1])):
            return name  # It is more likely a pattern or a key than a path.
        self.want(path)
        return str(self.place(path)) + "/" * name.endswith("/") if name.startswith(("/", "~")) else name

    def want(self, path: Path) -> None:
        """It need not exist yet."""
        self._make_folder(next(each for each in (path, *path.parents) if os.path.isdir(each)))
        self.wanted.append(path)

    def make(self) -> None:
        """Level by level, so that deep folders of data use up the allowance last."""
        waiting = deque(self.wanted)
        while waiting:
            path = waiting.popleft()
            if path not in self.seen and (path in self.wanted or not _is_left_alone(path)):
                self.seen.add(path)
                with contextlib.suppress(OSError):  # What cannot be read is linked.
                    waiting += self._add_one(path)
        self._link_the_rest()

    def _add_one(self, path: Path) -> list[Path]:
        """What it leads to is returned."""
        size = path.lstat().st_size
        entries = sorted(path.iterdir()) if path.is_dir() and not path.is_symlink() else []
        is_large = size > _MOST_BYTES / 4 or len(entries) > _MOST_ENTRIES / 4
        if is_large or len(self.seen) > _MOST_ENTRIES or self.bytes + size > _MOST_BYTES:
            self.too_much.append(path)
            return []
        self._make_folder(path.parent)
        if path.is_symlink():
            target = Path(os.path.realpath(path))
            self._make_folder(target.parent)
            self.place(path).symlink_to(self.place(target))
            return [target]
        if path.is_dir():
            self._make_folder(path)
            return entries
        if path.is_file():
            self.bytes += size
            shutil.copy2(path, self.place(path))
        return []

    def _make_folder(self, folder: Path) -> None:
        if folder not in self.folders:
            self.place(folder).mkdir(parents=True, exist_ok=True)
            self.folders.update([folder, *folder.parents])

    def _link_the_rest(self) -> None:
        for folder in self.folders:
            with contextlib.suppress(OSError):
                for entry in folder.iterdir():
                    if entry != self.root.parent and not os.path.lexists(self.place(entry)):
                        self.place(entry).symlink_to(entry)


def _is_left_alone(path: Path) -> bool:
    """Whether it is the system's, a tool's or a Python environment."""
    is_environment = any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS)
    is_systems = path.parent == Path("/") and path.name in _SYSTEM.split()
    is_tools = path.name in _NEVER_COPIED or (path.parent == Path.home() and path.name.startswith("."))
    return is_environment or is_systems or is_tools
