"""The view of `disparity`."""

from functools import partial

from dpaudit.audits.disparity import Disparity, GapSet
from dpaudit.evaluation.decisions import rates_by_threshold
from dpaudit.evaluation.gaps import Gap
from dpaudit.evaluation.slices import Estimate, Slice, worst_first
from dpaudit.report import drawing
from dpaudit.report.blocks import (
    Block,
    Bullets,
    Heading,
    PageOnly,
    Plot,
    Table,
    Text,
    decimals,
    percent,
    span,
)
from dpaudit.report.views.common import MEAN_OF_TEXTS, by_columns, overall_text, slice_sets, slice_table
from dpaudit.studies.findings import chance_covered, decision, share_of_gain, what_was_gained, who_is_hurt
from dpaudit.tasks import METRICS
from dpaudit.tasks.metric import Metric

_PLOTTED = 24
_CURVES = 6


def disparity_blocks(result: Disparity, conclude: bool = True) -> list[Block]:
    """Slices, rates and gaps. Without `conclude`, as a section of a larger report."""
    metric = result.overall.headline
    found: list[Block] = [Heading("Who is served worse"), Text(overall_text(result.overall))]
    if conclude and (decided := decision(result)):
        found.append(Text(decided))
    if result.overall.perplexity is not None:
        found.append(Text(MEAN_OF_TEXTS))
    if result.by_label:
        found.append(Text(f"That is the share of all {len(result.by_label)} labels that are right."))
    if result.baseline:
        name = "non-private twin" if result.baseline.kind == "twin" else "baseline"
        cost = "the points lost" if metric.unit.is_share else f"the rise in {metric.noun}"
        found.append(
            Text(f"The {name} reaches {metric.unit.level(result.baseline.quality)}. Cost is {cost} against it.")
        )
    found += [Text(chance_covered(result), "quiet"), *_slice_blocks(result, conclude), *_label_blocks(result)]
    conclusion = " ".join(filter(None, [who_is_hurt(result), what_was_gained(result)]))
    return [*found, Text(conclusion, "strong")] if conclude else found


def _slice_blocks(result: Disparity, shows_intersections: bool) -> list[Block]:
    found: list[Block] = []
    for header, slices in slice_sets(result):
        table = slice_table(header, slices)
        found.append(PageOnly([table]) if slices[0].is_intersection and not shows_intersections else table)
        if not slices[0].is_intersection and (shown := _plotted(slices)):
            caption = f"{result.overall.headline.title} by {header.replace('Class', 'class')}, with 95% intervals"
            found.append(Plot(caption, partial(drawing.headline_bars, shown), 0.9 + 0.26 * len(shown)))
    sections = (_gap_blocks, _rate_blocks, _decision_blocks, _threshold_plots, _figure_blocks, _tail_blocks)
    return found + [block for section in sections for block in section(result)]


def _label_blocks(result: Disparity) -> list[Block]:
    """A terminal shows each label in each group. A page also has each label's whole report."""
    labels = result.by_label or []
    if not labels:
        return []
    named = [(each.label, each.overall) for each in labels]
    found: list[Block] = [slice_table("Label", [each for _, each in named], names=[name for name, _ in named])]
    found += _figure_tables(named, "Label")
    for header in by_columns(result.single_groups):
        pairs = [(label.label, each) for label in labels for each in by_columns(label.single_groups).get(header, [])]
        names = [f"{label} × {each.name}" for label, each in pairs]
        found += [slice_table(f"Label × {header}", [each for _, each in pairs], names=names)] if pairs else []
    pages = [
        [Heading(f"The label {each.label}"), Text(who_is_hurt(each)), *_slice_blocks(each, True)] for each in labels
    ]
    return [*found, *map(PageOnly, pages)]


def _plotted(slices: list[Slice]) -> list[Slice]:
    shown = slices if len(slices) <= _PLOTTED else [slices[i] for i in worst_first(slices)[:_PLOTTED]]
    return [each for each in shown if each.quality is not None]


def _figure_blocks(result: Disparity) -> list[Block]:
    """The metrics that are no rates, and what came about against what was predicted."""
    slices = [result.overall, *(each for each in result.single_groups if each.n)]
    if result.overall.perplexity is not None:
        return _text_blocks(slices)
    is_amount = not result.overall.headline.unit.is_share
    found = _figure_tables([(each.title, each) for each in slices], "Errors" if is_amount else "Scores")
    found += _level_blocks(result)
    for header, groups in (by_columns(slices[1:]) or {"": slices}).items():
        largest = sorted((each for each in groups if each.reliability), key=lambda each: -each.n)[:_CURVES]
        by = header and f" by {header}"
        if largest and is_amount:
            caption = f"Predicted against observed{by}, in bins of the predictions: unbiased ones lie on the diagonal"
            found.append(Plot(caption, partial(drawing.predicted_against_observed, largest), 3.4))
        elif largest:
            caption = f"Reliability{by}: honest probabilities lie on the diagonal"
            found.append(Plot(caption, partial(drawing.reliability_curves, largest), 3.4))
    return found


def _text_blocks(slices: list[Slice]) -> list[Block]:
    """A language model's perplexity, and what it gained over its base."""
    named, unit = [(each.title, each) for each in slices], slices[0].headline.unit
    found: list[Block] = [
        Text("Perplexity is e to the power of the loss:"),
        _figure_table("Slice", named, [METRICS["perplexity"]], of_cost=False),
    ]
    if slices[0].perplexity_cost is not None:
        found.append(PageOnly([_figure_table("Cost", named, [METRICS["perplexity"]], of_cost=True)]))
    if slices[0].gain is None:
        return found
    rows = [
        [name, unit.bare(each.base_loss), unit.signed(each.gain), unit.span(each.gain_ci, "..")] for name, each in named
    ]
    headers = ["Slice", "Base", "Gain", "95% CI"]
    if any(share_of_gain(each) is not None for each in slices):
        headers.append("Of the baseline's")
        rows = [[*row, percent(share_of_gain(each))] for row, each in zip(rows, slices, strict=True)]
    least_first = sorted(range(len(slices)), key=lambda index: (index > 0, slices[index].gain))
    lead = Text("The base model's loss, and how much fine-tuning took off it:")
    return [*found, lead, Table(headers, rows, urgency=least_first)]


def _figure_tables(named: list[tuple[str, Slice]], header: str) -> list[Block]:
    first = named[0][1]
    metrics = [each for each in first.metrics if not each.is_rate and each is not first.headline]
    metrics = [each for each in metrics if each.needs != "positive"]
    if first.n_ci is not None:  # A noisy report does not measure them all.
        metrics = [each for each in metrics if any(own.estimate(each).ci for _, own in named)]
    if not metrics:
        return []
    lead = (
        "How good the probabilities are, in points:" if metrics[0].unit.is_share else "Bias is predicted less observed:"
    )
    found: list[Block] = [Text(lead)]
    # Amounts are wider than shares, so fewer fit a terminal.
    width = 3 if metrics[0].unit.is_share else 2
    sets = [metrics[start : start + width] for start in range(0, len(metrics), width)]
    found += [_figure_table(header, named, each, of_cost=False) for each in sets]
    if any(first.estimate(each).cost is not None for each in metrics):
        costs: list[Block] = [_figure_table("Cost", named, each, of_cost=True) for each in sets]
        found += costs if metrics[0].unit.is_share else [PageOnly(costs)]
    return found


def _level_blocks(result: Disparity) -> list[Block]:
    """Of two classes, the rarer one alone, since the commoner one's ratio is always nearer to 1."""
    slices = [each for each in (*result.by_class, *result.by_cell) if each.observed_over_expected is not None]
    if len(result.by_class) == 2:
        rarer = min(result.by_class, key=lambda each: each.n).class_name
        slices = [each for each in slices if each.class_name == rarer]
    elif len(result.by_class) > 2:
        slices = [each for each in slices if not each.group or each.class_name == result.positive_class]
    if not slices:
        return []
    ratios = [each.observed_over_expected or 0 for each in slices]
    rows = [
        [
            each.title,
            f"{each.n:,}",
            decimals(ratio, 2),
            " to ".join(decimals(end, 2) for end in each.observed_over_expected_ci or ()),
        ]
        for each, ratio in zip(slices, ratios, strict=True)
    ]
    furthest = sorted(range(len(rows)), key=lambda index: -abs(ratios[index] - 1))
    return [
        Text("The cases observed, over those that the probabilities expect. Above 1, the model expects too few:"),
        Table(["Level", "Observed", "Over expected", "95% CI"], rows, urgency=furthest),
    ]


def _figure_table(header: str, named: list[tuple[str, Slice]], metrics: list[Metric], of_cost: bool) -> Table:
    def cells(row: Estimate) -> list[str]:
        unit = row.metric.unit
        if of_cost:
            return [unit.signed(row.cost), unit.span(row.cost_ci, "..")]
        return [unit.bare(row.value), unit.span(row.ci, unit.dash)]

    rows = [[name, *(cell for metric in metrics for cell in cells(each.estimate(metric)))] for name, each in named]
    return Table([header, *(title for metric in metrics for title in (metric.heading or metric.title, "95% CI"))], rows)


def _named(kind: str, gaps: GapSet) -> list[tuple[str, Gap]]:
    named = [("class", gaps.by_class)] if gaps.by_class else []
    named += gaps.group.items()
    named += [(" × ".join(gaps.group), gaps.intersection)] if gaps.intersection else []
    return [(f"{kind} by {name}", gap) for name, gap in named]


def _gap_blocks(result: Disparity) -> list[Block]:
    metric = result.overall.headline
    gaps = _named(metric.title, result.gaps)
    gaps += _named("Cost", result.gaps.privacy_cost) if result.gaps.privacy_cost else []
    rows = [
        [name, gap.worst if gap.worst and gap.value else "–", metric.unit.bare(gap.value), metric.unit.span(gap.ci)]
        for name, gap in gaps
    ]
    notes = [f"{name}: {gap.reason}." for name, gap in gaps if gap.reason]
    headers = ["Gap", "Worst", "Points" if metric.unit.is_share else "Size", "95% CI"]
    return [Table(headers, rows, labels=2), Bullets(notes, "quiet")] if rows else []


def _tail_blocks(result: Disparity) -> list[Block]:
    found: list[Block] = []
    if result.by_typicality:
        found.append(Text("By distance from the class's mean: the nearest half, the next 40% and the furthest 10%."))
        found.append(slice_table("Typicality", result.by_typicality))
    if result.by_class_typicality:
        found.append(PageOnly([slice_table("Class × typicality", result.by_class_typicality)]))
    if result.images:
        caption = "Test images that only the baseline gets right, least typical first. These are private data"
        found.append(Plot(caption, partial(drawing.image_grid, result.images), 1.2 * -(-len(result.images) // 6)))
    if users := result.by_user:
        noun, level = result.overall.headline.noun, result.overall.headline.unit.level
        text = (
            f"Across {users.users:,} users with about {users.median_rows:g} test rows each, {noun} has a mean of "
            f"{level(users.mean)} and a median of {level(users.median)}. "
            f"The worst tenth average {level(users.worst_decile)}"
        )
        if result.baseline:
            text += f" ({level(users.baseline_worst_decile)} for the baseline)"
        found.append(Text(f"{text}."))
    return found


_RATES = {"selection_rate": "Selected", "true_positive_rate": "True pos.", "false_positive_rate": "False pos."}


def _rate_blocks(result: Disparity) -> list[Block]:
    """A table for each rate and column, then the gaps. Which way is better depends on the outcome: none is worst."""
    groups = [each for each in result.by_group if each.selection_rate is not None]
    if not groups:
        return []
    found: list[Block] = [
        Text(
            f"How often {result.positive_class!r} is predicted, among all rows, those that are positive and those that "
            "are not. Base is the share that truly is positive, and Ratio is to the highest rate."
            + (" If the other outcome is the favourable one, pass it to --positive." if result.positive_assumed else "")
        )
    ]
    for header, slices in by_columns(groups).items():
        # Or else the highest rate may be a hidden one. Noisy counts never add up.
        is_whole = sum(each.n for each in slices) == result.overall.n or result.overall.n_ci is not None
        tables: list[Block] = [_rate_table(header, slices, name, is_whole) for name in _RATES]
        found += [PageOnly(tables)] if slices[0].is_intersection else tables
    return found + _rate_gap_blocks(result)


def _decision_blocks(result: Disparity) -> list[Block]:
    """Precision and lift, and how the rates would move with the threshold."""
    metrics = [each for each in result.overall.metrics if each.needs == "positive" and not each.is_rate]
    named = [(each.title, each) for each in (result.overall, *result.single_groups) if each.n]
    if all(each.precision is None for _, each in named):
        return []
    lead = Text(
        f"Of the rows predicted {result.positive_class!r}, precision is the share that are. Lift is how many times "
        "the slice's own base rate that is:"
    )
    found: list[Block] = [lead, _figure_table("Decisions", named, metrics, of_cost=False)]
    if result.threshold is None and result.top_share is None:
        found = [PageOnly(found)]
    if result.overall.precision_cost is not None:
        found.append(PageOnly([_figure_table("Cost", named, metrics, of_cost=True)]))
    return found


def _threshold_plots(result: Disparity) -> list[Block]:
    table = result.table
    # Under --min-cell there are no reliability bins, and a curve's steps would show single rows too.
    if table is None or result.positive_class is None or not result.overall.reliability:
        return []
    found: list[Block] = []
    for header, curves in rates_by_threshold(table, table.classes.index(result.positive_class), _CURVES).items():
        caption = f"How the rates{header and f' by {header}'} move with the threshold"
        found.append(Plot(caption, partial(drawing.threshold_curves, curves, result.threshold), 4.4))
    return found


def _rows_counted(each: Slice, name: str) -> int:
    positives = round(each.n * (each.base_rate or 0))
    return {"selection_rate": each.n, "true_positive_rate": positives}.get(name, each.n - positives)


def _rate_table(header: str, slices: list[Slice], name: str, is_whole: bool) -> Table:
    highest = max(getattr(each, name) or 0 for each in slices) if is_whole else None
    headers = [header, "n", "Base", _RATES[name], "95% CI", "Ratio"]
    rows = []
    for each in slices:
        rate = getattr(each, name)
        figures = [percent(each.base_rate), percent(rate), span(getattr(each, f"{name}_ci"), "-")]
        rows.append(
            [
                each.name,
                f"{_rows_counted(each, name):,}",
                *figures,
                decimals(rate / highest if highest and rate is not None else None, 2),
            ]
        )
    if any(each.baseline_accuracy is not None for each in slices):
        headers.append("Baseline")
        for row, each in zip(rows, slices, strict=True):
            row.append(percent(getattr(each, f"baseline_{name}")))
    return Table(headers, rows)


def _rate_gap_blocks(result: Disparity) -> list[Block]:
    gaps = result.gaps
    kinds: dict[str, dict[str, Gap] | None] = {
        "Selection gap": gaps.demographic_parity,
        "Selection ratio": gaps.demographic_parity_ratio,
        "Equalised odds gap": gaps.equalized_odds,
        "True-positive ratio": gaps.equal_opportunity_ratio,
    }
    named = [
        (f"{kind} by {column}", gap) for kind, by_column in kinds.items() for column, gap in (by_column or {}).items()
    ]
    rows = [
        [
            name,
            "–" if gap.worst is None else " and ".join(sorted([gap.worst, gap.best or ""])),
            percent(gap.value),
            span(gap.ci),
        ]
        for name, gap in named
    ]
    notes = [f"{name}: {gap.reason}." for name, gap in named if gap.reason]
    return [Table(["Widest", "Between", "Size", "95% CI"], rows, labels=2), Bullets(notes, "quiet")] if rows else []
