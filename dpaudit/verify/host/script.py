"""Starting a script or a module the way that Python itself does."""

from __future__ import annotations

import builtins
import importlib
import os
import runpy
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Collection


class Script:
    """As `python NAME ARGS`."""

    def __init__(self, name: str, args: list[str]) -> None:
        self.name, self.args = name, args
        self.path = os.path.abspath(name)
        self.main = ModuleType("__main__")
        vars(self.main).update(__builtins__=builtins, __annotations__={})

    @property
    def folder(self) -> str:
        """Where its imports look first."""
        return os.path.dirname(os.path.realpath(self.path))

    @property
    def source(self) -> str:
        """Its own code."""
        return Path(self.path).read_text(encoding="utf-8", errors="replace")

    def import_torch(self) -> ModuleType:
        """The host must share torch and NumPy with the script, so any that lie beside the script come first."""
        path = list(sys.path)
        if any(_file_of(name, self.folder) for name in ("torch", "numpy")):
            sys.path.insert(0, self.folder)
        torch = importlib.import_module("torch")
        sys.path[:] = path
        return torch

    def prepare(self, at_startup: Collection[str]) -> None:
        """Give it its arguments and its imports, once the host has made its own."""
        sys.argv = [self.name, *self.args]
        sys.modules["__main__"] = self.main
        if getattr(sys.flags, "safe_path", False):
            return
        sys.path.insert(0, self.folder)
        # A module that only the host has loaded must not take the place of the script's own of that name.
        loaded = {name for name in sys.modules if "." not in name and name not in at_startup} - {"__main__"}
        own = {name: file for name in loaded if (file := _file_of(name, self.folder))}
        hidden = {name for name, file in own.items() if file != getattr(sys.modules[name], "__file__", None)}
        for name in list(sys.modules):
            if name.partition(".")[0] in hidden:
                del sys.modules[name]

    def run(self) -> None:
        """Run it to its end."""
        loader = SourceFileLoader("__main__", self.path)
        vars(self.main).update(__file__=self.path, __loader__=loader, __cached__=None)
        exec(loader.source_to_code(loader.get_data(self.path), self.path), vars(self.main))


class Module(Script):
    """As `python -m NAME ARGS`."""

    @property
    def folder(self) -> str:
        return os.getcwd()

    @property
    def source(self) -> str:
        # Asking importlib would run the module's packages before they are watched.
        stems = [os.path.join(folder, *self.name.split(".")) for folder in sys.path]
        files = [stem + ending for stem in stems for ending in ("/__main__.py", ".py") if os.path.isfile(stem + ending)]
        return Path(files[0]).read_text(encoding="utf-8", errors="replace") if files else ""

    def run(self) -> None:
        runpy._run_module_as_main(self.name)  # type: ignore[attr-defined]  # What Python calls for -m.


def _file_of(name: str, folder: str) -> str | None:
    """That of a module in this folder. A plain folder is none, since Python prefers any installed module to it."""
    spec = PathFinder.find_spec(name, [folder])
    return spec.origin if spec and spec.has_location else None
