"""The view of `fnr`."""

from functools import partial

from dpaudit.audits.fnr.result import Fnr, Signal
from dpaudit.audits.full.findings import capital, why_weak
from dpaudit.report import drawing
from dpaudit.report.blocks import Block, Heading, Plot, Table, Text, decimals, number, percent
from dpaudit.report.views.common import by_columns

TITLE = "Feature-to-noise report"


def blocks(result: Fnr, conclude: bool = True) -> list[Block]:
    """Each slice's ratio. Without `conclude`, as a section of a larger report."""
    found: list[Block] = [
        Heading("Feature-to-noise ratio"),
        Text(
            f"Each gradient coordinate gets noise σ_n = {result.sigma_n:.3g} (noise multiplier "
            f"{result.noise_multiplier:.3g}). Feature is {result.feature}. Ratio is feature / σ_n, Kept is the "
            "share of the gradient that survives clipping, and Effective is share × kept × ratio."
        ),
    ]
    for header, signals in (*by_columns(result.by_class).items(), *by_columns(result.by_cell).items()):
        found.append(_table(header, signals))
        shown = [each for each in signals if each.effective_fnr is not None][:24]
        if shown and conclude:
            caption = f"Effective feature-to-noise ratio by {header.replace('Class', 'class')}"
            found.append(Plot(caption, partial(drawing.ratio_bars, shown), 0.9 + 0.26 * len(shown)))
    weakest = next((each for each in (*result.by_cell, *result.by_class) if each.effective_fnr is not None), None)
    if weakest and conclude:
        cause = why_weak(weakest, result)
        text = f"{capital(weakest.title)} is most at risk of drowning in the noise"
        found.append(Text(f"{text}: {cause}." if cause else f"{text}.", "strong"))
        if result.advice:
            rows = [[each.name, f"{each.sigma:.3g}", f"{each.added_records:,}"] for each in result.advice]
            found.append(
                Text(
                    "Either change would lift a slice's ratio to today's median. Records are the surer cure: less "
                    "noise raises ε, and does not help a rare slice that clipping holds back."
                )
            )
            found.append(Table(["Slice", "With --sigma", "Or added records"], rows))
    elif not result.sigma_n:
        found.append(Text("There is no noise without privacy, so there is no ratio. State --sigma to ask what if."))
    return found


def _table(header: str, signals: list[Signal]) -> Table:
    rows = [
        [
            each.name,
            percent(each.share),
            number(each.feature_norm),
            number(each.fnr),
            "–" if each.ci is None else f"{number(each.ci[0])} to {number(each.ci[1])}",
            decimals(each.clip_factor, 2),
            number(each.effective_fnr),
        ]
        for each in signals
    ]
    headers = [header, "Share", "Feature", "Ratio", "95% CI", "Kept", "Effective"]
    marked = 0 if signals[0].effective_fnr is not None else None
    return Table(headers, rows, marked=marked, mark="weakest", urgency=list(range(len(rows))))
