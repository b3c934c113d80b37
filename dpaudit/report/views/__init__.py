"""What each result says, as blocks. A command's view is the module of its name, with `TITLE` and `blocks`."""

from importlib import import_module
from types import ModuleType

from dpaudit.report.blocks import Block, Text
from dpaudit.report.views.common import VERDICTS, gate_blocks, handling_notes, privacy_blocks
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


def verdict(result: Result) -> list[Block]:
    """The verdict on its checks, if it has any, in the view's own words if it has those."""
    return [Text(getattr(_view(result), "VERDICTS", VERDICTS)[result.gate], result.gate)] if result.gate else []


def rules(result: Result) -> list[Block]:
    """The table of its checks. A view with its own verdicts shows them itself."""
    return [] if hasattr(_view(result), "VERDICTS") else gate_blocks(result)


def terminal_blocks(result: Result) -> list[Block]:
    """A terminal is read from the bottom, so the verdict comes last."""
    privacy = [] if stands_alone(result) else privacy_blocks(result.privacy)
    hidden = [Text(note, "quiet") for note in handling_notes(result)[1:]]
    return [*body(result), *hidden, *privacy, *rules(result), *verdict(result)]
