"""Plots as PNG or SVG."""

import io
import textwrap
import warnings
from typing import Any

from dpaudit.report import views
from dpaudit.report.blocks import Plot, Text, on_page
from dpaudit.report.views.common import handling_notes
from dpaudit.results import Result
from dpaudit.text import printable

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "svg.hashsalt": "dpaudit",
}


def render_plots(plots: list[Plot], file_type: str, titled: bool = True, footer: str = "") -> bytes:
    """The plots, one below another, as a PNG or SVG file."""
    import matplotlib
    from matplotlib.figure import Figure

    with (
        matplotlib.rc_context(_STYLE | {"svg.fonttype": "none" if file_type == "svg" else "path"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", message="Glyph")  # The tables hold any name that the font lacks.
        heights = [plot.height + 0.4 * titled for plot in plots]
        figure = Figure(figsize=(6.4 if titled else 5.6, sum(heights)), layout="constrained")
        panels = figure.subfigures(len(plots), 1, squeeze=False, height_ratios=heights)[:, 0]
        for plot, panel in zip(plots, panels, strict=True):
            plot.draw(panel.subplots())
            if titled:
                panel.suptitle(textwrap.fill(printable(plot.caption), 70), fontsize=11)
        if footer:
            figure.supxlabel(textwrap.fill(footer, 90), fontsize=8)
        picture = io.BytesIO()
        figure.savefig(picture, format=file_type, dpi=130, metadata={"Date": None} if file_type == "svg" else None)
    return picture.getvalue()


def render_picture(result: Result, file_type: str) -> bytes:
    """All of a result's plots in one picture, or its conclusion if it has none."""
    blocks = on_page(views.terminal_blocks(result))
    lines = "\n".join(printable(block.text) for block in blocks if isinstance(block, Text) and block.style == "strong")

    def write(axes: Any) -> None:
        axes.axis("off")
        axes.text(0.5, 0.5, lines, ha="center", va="center", wrap=True)

    plots = [block for block in blocks if isinstance(block, Plot)]
    return render_plots(
        plots[:12] or [Plot(views.title(result), write, 1.0)], file_type, footer=" ".join(handling_notes(result))
    )
