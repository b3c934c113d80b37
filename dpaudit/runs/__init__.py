"""Executing many independent runs, and keeping the finished ones."""
