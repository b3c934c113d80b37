"""Putting wrappers in place of libraries' functions, and finding the user's code that calls them."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

_DPAUDIT = str(Path(__file__).parents[2])
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), _DPAUDIT + os.sep)
_HOST = os.path.dirname(__file__) + os.sep
lines: dict[str, str] = {}  # What `note` has remembered.


def patch(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `owner.name(...)` calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, patched)
    # This module is loaded before the script is contained, and torch must not be.
    if getattr(owner, "__name__", "") == "torch":  # TorchScript knows torch's functions by identity.
        owner.jit._builtins._register_builtin(patched, f"aten::{name}")


def stand_in_class(real: type) -> Any:
    """A subclass that can be patched, and takes the real class's instances for its own."""

    class Kind(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

    return Kind(real.__name__, (real,), {"__module__": real.__module__})


def after_import(module_name: str, then: Callable[[Any], None]) -> None:
    """Call `then` with this module once the script has imported it, from wherever Python finds it."""
    if module_name in sys.modules:
        then(sys.modules[module_name])
        return

    class Finder:
        def find_spec(self, wanted: str, path: Any = None, target: Any = None) -> Any:
            if wanted != module_name:
                return None
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            specs = (each.find_spec(wanted, path, target) for each in later if hasattr(each, "find_spec"))
            spec = next(filter(None, specs), None)
            if spec and hasattr(spec.loader, "exec_module"):
                patch(spec.loader, "exec_module", executed)
            return spec

    def executed(original: Any, module: ModuleType) -> None:
        original(module)
        if module.__name__ == module_name:
            then(module)

    sys.meta_path.insert(0, Finder())


def place() -> str:
    """The code that is calling a patched function now. It is the same in every replay."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_HOST):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_lasti}"


def note(what: str) -> None:
    """Remember the user's line that is running now, as where `what` happens."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            lines[what] = name(frame.f_code.co_filename, line)
            return


def is_users(filename: str) -> bool:
    """Whether this file is the user's own, and no library's."""
    return not filename.startswith(("<", *_LIBRARIES)) and "site-packages" not in filename


def name(filename: str, line: int | None) -> str:
    """Such as `train.py:41`."""
    return f"{os.path.basename(filename)}:{line}"
