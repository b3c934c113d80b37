"""The view of a sweep that helps to choose ε."""

import math
from functools import partial

from dpaudit.report import drawing
from dpaudit.report.blocks import Block, Bullets, Heading, PageOnly, Plot, Table, Text
from dpaudit.studies.sweep import SweepResult
from dpaudit.studies.sweep.choice import AtEpsilon, Choice
from dpaudit.studies.sweep.grid import describe
from dpaudit.studies.sweep.points import Estimate
from dpaudit.studies.sweep.quality import Quality
from dpaudit.tasks import METRICS
from dpaudit.tasks.metric import AMOUNT, Metric, Unit

_OUTSIDE = (
    "Each ε is that of one run. These figures read the rows without noise, so no ε covers them, nor a choice that "
    "rests on them. No model is kept."
)


def mean_cell(estimate: Estimate | None, unit: Unit) -> str:
    """A mean over seeds, as in 84.6±0.3."""
    if estimate is None:
        return "–"
    margin = estimate.ci and max(abs(end - estimate.mean) for end in estimate.ci)
    return unit.bare(estimate.mean) + (
        "" if margin is None else f"±{unit.bare(float(f'{margin:.2g}') if unit is AMOUNT else margin)}"
    )


def choice_blocks(result: SweepResult, choice: Choice) -> list[Block]:
    """Quality against ε, the forecast for more rows, and the conclusion."""
    metric = METRICS[choice.metric]
    conclusion = Text(choice.conclusion, "strong")
    return [
        PageOnly([Heading("In short"), conclusion]),  # A page is read from the top, and a terminal from the bottom.
        *_by_epsilon(result, choice, metric),
        *_by_rows(choice, metric),
        *_failures(result),
        Heading("Conclusion"),
        conclusion,
        Text(_OUTSIDE, "quiet"),
    ]


def _columns(rows: list[Quality], metric: Metric) -> list[tuple[str, list[str]]]:
    columns = [(metric.title, [mean_cell(each.overall, metric.unit) for each in rows])]
    if any(each.worst for each in rows):
        columns.append(("Worst slice", [mean_cell(each.worst, metric.unit) for each in rows]))
    return columns


def _table(columns: list[tuple[str, list[str]]], labels: int = 1) -> Table:
    headers, cells = zip(*columns, strict=True)
    return Table(list(headers), list(map(list, zip(*cells, strict=True))), labels=labels, whole=True)


def _found_by_attacker(at: AtEpsilon) -> str:
    """A bound, so it is rounded up."""
    return f"{math.ceil(1000 * at.odds.tpr_at_fpr['0.01']) / 10:.1f}" if at.odds else "–"


def _verdict(at: AtEpsilon) -> str:
    if at.overall is None:
        return "–"
    return "ε too high" if "max_epsilon" in (at.unmet_rules or ()) else at.verdict or "–"


def _by_epsilon(result: SweepResult, choice: Choice, metric: Metric) -> list[Block]:
    ladder, plain, unit = choice.by_epsilon, choice.without_privacy, result.privacy.unit
    names = [*(f"{each.epsilon:g}" + ("" if each.overall else " (refused)") for each in ladder), "no privacy"]
    rows: list[Quality] = [*ladder, plain]
    columns = [("ε", names), *_columns(rows, metric)]
    columns.append(("Attacker finds (%)", [*map(_found_by_attacker, ladder), "no limit"]))
    if result.checks:
        columns.append(("Policy", [*map(_verdict, ladder), ""]))
    what = f"{metric.title}{' in percent' * metric.unit.is_share}"
    how = f"as means over {result.seeds} seeds ± their 95% intervals" if result.seeds > 1 else "in one run each"
    notes = [
        f"Attacker finds: the most training {unit}s that any attack can recognise, while it wrongly names 1% of the "
        "others. Guessing finds 1%."
    ]
    if worst := list(dict.fromkeys(each.worst_slice for each in reversed(ladder) if each.worst_slice)):
        notes.append(f"Worst slice: {worst[0]}{', or at some ε another' * (len(worst) > 1)}.")
    if result.checks:
        notes.append(
            f"Policy: as the worst seed meets it. The gate's rules are those at ε = {choice.checked_epsilon:g}."
        )
    finished = [each for each in ladder if each.overall]
    epsilons = [each.epsilon for each in finished]
    return [
        Heading("Which ε"),
        Text(f"{what}, {how}."),
        _table(columns),
        Bullets(notes, "quiet"),
        Plot(f"{metric.title} against ε", partial(drawing.quality_curves, epsilons, finished, plain, "ε", metric), 3.4),
        Plot("What an attacker can find", partial(drawing.attacker_curves, epsilons, [each.odds for each in finished])),
        PageOnly(_details(ladder)),
    ]


def _details(ladder: list[AtEpsilon]) -> list[Block]:
    columns = [
        ("Worst slice", [each.worst_slice or "" for each in ladder]),
        ("Rules not met", [", ".join(each.unmet_rules or ()) for each in ladder]),
    ]
    filled = [column for column in columns if any(column[1])]
    return [_table([("ε", [f"{each.epsilon:g}" for each in ladder]), *filled], 1 + len(filled))] if filled else []


def _by_rows(choice: Choice, metric: Metric) -> list[Block]:
    heading = Heading("How much data")
    if not choice.forecasts:
        return [heading, Text("There is no forecast under --hidden-state or --personal-heads.")]
    now = next(each for each in choice.by_epsilon if each.epsilon == choice.forecast_epsilon)
    rows: list[Quality] = [now, *choice.forecasts]
    multiples = [1, *(each.times for each in choice.forecasts)]
    columns = [
        (choice.more_of.title(), ["as now", *(f"{times:g} times" for times in multiples[1:])]),
        ("Training rows", [f"{times * choice.rows:,.0f}" for times in multiples]),
        *_columns(rows, metric),
    ]
    if now.verdict:
        columns.append(("Policy", [_verdict(now), *(each.verdict or "–" for each in choice.forecasts)]))
    text = f"A forecast at ε = {choice.forecast_epsilon:g}, for more {choice.more_of} like these, test rows included."
    caveat = "The ± covers the seeds only. The forecast also shares any luck of today's test rows."
    curves = partial(drawing.quality_curves, multiples, rows, Quality(), f"Times the {choice.more_of}", metric)
    return [
        heading,
        Text(text),
        _table(columns),
        Text(caveat, "quiet"),
        Plot(f"{metric.title} against the {choice.more_of}, at ε = {choice.forecast_epsilon:g}", curves, 3.2),
    ]


def _failures(result: SweepResult) -> list[Block]:
    """Each reason once, since a small ε is refused alike on every seed."""
    where: dict[str, dict[str, None]] = {}
    for each in result.failures:
        where.setdefault(each.error, {})[describe(each.settings).replace("epsilon ", "ε = ")] = None
    reasons = [f"{'; '.join(names)}: {error}" for error, names in where.items()]
    return [Heading("Runs that were refused"), Bullets(reasons[:20])] if reasons else []
