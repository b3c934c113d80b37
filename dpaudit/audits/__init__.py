"""Questions about one model or recipe, a folder each. A folder's `result.py` needs no torch."""
