"""Audit differentially private models: who paid for the privacy, and why."""

__version__ = "0.1.0"
