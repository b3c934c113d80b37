"""A result as a page, in Markdown or HTML, for a reader who never ran the tool."""

import base64
import re

from dpaudit.report import views
from dpaudit.report.blocks import Block, Bullets, Heading, Plot, Table, Text, on_page
from dpaudit.report.pictures import render_plots
from dpaudit.report.views.common import privacy_blocks
from dpaudit.results import Result
from dpaudit.text import printable
from dpaudit.version import __version__

_GUIDE = (
    "A smaller ε means stronger privacy: it bounds how much any one training record can change what is released. "
    "Intervals (CI) are 95% intervals for the choice of test rows; training again would add some spread. "
    "A point is one percentage point."
)


def page_blocks(result: Result) -> list[Block]:
    """A page is read from the top, so the verdict and findings come first."""
    body = on_page(views.body(result))
    lead = 2 if result.command == "audit" else 0  # The findings and their heading.
    blocks = [*views.verdict(result), *body[:lead], *views.rules(result)]
    if not views.stands_alone(result):
        blocks += [*privacy_blocks(result.privacy), Text(_GUIDE, "quiet")]
    if result.warnings:
        blocks += [Heading("Warnings"), Bullets(result.warnings)]
    setup = [[key, value] for key, value in (result.setup | {"dpaudit": __version__}).items()]
    return [*blocks, *body[lead:], Heading("Settings"), Table(["Setting", "Value"], setup, labels=2)]


def _escape(text: str) -> str:
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
    return re.sub(r"@(?=\w)", "@&#8203;", text)  # In a pull request, @name would notify somebody.


def render_markdown(result: Result) -> str:
    """The page without its plots."""
    parts = [f"# {views.title(result)}"]
    for block in page_blocks(result):
        if isinstance(block, Heading):
            parts.append(f"## {block.text}")
        elif isinstance(block, Text):
            parts.append(_escape(block.text) if block.style in ("plain", "quiet") else f"**{_escape(block.text)}**")
        elif isinstance(block, Bullets) and block.items:
            parts.append("\n".join(f"- {_escape(item)}" for item in block.items))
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
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    blocks = [(type(block).__name__, block) for block in page_blocks(result)]
    template = environment.get_template("report.html")
    return template.render(title=views.title(result), setup=result.setup, blocks=blocks, picture=picture)
