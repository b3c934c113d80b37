"""The view of `attack`."""

from functools import partial

from dpaudit.audits.findings import under_attack
from dpaudit.audits.robustness import Robustness
from dpaudit.report import drawing
from dpaudit.report.blocks import Block, Heading, PageOnly, Plot, Table, Text, percent, span
from dpaudit.report.views.common import slice_sets, slice_table

TITLE = "Robustness report"


def blocks(result: Robustness, conclude: bool = True) -> list[Block]:
    last = result.results[-1]
    has_baseline = result.clean.baseline_accuracy is not None
    rows = [
        [
            name,
            percent(each.accuracy),
            span(each.ci),
            "–" if each.loss is None else f"{each.loss:.2f}",
            *[percent(each.baseline_accuracy)] * has_baseline,
        ]
        for name, each in [
            ("no attack", result.clean),
            *((f"{at.radius:.4g}", at.overall) for at in result.results),
        ]
    ]
    stages = ", ".join(f"{name} {count:,}" for name, count in last.broken_by.items())
    found: list[Block] = [
        Heading("Under attack"),
        Table([f"Radius ({last.norm})", "Accuracy", "95% CI", "Loss", *["Baseline"] * has_baseline], rows),
        Plot("Accuracy against the attack's radius", partial(drawing.robustness_curves, result)),
        Text(f"At radius {last.radius:.4g}" + (f" (records newly broken by each stage: {stages}):" if stages else ":")),
    ]
    for header, slices in slice_sets(last):
        table = slice_table(header, slices, "Robust")
        is_detail = len(slices[0].group or ()) > 1 or not conclude
        found.append(PageOnly([table]) if is_detail else table)
    if not conclude:
        found[3] = PageOnly([found[3]])
    found.append(Text("These are upper bounds: a record that this attack did not break may fall to another.", "quiet"))
    return [*found, Text(under_attack(result), "strong")] if conclude else found
