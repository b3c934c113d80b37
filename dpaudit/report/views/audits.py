"""The views of the commands that ask one question of a model, a recipe or a mechanism."""

import math
from functools import partial

import numpy as np

from dpaudit.audits.attack import Robustness
from dpaudit.audits.budget import BudgetResult
from dpaudit.audits.canary import CanaryResult
from dpaudit.audits.exposure import ExposureResult
from dpaudit.audits.fnr import Advice, Fnr, Signal
from dpaudit.audits.membership import Membership
from dpaudit.audits.secret_canaries import Memorisation
from dpaudit.errors import counted
from dpaudit.evaluation.roc import RATES, Separation
from dpaudit.privacy.account import Charge
from dpaudit.report import drawing
from dpaudit.report.blocks import Block, Bullets, Heading, PageOnly, Plot, Table, Text, decimals, number, percent, span
from dpaudit.report.views.common import by_columns, slice_sets, slice_table
from dpaudit.stats import rounded_up
from dpaudit.studies.findings import capital, under_attack, what_leaks, why_weak


def attack_blocks(result: Robustness, conclude: bool = True) -> list[Block]:
    """Without `conclude`, as a section of a larger report, whose terminal form leaves out the slices."""
    last = result.results[-1]
    stages = ", ".join(f"{name} {count:,}" for name, count in last.broken_by.items())
    lead = f"At radius {last.radius:.4g}" + (f" (records newly broken by each stage: {stages}):" if stages else ":")
    details: list[Block] = [Text(lead)] if slice_sets(last) else []
    for header, slices in slice_sets(last):
        table = slice_table(header, slices, "Robust")
        details.append(PageOnly([table]) if slices[0].is_intersection else table)
    found: list[Block] = [
        Heading("Under attack"),
        _by_radius(result),
        Plot(f"{result.clean.headline.title} against the attack's radius", partial(drawing.robustness_curves, result)),
        *(details if conclude else [PageOnly(details)]),
        Text("These are the best case: a record that this attack did not harm may fall to another.", "quiet"),
    ]
    return [*found, Text(under_attack(result), "strong")] if conclude else found


def _by_radius(result: Robustness) -> Table:
    named = [("no attack", result.clean), *((f"{at.radius:.4g}", at.overall) for at in result.results)]
    metric, rows = result.clean.headline, [each.estimate() for _, each in named]
    columns = {
        f"Radius ({result.results[-1].norm})": [name for name, _ in named],
        metric.title: [metric.unit.level(row.value) for row in rows],
        "95% CI": [metric.unit.span(row.ci) for row in rows],
    }
    if "loss" in result.clean.model_fields_set:
        columns["Loss"] = [decimals(each.loss, 2) for _, each in named]
    if rows[0].baseline is not None:
        columns["Baseline"] = [metric.unit.level(row.baseline) for row in rows]
    return Table(list(columns), list(map(list, zip(*columns.values(), strict=True))))


def _separation_table(header: str, names: list[str], rows: list[Separation], mark: str) -> Table:
    cells = [
        [
            name,
            decimals(each.auc, 3),
            "–" if each.ci is None else f"{each.ci[0]:.3f}-{each.ci[1]:.3f}",
            *(percent(each.tpr_at_fpr[str(rate)]) for rate in RATES),
            span(each.tpr_ci[str(RATES[-1])], "-"),
        ]
        for name, each in zip(names, rows, strict=True)
    ]
    order = sorted(range(len(rows)), key=lambda index: -(rows[index].auc or 0))
    headers = [header, "AUC", "95% CI", *(f"At {100 * rate:g}%" for rate in RATES), "95% CI"]
    return Table(headers, cells, marked=order[0] if len(rows) > 1 else None, mark=mark, urgency=order)


def membership_blocks(result: Membership, conclude: bool = True) -> list[Block]:
    """Each attack, and the best one by slice. Without `conclude`, as a section of a larger report."""
    best = max(result.attacks, key=lambda attack: attack.auc or 0)
    found: list[Block] = [
        Heading("Membership inference"),
        Text(
            f"{best.members:,} members against as many non-members, "
            f"with {counted(result.references, 'reference model')}. "
            "An AUC of 0.5 is guessing. At 1% is the share of members found when 1% of non-members are accused; "
            "a dash means too few rows."
        ),
        _separation_table("Attack", [attack.attack for attack in result.attacks], list(result.attacks), "best"),
        Plot("True against false positives", partial(drawing.roc_curves, result.attacks), 3.8),
    ]
    for header, rows in (*by_columns(best.by_class).items(), *by_columns(best.by_group).items()):
        found.append(_separation_table(f"{header} ({best.attack})", [each.name for each in rows], rows, "worst"))
    return [*found, Text(what_leaks(result), "strong")] if conclude else found


def fnr_blocks(result: Fnr, conclude: bool = True) -> list[Block]:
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
        found.append(_signal_table(header, signals))
        shown = [each for each in signals if each.effective_fnr is not None][:24]
        if shown and conclude:
            caption = f"Effective feature-to-noise ratio by {header.replace('Class', 'class')}"
            found.append(Plot(caption, partial(drawing.ratio_bars, shown), 0.9 + 0.26 * len(shown)))
    weakest = next((each for each in (*result.by_cell, *result.by_class) if each.effective_fnr is not None), None)
    if weakest and conclude:
        if result.too_alike is not None:
            found += _forecast_blocks(result)
        cause = why_weak(weakest, result)
        text = f"{capital(weakest.title)} has the lowest effective ratio"
        found.append(
            Text(f"{text}: {cause}." if cause else f"{text}.", "plain" if result.too_alike is not None else "strong")
        )
        found.append(Bullets([_advice_text(each) for each in result.advice]))
    elif not result.sigma_n:
        found.append(Text("There is no noise without privacy, so there is no ratio. State --sigma to ask what if."))
    return found


def _forecast_blocks(result: Fnr) -> list[Block]:
    if result.too_alike:
        return [
            Text("The slices are too alike to rank by who will pay: two forecasts differ as much as they do.", "strong")
        ]
    known = [each for each in result.by_cell or result.by_class if each.forecast is not None]
    ranked = sorted(known, key=lambda each: -(each.forecast or 0))
    rows = [[each.title, str(rank), decimals(each.forecast, 3)] for rank, each in enumerate(ranked, 1)]
    return [
        Text("Who will pay, from miniatures of this run and of its twin. The order is the forecast, not the size:"),
        Table(["Slice", "Rank", "Score"], rows, marked=0, mark="most", urgency=list(range(len(rows)))),
        Text(f"{capital(ranked[0].title)} is forecast to pay the most for privacy.", "strong"),
    ]


def _advice_text(advice: Advice) -> str:
    text = (
        f"About {advice.added_records:,} more training records of {advice.title} would lift its ratio to today's "
        f"median, still within ε = {rounded_up(advice.epsilon or 0)}."
    )
    if advice.sigma_epsilon is None:
        return text
    return f"{text} So would `--sigma {advice.sigma:.3g}`, at ε = {rounded_up(advice.sigma_epsilon)}."


def _signal_table(header: str, signals: list[Signal]) -> Table:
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


def exposure_blocks(result: ExposureResult) -> list[Block]:
    """The most exposed records, and then each class and group."""
    top = [[str(each.record), each.name, number(each.mean_distance), number(each.kl)] for each in result.records]
    found: list[Block] = [
        Heading("Most exposed records"),
        Text(
            f"Leaving a record out moves the prediction for it: its mean by Distance, and all of it by KL. "
            f"{result.scored:,} records were scored under "
            f"the kernel {result.kernel}. A table's records go by line number, and others by position from 0."
        ),
        Table(["Record", "Class and groups", "Distance", "KL"], top, labels=2),
    ]
    for header, rows in (*by_columns(result.by_class).items(), *by_columns(result.by_group).items()):
        order = np.argsort([-(each.mean_distance or 0) for each in rows], kind="stable").tolist()
        cells = [
            [each.name, f"{each.n:,}", number(each.mean_distance), number(each.mean_kl), percent(each.top_share)]
            for each in rows
        ]
        found.append(Table([header, "n", "Distance", "KL", "In the top tenth"], cells, marked=order[0], urgency=order))
    if query := result.reconstruction:
        caption = f"Record {query.record}, and the query that reveals most about it. This is private data"
        if result.images:
            draw = partial(drawing.image_grid, result.images, columns=2)
        else:
            draw = partial(drawing.two_vectors, query.values, query.query)
        found.append(Plot(caption, draw))
        found.append(
            Text(
                f"The most revealing query for record {query.record} has a cosine of {query.similarity:.2f} with it, "
                f"and KL {number(query.query_kl)} against its own {number(query.record_kl)}. --report x.png shows both."
            )
        )
    worst = max((*result.by_class, *result.by_group), key=lambda each: (each.n >= 10, each.mean_distance or 0))
    return [*found, Text(f"{capital(worst.title)} is the most exposed on average.", "strong")]


def canary_blocks(result: CanaryResult) -> list[Block]:
    """The guesses, and what they do and do not show."""
    least = math.floor(100 * result.epsilon_lower_bound) / 100
    bound = f"With {result.confidence:.0%} confidence, the true ε is at least {least:g}."
    mu = math.floor(100 * (result.mu_lower_bound or 0)) / 100
    claim = rounded_up(result.privacy.epsilon or 0)
    conclusions = {
        "refuted": f"That refutes the claimed ε = {claim}.",
        "not refuted": f"That does not refute the claimed ε = {claim}. Nor does it prove it: an audit can miss a leak.",
        "no claim": "No ε was claimed, and a low bound is no evidence of privacy.",
    }
    if result.curve_refuted and result.epsilon_lower_bound <= (result.privacy.epsilon or 0):
        conclusions["refuted"] = (
            f"But the guesses beat the trade-off curve behind the claimed ε = {claim}, which refutes it."
        )
    if result.secrets and result.secrets.detected:
        conclusions["no claim"] = "The model leaks which secrets it was trained on. No ε was claimed."
    canaries = "made-up secrets" if result.secrets else f"{result.kind} canaries"
    return [
        Heading("Canary audit"),
        Text(
            f"Each of {result.canaries:,} {canaries} was included by a fair coin. "
            f"{result.right_guesses:,} of {result.guesses:,} guesses were right, in the best of "
            f"{result.strategies} ways of guessing, which is corrected for."
        ),
        *(_secret_blocks(result.secrets) if result.secrets else []),
        Text(f"As Gaussian differential privacy, μ is at least {mu:g}. That is no bound on ε."),
        Text(f"{bound} {conclusions[result.verdict]}", "strong"),
    ]


def _secret_blocks(secrets: Memorisation) -> list[Block]:
    found = secrets.detection
    detection = [
        ["AUC", decimals(found.auc, 3), "–" if found.ci is None else f"{found.ci[0]:.3f} to {found.ci[1]:.3f}"],
        ["True positives at 1% false", percent(found.tpr_at_fpr["0.01"]), span(found.tpr_ci["0.01"])],
    ]
    extraction = [
        ["Planted", f"{secrets.planted:,}", f"{secrets.planted_extracted:,}"],
        ["Not planted", f"{secrets.not_planted:,}", f"{secrets.not_planted_extracted:,}"],
    ]
    return [
        Table(["Detection", "Value", "95% CI"], detection),
        Table(["Secrets", "n", "Extracted"], extraction),
        Text(
            "An AUC of 0.5 is guessing, and a dash means too few secrets. A secret is extracted if greedy decoding "
            "from its prefix gives it; those not planted show how often that is luck. A failed attack is no evidence "
            "of privacy: another may succeed, and text that many records repeat is learnt more readily.",
            "quiet",
        ),
    ]


_COMPARED = {
    "epsilon_lower_bound": "No analysis can give less than",
    "poisson_epsilon": "As if Poisson-sampled, which does not hold",
    "one_run_epsilon": "One run",
    "composed_epsilon": "The mean number of runs, all shown",
}


_CHARGED = {"model": "a model", "study": "a study's run", "report": "a noisy report", "earlier": "an earlier stage"}


def _runs_table(runs: list[Charge]) -> Table:
    rows = []
    for run in runs:
        what = run.file or _CHARGED[run.kind]
        what += "" if run.status == "finished" else f" ({run.status})"
        own = ["none", "–"] if run.epsilon is None else [rounded_up(run.epsilon), f"{run.delta:g}"]
        rows.append([run.time.removesuffix(" UTC"), run.command, what, *own])
    return Table(["Time (UTC)", "Command", "For", "Own ε", "At δ"], rows, labels=3, whole=True)


def budget_blocks(result: BudgetResult) -> list[Block]:
    """The figures, and what they assume."""
    found: list[Block] = [Heading(f"Budget: {result.kind}"), Text(result.summary)]
    if result.runs:
        found.append(_runs_table(result.runs))
    if rows := [
        [name, f"{value:.3g}"] for field, name in _COMPARED.items() if (value := getattr(result, field)) is not None
    ]:
        found.append(Table(["For comparison", "ε"], rows))
    for series in result.series or []:
        rows = [
            [f"{point:.4g}", *(rounded_up(values[i]) for values in series.values.values())]
            for i, point in enumerate(series.points)
        ]
        found += [Text(f"{series.title}:"), Table([series.variable, *series.values], rows)]
        if len(series.points) > 1:
            found.append(Plot(series.title, partial(drawing.series_curves, series)))
    if result.refused:
        found += [
            Text("These bounds do not apply:"),
            Bullets([f"{name} {why}." for name, why in result.refused.items()]),
        ]
    if result.tradeoff:
        rows = [[f"{100 * each.fpr:g}%", f"{rounded_up(100 * each.tpr)}%"] for each in result.tradeoff]
        found += [
            Text("An attacker who tries to tell whether one record or user took part can do no better than this:"),
            Table(["False positives", "True positives, at most"], rows),
            Plot("The best possible attack", partial(drawing.tradeoff_curve, result.tradeoff), 3.6),
        ]
    return [*found, Text(f"Neighbours: {result.neighbours}. This assumes:"), Bullets(result.assumptions)]
