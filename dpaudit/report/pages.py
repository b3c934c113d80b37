"""A result as a page or a picture, for a reader who never ran the tool."""

import base64
import io
import os
import re
import textwrap
import warnings
from datetime import UTC, datetime
from typing import Any

from dpaudit.errors import InputError
from dpaudit.files import printable
from dpaudit.report import views
from dpaudit.report.blocks import Block, Bullets, Heading, Plot, Table, Text, on_page
from dpaudit.report.views.common import handling_notes, privacy_blocks, privacy_title, report_privacy_blocks
from dpaudit.results import Result
from dpaudit.stats import rounded_up
from dpaudit.version import __version__

# Plots as PNG or SVG.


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
    blocks = on_page(views.body(result) if result.command == "audit" else views.terminal_blocks(result))
    lines = "\n".join(printable(block.text) for block in blocks if isinstance(block, Text) and block.style == "strong")

    def write(axes: Any) -> None:
        axes.axis("off")
        axes.text(0.5, 0.5, lines, ha="center", va="center", wrap=True)

    plots = [block for block in blocks if isinstance(block, Plot)]
    return render_plots(
        plots[:12] or [Plot(views.title(result), write, 1.0)], file_type, footer=" ".join(handling_notes(result))
    )


# A result as a page, in Markdown or HTML, for a reader who never ran the tool.


_GUIDE = (
    "A smaller ε means stronger privacy: it bounds how much any one training record can change what is released. "
    "A CI is a 95% interval, and a point of a share is one percentage point."
)
# What dpaudit itself quotes, and any bare flag. Other backticks are the user's own text.
_CODE = re.compile(
    r"`((?:--[a-z]|(?:dpaudit|audit|pip) |[a-z_]+[:=(]|(?:classes|categories|ranges)(?=`))[^`]*)`"
    r"|(?<![\w-])(--[a-z][a-z-]*[a-z])"
)


def report_date() -> str:
    """Today, or the day that SOURCE_DATE_EPOCH names, so that a build can be repeated."""
    fixed = os.environ.get("SOURCE_DATE_EPOCH")
    try:
        return (datetime.fromtimestamp(int(fixed), UTC) if fixed else datetime.now(UTC)).date().isoformat()
    except (ValueError, OverflowError, OSError):
        raise InputError(f"SOURCE_DATE_EPOCH is {fixed!r}. It must be a whole number of seconds.") from None


def _judged(result: Result) -> str:
    """What the page is about, in a line."""
    setup, signature = result.setup, f"Made by dpaudit {__version__} on {report_date()}."
    names_rows = "test data" in setup and result.command != "fnr"  # A noisy report names only its model.
    if not (names_rows or (result.report_privacy and "model" in setup)):
        return signature
    epsilon = result.privacy.epsilon
    privacy = "" if epsilon is None else f" at ε = {rounded_up(epsilon)}"
    release = f" Its release has the SHA-256 {setup['release SHA-256']}." if "release SHA-256" in setup else ""
    rows = f" Judged on {setup['test rows']} test rows of {setup['test data']}." if names_rows else ""
    label = setup.get("label", "the next token" if names_rows else None)
    predicts = f", which predicts {label}" if label else ""
    return f"Model: {setup['model']}{privacy}{predicts}.{release}{rows} {signature}"


def _parts(text: str) -> list[tuple[str, bool]]:
    """The pieces of a text, each with whether it is code."""
    pieces = _CODE.split(printable(text))
    return [(piece, index % 3 > 0) for index, piece in enumerate(pieces) if piece]


def page_blocks(result: Result) -> list[Block]:
    """A page is read from the top, so the verdict and findings come first."""
    body = on_page(views.body(result))
    lead = 2 if views.leads_with_findings(result) else 0
    blocks: list[Block] = [Text(_judged(result), "quiet"), *(Text(note, "notice") for note in handling_notes(result))]
    blocks += [*views.verdict(result), *body[:lead], *views.rules(result)]
    if not views.stands_alone(result):
        blocks += privacy_blocks(result.privacy, privacy_title(result))
        blocks += [Text(_GUIDE, "quiet"), *report_privacy_blocks(result)]
    if result.warnings:
        blocks += [Heading("Warnings"), Bullets(result.warnings)]
    setup = [[key, value] for key, value in result.setup.items()]
    if not setup:
        return [*blocks, *body[lead:]]
    return [*blocks, *body[lead:], Heading("Settings"), Table(["Setting", "Value"], setup, labels=2, whole=True)]


def _escape(text: str) -> str:
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
    return re.sub(r"@(?=\w)", "@&#8203;", text)  # In a pull request, @name would notify somebody.


def _prose(text: str) -> str:
    return "".join(f"`{piece}`" if is_code else _escape(piece) for piece, is_code in _parts(text))


def render_markdown(result: Result) -> str:
    """The page without its plots."""
    parts = [f"# {views.title(result)}"]
    for block in page_blocks(result):
        if isinstance(block, Heading):
            parts.append(f"## {block.text}")
        elif isinstance(block, Text):
            parts.append(_prose(block.text) if block.style in ("plain", "quiet") else f"**{_prose(block.text)}**")
        elif isinstance(block, Bullets) and block.items:
            parts.append("\n".join(f"- {_prose(item)}" for item in block.items))
        elif isinstance(block, Table):
            parts += _markdown_table(block)
    return "\n\n".join(parts) + "\n"


def _markdown_table(table: Table) -> list[str]:
    rows, note = table.shown(30)
    lines = [[_escape(header) for header in table.headers]]
    lines.append([":--" if column < table.labels else "--:" for column in range(len(table.headers))])
    for cells, is_marked in rows:
        lines.append([_escape(cell) for cell in cells])
        if is_marked:
            lines[-1][0] += f" **({table.mark})**"
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return [text, note] if note else [text]


def render_html(result: Result) -> str:
    """The page as one file, with its plots inside it."""
    import jinja2

    def picture(plot: Plot) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(render_plots([plot], "svg", titled=False)).decode()

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dpaudit.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # Markup is ready as it is.
    )
    blocks = [(type(block).__name__, block) for block in page_blocks(result)]
    template = environment.get_template("report.html")
    return template.render(title=views.title(result), parts=_parts, blocks=blocks, picture=picture)
