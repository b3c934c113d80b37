"""Audit differentially private models: who paid for the privacy, and why. `dpaudit.api` explains the functions."""

from dpaudit import api
from dpaudit.api import *  # noqa: F403
from dpaudit.version import __version__ as __version__

__all__ = []
__all__ += api.__all__
