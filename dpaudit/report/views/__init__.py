"""What each result says, as blocks. A command's view is the function of its name, such as `attack_blocks`."""

from importlib import import_module
from typing import NamedTuple

from dpaudit.report.blocks import Block, Text
from dpaudit.report.views.common import (
    VERDICTS,
    gate_blocks,
    handling_notes,
    privacy_blocks,
    privacy_title,
    report_privacy_blocks,
)
from dpaudit.results import Result

_SCRIPT_VERDICTS = {
    "pass": "NO FAULT FOUND in the steps that were watched. That does not show that the ε holds.",
    "fail": "REFUTED: the script does not do what its ε assumes, or breaks the policy.",
    "inconclusive": "INCONCLUSIVE: no fault was found, but not everything could be measured.",
}


class _View(NamedTuple):
    module: str  # It is imported only when it is needed, since most load torch.
    title: str
    stands_alone: bool = False  # It gives its own account of the privacy.
    verdicts: dict[str, str] | None = None  # Its own words for them. It then shows its checks itself.


_VIEWS = {
    "attack": _View("audits", "Robustness report"),
    "membership": _View("audits", "Membership report"),
    "fnr": _View("audits", "Feature-to-noise report"),
    "exposure": _View("audits", "Exposure report"),
    "canary": _View("audits", "Canary audit"),
    "budget": _View("audits", "Privacy budget"),
    "audit": _View("studies", "Privacy audit"),
    "explain": _View("studies", "Cause report"),
    "remedy": _View("studies", "Remedy report"),
    "compare-pretrain": _View("studies", "Pre-training report"),
    "train": _View("models", "Training report"),
    "predict": _View("models", "Predictions"),
    "export": _View("models", "Export"),
    "card": _View("models", "Privacy card", stands_alone=True),
    "scaffold": _View("models", "Scaffold", stands_alone=True),
    "disparity": _View("disparity", "Disparity report"),
    "sweep": _View("sweep", "Sweep report"),
    "verify": _View("verify", "Script check", stands_alone=True, verdicts=_SCRIPT_VERDICTS),
}


def title(result: Result) -> str:
    """What a page about this result is called."""
    return _VIEWS[result.command].title


def body(result: Result) -> list[Block]:
    """The blocks that are particular to the result's command."""
    module = import_module(f"{__name__}.{_VIEWS[result.command].module}")
    return getattr(module, f"{result.command.replace('-', '_')}_blocks")(result)


def leads_with_findings(result: Result) -> bool:
    """Whether its body opens with a heading and the answer, which a page puts before the rules and the privacy."""
    return result.command == "audit" or getattr(result, "choice", None) is not None


def stands_alone(result: Result) -> bool:
    """Whether its view gives its own account of the privacy."""
    return _VIEWS[result.command].stands_alone


def verdict(result: Result) -> list[Block]:
    """The verdict on its checks, if it has any, in the view's own words if it has those."""
    return [Text((_VIEWS[result.command].verdicts or VERDICTS)[result.gate], result.gate)] if result.gate else []


def rules(result: Result) -> list[Block]:
    """The table of its checks. A view with its own verdicts shows them itself."""
    return [] if _VIEWS[result.command].verdicts else gate_blocks(result)


def terminal_blocks(result: Result) -> list[Block]:
    """A terminal is read from the bottom, so the verdict comes last."""
    hidden, own = [Text(note, "quiet") for note in handling_notes(result)[1:]], report_privacy_blocks(result)
    if result.command == "audit":
        return [*import_module(f"{__name__}.summary").audit_summary(result), *hidden, *own, *verdict(result)]
    privacy = [] if stands_alone(result) else privacy_blocks(result.privacy, privacy_title(result))
    return [*body(result), *hidden, *privacy, *own, *rules(result), *verdict(result)]
