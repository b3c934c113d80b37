"""Every option, declared once, and the ways to set it."""

from dpaudit.config.loading import build_settings
from dpaudit.config.options import DataOptions, Settings, SyntheticOptions

__all__ = ["DataOptions", "Settings", "SyntheticOptions", "build_settings"]
