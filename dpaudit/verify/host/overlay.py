"""A private view of the whole file system, in which every path is as it was and every write goes to a scratch folder.

Linux's overlays copy a file only when it is written to. They are mounted in a namespace of this process's own, so
nobody else sees them, and they go when its last descendant ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import pathlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from .patching import patch

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000  # From linux/sched.h.
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 1 << 12, 1 << 14, 1 << 18  # From linux/mount.h.
_KEPT_FLAGS = os.ST_NOSUID | getattr(os, "ST_NODEV", 0) | getattr(os, "ST_NOEXEC", 0)
_SHARED = ("/proc", "/sys", "/dev", "/run")  # Devices and sockets do not work through an overlay.
_COVERED = ("/", "/dev/shm", "/run/media", "/var/tmp")
_LARGEST_COPY = 2**26  # In bytes.


def enter(scratch: Path, named: list[str]) -> None:
    """From now on, only what is written in `scratch` reaches the disk. An OSError says that the system forbids it.

    `named` are paths near which the script is likely to write.
    """
    os.setxattr(scratch, "user.dpaudit", b"")  # An overlay marks a folder that was removed and made again so.
    directory, scratch = os.getcwd(), scratch.resolve()
    # An overlay cannot copy a folder whose user or group the namespace does not know, but it can begin at one.
    written = (directory, tempfile.gettempdir())
    foreign = map(_last_foreign_above, [*written, os.path.expanduser("~"), *named])
    starts = sorted({*_COVERED, *(each for each in foreign if not each.startswith(_SHARED))})
    _unshare()
    view = _View(scratch / "layers")
    for path in filter(os.path.isdir, starts):
        view.cover(os.path.realpath(path))
    for path in written:
        if os.access(path, os.W_OK):
            os.rmdir(tempfile.mkdtemp(dir=view.root + os.path.realpath(path)))
    _mount(str(scratch), view.root + str(scratch), _BIND)
    os.chroot(view.root)
    os.chdir(directory)
    for owner in (os, getattr(pathlib, "_normal_accessor", None)):  # Before Python 3.11, pathlib has its own names.
        for name in ("rename", "replace") if owner else ():
            patch(owner, name, _move)


def _last_foreign_above(path: str) -> str:
    """The nearest folder above it that is someone else's. To root, none is."""
    for folder in Path(os.path.realpath(path)).parents if os.geteuid() else ():
        with contextlib.suppress(OSError):
            if (folder.stat().st_uid, folder.stat().st_gid) != (os.geteuid(), os.getegid()):
                return str(folder)
    return "/"


def _unshare() -> None:
    """Root may mount as it is. Anyone else may in a user namespace, where they stay who they are."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _call("unshare", _NEW_MOUNTS | _NEW_USER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", _RECURSIVE | _PRIVATE)  # Or new mounts would spread to the system's own namespace.


class _View:
    """The file system again under `root`. What the script writes is kept in `layers`."""

    def __init__(self, layers: Path) -> None:
        self.layers, self.root = layers, str(layers / "root")
        os.makedirs(self.root)
        points = [line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
        self.mounts = [os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), p)) for p in points]

    def cover(self, folder: str) -> None:
        """An overlay shows one mount only, so a folder with others beneath it is put together from its entries."""
        if folder in _SHARED:
            _mount(folder, self.root + folder, _BIND | _RECURSIVE)
            return
        layer = tempfile.mkdtemp(dir=self.layers)
        shutil.copymode(folder, layer)
        os.chmod(layer, os.stat(layer).st_mode | 0o700)
        if not any(each != folder and each.startswith(os.path.join(folder, "")) for each in self.mounts):
            self._overlay(folder, layer)
            return
        _mount(layer, self.root + folder, _BIND)
        for entry in os.scandir(folder):
            with contextlib.suppress(OSError):  # What cannot be reached is left out, and so is safe.
                self._add(entry)

    def _add(self, entry: os.DirEntry[str]) -> None:
        target = self.root + entry.path
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), target)
        elif entry.is_dir():
            os.mkdir(target)
            self.cover(entry.path)
        elif entry.is_file() and entry.stat().st_size <= _LARGEST_COPY:
            shutil.copy2(entry.path, target)
        else:
            Path(target).touch()
            self._show_read_only(entry.path)

    def _overlay(self, folder: str, layer: str) -> None:
        places = {"lowerdir": folder, "upperdir": layer, "workdir": tempfile.mkdtemp(dir=self.layers)}
        options = [name + "=" + re.sub(r"([\\,:])", r"\\\1", path) for name, path in places.items()]
        for rights in ("redirect_dir=on", "userxattr"):  # For root, and for anyone.
            with contextlib.suppress(OSError):
                _mount("overlay", self.root + folder, 0, ",".join([*options, rights]))
                return
        self._show_read_only(folder)  # Some file systems, such as FAT, take no overlay.

    def _show_read_only(self, path: str) -> None:
        flags = _REMOUNT | _BIND | _READ_ONLY | os.statvfs(path).f_flag & _KEPT_FLAGS
        _mount(path, self.root + path, _BIND)
        try:
            _mount("none", self.root + path, flags)
        except OSError:
            _call("umount", os.fsencode(self.root + path))
            raise


def _move(original: Any, source: Any, target: Any, **keywords: Any) -> None:
    """A rename from one overlay to another is refused, and so is that of an earlier folder unless by root."""
    try:
        original(source, target, **keywords)
    except OSError as error:
        if error.errno != errno.EXDEV or keywords:
            raise
        if os.path.isdir(source) and not os.path.islink(source):
            if os.path.lexists(target):
                os.rmdir(target)
            shutil.copytree(source, target, symlinks=True)
            shutil.rmtree(source)
        else:
            if os.path.lexists(target):
                os.remove(target)
            shutil.copy2(source, target, follow_symlinks=False)
            os.remove(source)


def _mount(source: str, target: str, flags: int, options: str = "") -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), b"overlay", ctypes.c_ulong(flags), os.fsencode(options))


def _call(function: str, *arguments: Any) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
