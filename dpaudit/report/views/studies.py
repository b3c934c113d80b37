"""The views of `audit`, and of the commands that compare several runs."""

from functools import partial

from dpaudit.errors import counted
from dpaudit.evaluation.slices import Slice, worst_first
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
    number,
    percent,
    signed_points,
    span,
)
from dpaudit.report.views.audits import attack_blocks, fnr_blocks, membership_blocks
from dpaudit.report.views.common import by_columns, slice_sets
from dpaudit.report.views.disparity import disparity_blocks
from dpaudit.report.views.effects import effects_blocks
from dpaudit.report.views.models import recipe_blocks
from dpaudit.stats import rounded_up
from dpaudit.studies.audit import AuditResult
from dpaudit.studies.cause import Cause, SliceCause
from dpaudit.studies.compare_pretrain import PretrainResult
from dpaudit.studies.findings import cause_in_words, measured_cause
from dpaudit.studies.remedy.result import Repair, Tested, conclusion
from dpaudit.tasks import METRICS
from dpaudit.tasks.metric import Metric, Unit


def audit_blocks(result: AuditResult) -> list[Block]:
    """The findings, and then each section that ran."""
    found: list[Block] = [Heading("Findings"), Bullets(result.findings, "strong")]
    found += disparity_blocks(result.disparity, conclude=False)
    if result.explain:
        found += explain_blocks(result.explain, conclude=False)
    if result.remedy:
        found += remedy_blocks(result.remedy, conclude=False)
    if result.fnr:
        found += fnr_blocks(result.fnr, conclude=False)
        ratios = {each.title: each.effective_fnr for each in (*result.fnr.by_class, *result.fnr.by_cell)}
        slices = result.disparity.by_cell or result.disparity.by_class
        pairs = [(ratio, each) for each in slices if (ratio := ratios.get(each.title)) and each.privacy_cost_ci]
        if pairs:
            caption = "The cost of privacy against the effective feature-to-noise ratio"
            found.append(Plot(caption, partial(drawing.cost_against_ratio, pairs), 3.4))
    if result.attack:
        found += attack_blocks(result.attack, conclude=False)
    if result.membership:
        found += membership_blocks(result.membership, conclude=False)
    if result.effects:
        found.append(PageOnly(effects_blocks(result.effects)))
    if result.skipped:
        found += [Heading("Not run"), Bullets([f"{name}: {why}" for name, why in result.skipped.items()])]
    if result.train:
        found += [Heading("Training"), *recipe_blocks(result.train)]
    return found


_ARMS = {
    "private": "Clipping and noise",
    "clipped": "Clipping, no noise",
    "stride": "Clipping, no noise, higher rate",
    "twin": "Neither (the twin)",
}


def explain_blocks(result: Cause, conclude: bool = True) -> list[Block]:
    """The arms, and each slice's split. Without `conclude`, as a section of a larger report."""
    found: list[Block]
    if result.auc and result.calibration_error:  # Accuracy says little, so it is left to the page.
        by_accuracy = explain_blocks(result.replace(auc=None), conclude=False)
        found = [
            *explain_blocks(result.auc, False),
            *explain_blocks(result.calibration_error, False),
            PageOnly(by_accuracy),
        ]
        return [*found, Text(measured_cause(result), "strong")] if conclude else found
    unit, metric = result.unit, result.in_terms_of
    arms = [
        [_ARMS[arm.name], number(arm.lr), unit.level(arm.value if result.metric else arm.quality)]
        for arm in result.arms
    ]
    found = [
        Heading("Clipping or noise" + (f", in {metric.noun}" if result.metric else "")),
        Text(
            f"The recipe was trained {result.runs} times in each of these ways. "
            f"A cost is the twins' lead in {'points' if unit.is_share else metric.noun}, "
            "and is the sum of its two parts. The intervals cover the choice of test rows and the spread between runs."
            + (
                " The costs, and the first arm and the twin, are the audited model's own."
                if result.is_of_one_model
                else ""
            )
        ),
        Table(["Arm", "Learning rate", metric.title], arms),
    ]
    sets = [entry for rows in (result.by_class, result.by_group, result.by_cell) for entry in by_columns(rows).items()]
    if result.metric or not sets:
        sets.insert(0, ("Rows", [result.overall]))
    for header, slices in sets:
        table = _split_table(header, slices, unit)
        found.append(PageOnly([table]) if slices[0].is_intersection else table)
        shown = sorted((each for each in slices if each.n), key=lambda each: -(each.privacy_cost or 0))[:16]
        if shown and (slices[0].class_name is not None or not (result.by_class or slices[0].is_intersection)):
            caption = f"The two parts of the cost, by {header.replace('Class', 'class')}".replace("by Rows", "overall")
            found.append(Plot(caption, partial(drawing.cause_bars, shown, unit), 1.0 + 0.32 * len(shown)))
    found.append(
        Text(
            "Noise forces small steps. This is what a higher learning rate wins back once the noise is gone."
            + " Share, Kept and Ratio are the factors of the effective feature-to-noise ratio." * bool(result.by_class)
        )
    )
    found += [_rate_table(header, slices, unit) for header, slices in sets if not slices[0].is_intersection]
    return [*found, Text(measured_cause(result), "strong")] if conclude else found


def _by_cost(slices: list[SliceCause]) -> list[int]:
    return sorted(range(len(slices)), key=lambda index: (not slices[index].n, -(slices[index].privacy_cost or 0)))


def _split_table(header: str, slices: list[SliceCause], unit: Unit) -> Table:
    rows = []
    for each in slices:
        rows.append([each.name or "all"])
        for name in ("privacy_cost", "due_to_clipping", "due_to_noise"):
            rows[-1] += [unit.signed(getattr(each, name)), unit.span(getattr(each, f"{name}_ci"), "..")]
    order = _by_cost(slices)
    headers = [header, "Cost", "95% CI", "Clipping", "95% CI", "Noise", "95% CI"]
    return Table(headers, rows, marked=order[0], mark="most", urgency=order)


def _rate_table(header: str, slices: list[SliceCause], unit: Unit) -> Table:
    headers = [header, "Won back", "95% CI"]
    rows = [
        [each.name or "all", unit.signed(each.recovered_by_stride), unit.span(each.recovered_by_stride_ci)]
        for each in slices
    ]
    if any(each.share is not None for each in slices):
        headers += ["Share", "Kept", "Ratio"]
        for row, each in zip(rows, slices, strict=True):
            row += [percent(each.share), decimals(each.clip_factor, 2), number(each.fnr)]
    return Table(headers, rows, urgency=_by_cost(slices))


_GOALS = {
    "worst-slice": "the worst slice",
    "cost-gap": "the gap in the cost of privacy",
    "robustness": "robustness",
    "auc": "the AUC, with honest probabilities",
}


def remedy_blocks(result: Repair, conclude: bool = True) -> list[Block]:
    """The search, and then before and after. Without `conclude`, as a section of a larger report."""
    unit = result.before.overall.headline.unit
    how = f"Each remedy had three learning rates, and was judged on {result.validation_rows:,} rows of the public data."
    if result.searched_on != "public data":
        how = "Each remedy had a short run, and was judged by noisy counts on the training rows. Both are within ε."
    allowed, meaning = f"{100 * result.max_accuracy_loss:g} points of overall accuracy", ""
    if not unit.is_share:
        meaning = ", unlike an RMSE"
        allowed = f"{100 * result.max_accuracy_loss:g}% of the amounts' spread in overall error"
    found: list[Block] = [
        Heading("Remedies tried"),
        Text(f"The goal is {_GOALS[result.goal]}{'' if result.goal == 'auc' else f', for at most {allowed}'}. {how}"),
    ]
    if result.cause:
        found.append(Text(f"On those rows, from one run of each kind: {cause_in_words(result.cause, unit)}"))
    rows = [
        [
            each.name,
            each.status if unit.is_share else each.status.replace(" accuracy", ""),
            number(each.lr_factor),
            unit.bare(each.score),
            unit.level(each.overall_score if each.accuracy is None else each.accuracy),
        ]
        for each in result.candidates
    ]
    found += [
        Table(
            [
                "Remedy",
                "Outcome",
                "Rate ×",
                "Score",
                "Accuracy" if unit.is_share and result.goal != "auc" else "Overall",
            ],
            rows,
            labels=2,
            whole=True,
        ),
        Text(f"A higher score is better{meaning}. Short runs score lower than the final one will.", "quiet"),
        Bullets([f"{each.name}: {each.reason}" for each in result.candidates if each.reason], "quiet"),
        Heading("Before and after, on the test rows"),
        _summary(result),
    ]
    for (header, before), (_, after) in zip(slice_sets(result.before), slice_sets(result.after), strict=True):
        if result.chosen and result.goal != "auc" and not before[0].is_intersection:
            found += _slice_blocks(header, before, after)
    found.append(
        Text(
            f"The {counted(result.private_runs, 'private run')} on these rows cost in all ε = "
            f"{rounded_up(result.composed_epsilon)} at δ = {result.composed_delta:.3g}. That leaves out the "
            "figures on this page, which no ε covers."
        )
    )
    if files := [path for path in (result.checkpoint, result.config, result.release) if path]:
        found.append(Text(f"Saved {' and '.join(files)}."))
    return [*found, Text(conclusion(result), "strong")] if conclude else found


def _cells(each: Slice | None, metric: Metric | None = None) -> list[str]:
    if each is None:
        return ["–", "–"]
    row = each.estimate(metric)
    return [row.metric.unit.level(row.value), row.metric.unit.span(row.ci, row.metric.unit.dash)]


def _summary(result: Repair) -> Table:
    both: tuple[Tested, Tested] = (result.before, result.after)
    rows = [
        ["Overall", *(cell for each in both for cell in _cells(each.overall))],
        ["Worst slice", *(cell for each in both for cell in _cells(each.worst))],
    ]
    if result.goal == "auc":
        rows = [
            [METRICS[name].title, *(cell for each in both for cell in _cells(each.overall, METRICS[name]))]
            for name in ("auc", "calibration_error")
        ]
    if result.goal == "robustness":
        rows.append([f"Under attack at {result.radius:.3g}", *(cell for each in both for cell in _cells(each.robust))])
    if result.goal == "cost-gap":
        rows.append(
            ["Cost gap", *(cell for each in both for cell in (each.overall.headline.unit.bare(each.cost_gap), ""))]
        )
    rows.append(["ε", *(cell for each in both for cell in (rounded_up(each.privacy.epsilon or 0), ""))])
    return Table(["Figure", "Before", "95% CI", "After", "95% CI"], rows)


def _slice_blocks(header: str, before: list[Slice], after: list[Slice]) -> list[Block]:
    pairs = list(zip(before, after, strict=True))
    rows = [[old.name, f"{old.n:,}", *_cells(old), *_cells(new)] for old, new in pairs]
    order = worst_first(before)
    shown = [pairs[index] for index in order[:24] if before[index].n]
    caption = f"{before[0].headline.title} by {header.replace('Class', 'class')}, before and after"
    return [
        Table([header, "n", "Before", "95% CI", "After", "95% CI"], rows, urgency=order),
        Plot(caption, partial(drawing.before_and_after, shown), 0.9 + 0.3 * len(shown)),
    ]


def compare_pretrain_blocks(result: PretrainResult) -> list[Block]:
    """Both arms at each shift, and a conclusion."""
    rows = [
        [
            f"{each.shift:g}",
            each.verdict,
            percent(each.scratch.accuracy),
            percent(each.pretrained.accuracy),
            signed_points(each.difference),
            span(each.ci),
        ]
        for each in result.results
    ]
    details = [
        [
            f"{each.shift:g}",
            *(
                percent(arm.accuracy if arm else None)
                for arm in (each.scratch_worst, each.pretrained_worst, each.scratch_robust, each.pretrained_robust)
            ),
        ]
        for each in result.results
    ]
    worst = min(range(len(rows)), key=lambda i: result.results[i].difference) if len(rows) > 1 else None
    return [
        Heading("Public pre-training against training from scratch"),
        Text(
            f"Both arms have the same ε, and each figure is the mean of {result.seeds} runs. "
            f"The shift is {result.shift_kind}. At every shift the learning rate is {result.scratch_lr:g} "
            f"from scratch and {result.pretrained_lr:g} pre-trained."
        ),
        Table(["Shift", "Verdict", "Scratch", "Pre-trained", "Gain", "95% CI"], rows, labels=2, marked=worst),
        Plot("Accuracy against the shift of the public data", partial(drawing.pretrain_curves, result.results)),
        Text(f"The worst slice, and accuracy under attack ({result.norm} radius {result.radius:.3g}):"),
        Table(["Shift", "Worst: scratch", "pre-trained", "Robust: scratch", "pre-trained"], details),
        Text(_conclusion(result), "strong"),
    ]


def _conclusion(result: PretrainResult) -> str:
    helps = any(each.verdict == "helps" for each in result.results)
    if helps and result.stops_helping_at is None and result.hurts_from is None:
        if len(result.results) == 1:
            return "Pre-training helps."
        return f"Pre-training helps up to a shift of {result.results[-1].shift:g}, the largest tried."
    parts = []
    if helps:
        parts.append(f"helps at a shift of {next(each.shift for each in result.results if each.verdict == 'helps'):g}")
    if result.stops_helping_at is not None and result.stops_helping_at != result.hurts_from:
        parts.append(f"stops clearly helping at {result.stops_helping_at:g}")
    if result.hurts_from is not None:
        parts.append(f"hurts at {result.hurts_from:g}")
    if not parts:
        return "Pre-training makes no clear difference. More --seeds would narrow the intervals."
    return f"Pre-training {' and '.join(parts)}."
