"""Audit differentially private models: who paid for the privacy, and why. See `dpaudit.api`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dpaudit.errors import InputError

if TYPE_CHECKING:
    from dpaudit.api import (
        attack,
        audit,
        budget,
        canary,
        compare_pretrain,
        disparity,
        exposure,
        fnr,
        load_model,
        membership,
        sweep,
        train,
        write_report,
    )

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "attack",
    "audit",
    "budget",
    "canary",
    "compare_pretrain",
    "disparity",
    "exposure",
    "fnr",
    "load_model",
    "membership",
    "sweep",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `dpaudit --help` stays quick.
    if name in __all__:
        return getattr(import_module("dpaudit.api"), name)
    raise AttributeError(f"module 'dpaudit' has no attribute {name!r}")
