"""Names as a plot shows them: short, drawable, and still distinct."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence

from dpaudit.text import printable

_WIDTH = 28


def labels(names: Sequence[str]) -> list[str]:
    """One for each name."""
    names = [printable(name) for name in names]
    is_foreign = any(not set(map(ord, name)) <= _drawable() for name in names)
    if is_foreign and not _keeps_text():
        names = [
            "".join(each if ord(each) in _drawable() else f"\\u{ord(each):04x}" for each in name) for name in names
        ]
    shared = len(os.path.commonprefix(names)) if len(set(names)) > 1 else 0  # noqa: RUF071 (names, not paths)
    ways: list[Callable[[str], str]] = [
        _cut_end,
        _cut_middle,
        lambda name: _cut_middle("…" + name[max(0, shared - 4) :]),
    ]
    tried = [[way(name) if len(name) > _WIDTH else name for name in names] for way in ways]
    short = max(tried, key=lambda each: len(set(each)))
    # Without a font for them, the reader's browser would draw all foreign names as the same boxes.
    if (is_foreign and len(names) > 1) or max(Counter(short).values(), default=1) > max(
        Counter(names).values(), default=1
    ):
        return [f"{position}. {name}" for position, name in enumerate(short, 1)]
    # matplotlib leaves a name that begins with an underscore out of a legend.
    return [f" {name}" if name.startswith("_") else name for name in short]


def _cut_end(name: str) -> str:
    return name[: _WIDTH - 1] + "…"


def _cut_middle(name: str) -> str:
    return name if len(name) <= _WIDTH else f"{name[: _WIDTH // 2 - 1]}…{name[-_WIDTH // 2 :]}"


def _keeps_text() -> bool:
    """An SVG file holds its names as text, which the reader's own fonts draw."""
    import matplotlib

    return matplotlib.rcParams["svg.fonttype"] == "none"


@functools.cache
def _drawable() -> set[int]:
    from matplotlib import font_manager

    return set(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())
