"""What each result says, as blocks. A command's view is the module of its name, with `TITLE` and `blocks`."""

from importlib import import_module
from types import ModuleType

from dpaudit.report.blocks import Block
from dpaudit.report.views.common import gate_blocks, privacy_blocks
from dpaudit.results import Result


def _view(result: Result) -> ModuleType:
    return import_module(f"{__name__}.{result.command.replace('-', '_')}")


def title(result: Result) -> str:
    """What a page about this result is called."""
    return _view(result).TITLE


def body(result: Result) -> list[Block]:
    """The blocks that are particular to the result's command."""
    return _view(result).blocks(result)


def stands_alone(result: Result) -> bool:
    """Whether its view gives its own account of the privacy."""
    return getattr(_view(result), "STANDS_ALONE", False)


def terminal_blocks(result: Result) -> list[Block]:
    """A terminal is read from the bottom, so the verdict comes last."""
    privacy = [] if stands_alone(result) else privacy_blocks(result.privacy)
    return [*body(result), *privacy, *gate_blocks(result)]
