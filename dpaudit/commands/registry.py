"""The one list of commands: the `COMMAND` of each module in `entries`."""

import pkgutil
from importlib import import_module

from dpaudit.commands import entries
from dpaudit.commands.command import Command

_FOUND = [import_module(f"{entries.__name__}.{each.name}").COMMAND for each in pkgutil.iter_modules(entries.__path__)]
COMMANDS: dict[str, Command] = {command.name: command for command in sorted(_FOUND, key=lambda each: each.position)}
