"""Building a network from the user's own code. Only the command line can ask for this."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from dpaudit.errors import InputError, brief, suggest


def is_factory(arch: str | None) -> bool:
    """Whether --arch names the user's code, and no built-in architecture."""
    return arch is not None and (":" in arch or arch.endswith(".py"))


@contextlib.contextmanager
def users_code(*folders: str) -> Iterator[None]:
    """Let imports find these folders, and keep what the code prints out of our results."""
    before = list(sys.path)
    sys.path[:0] = [*folders, os.getcwd()]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path[:] = before


def factory_file(arch: str | None) -> str | None:
    """The file that defines a factory, if it can be found. Modules that it imports in turn are not followed."""
    where = (arch or "").rpartition(":")[0]
    if not where or where.endswith(".py"):
        return where or None
    with users_code(), contextlib.suppress(ImportError, ValueError):
        found = importlib.util.find_spec(where)
        return found.origin if found else None
    return None


def load_object(named: str, flag: str) -> Any:
    """The function, class or module instance that `file.py:name` or `module:name` stands for."""
    where, _, name = named.rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(f"{flag} {named} does not name a factory. Write it as file.py:factory or module:factory.")
    if where.endswith(".py") and not os.path.isfile(where):
        raise InputError(f"{flag} names {where}, which does not exist. Check the path.")
    try:
        with users_code(str(Path(where).resolve().parent)):
            module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {brief(error)}"
        raise InputError(f"{flag} {named} failed with {problem}. It must import cleanly.") from None
    if not callable(getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{where} defines no factory {name!r}. {suggest(name, known)}")
    return getattr(module, name)


def call_factory(arch: str) -> nn.Module:
    """Call `file.py:factory` or `module:factory` with no arguments."""
    factory = load_object(arch, "--arch")
    try:
        with users_code(str(Path(arch.rpartition(":")[0]).resolve().parent)):
            net = factory()
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {brief(error)}"
        raise InputError(f"--arch {arch} failed with {problem}. The factory must take no arguments.") from None
    if not isinstance(net, nn.Module):
        raise InputError(f"--arch {arch} returned {type(net).__name__}. It must return a torch.nn.Module.")
    return net


def _import_file(path: Path) -> ModuleType:
    name = f"_dpaudit_user_{abs(hash((path.resolve(), path.read_bytes())))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
