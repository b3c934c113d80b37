"""The options of `predict`."""

from dpaudit.config.declaring import Options, option
from dpaudit.config.values import Names


class ScoringOptions(Options):
    """Scoring new rows"""

    allow_unusual: Names = option(
        [], "COL", "Score although this column is mostly blank, unseen or far out of range. Repeats."
    )
