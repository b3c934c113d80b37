"""Blocks that many results share."""

from collections.abc import Sequence

from dpaudit.errors import counted, listing
from dpaudit.evaluation.slices import Breakdown, Keyed, Slice, worst_first
from dpaudit.privacy.statement import Privacy, StagePrivacy, Total
from dpaudit.report.blocks import (
    Block,
    Bullets,
    Heading,
    Table,
    Text,
    decimals,
    number,
)
from dpaudit.results import Check, Result
from dpaudit.stats import rounded_up
from dpaudit.tasks.metric import AMOUNT, FRACTION

MEAN_OF_TEXTS = "A text's loss is the mean over its tokens, in nats, and every text counts alike."
VERDICTS = {
    "pass": "PASS: every rule is met.",
    "fail": "FAIL: at least one rule is broken.",
    "inconclusive": "INCONCLUSIVE: no rule is broken, but at least one could not be decided.",
}


def _stage_text(position: int, stage: StagePrivacy) -> str:
    text = f"Stage {position}: ε = {rounded_up(stage.epsilon)}"
    if stage.cumulative_epsilon == stage.epsilon:
        return f"{text}."
    total = rounded_up(stage.cumulative_epsilon)
    return f"{text} alone, and {total} with the earlier stages that may have seen the same people."


def guarantee(privacy: Privacy) -> str:
    """ε and whom it protects, or why there is none."""
    if privacy.epsilon is None:
        verdict = "No privacy guarantee" if privacy.is_non_private else "No ε is given"
        return f"{verdict}: {privacy.reason}."
    neighbours = f" (neighbours {privacy.neighbours})" if (privacy.neighbours or "").startswith("replace") else ""
    column = f" ({privacy.user_column})" if privacy.user_column else ""
    return f"ε = {rounded_up(privacy.epsilon)} at δ = {privacy.delta:g}, for each {privacy.unit}{column}{neighbours}."


def total_blocks(total: Total | None) -> list[Block]:
    """An account's total, if there is one, with what it leaves out."""
    if total is None:
        return []
    figure = f"ε = {rounded_up(total.epsilon)} at δ = {rounded_up(total.delta)}"
    cap = "" if total.cap is None else f", of a cap of {total.cap:g}"
    runs = counted(total.runs, "run")
    text = f"The account's total is {figure}{cap}, after {runs}."
    if not total.is_current:
        text = f"When it was trained, its account's total was {figure}{cap}, after {runs}."
        text += " --account gives today's total."
    return [Text(text, "strong"), Bullets([each.text for each in total.notices], "quiet")]


def privacy_title(result: Result) -> str:
    """A noisy report has two guarantees, which must not be taken for each other."""
    return "The model's privacy" if result.report_privacy else "Privacy"


def privacy_blocks(privacy: Privacy, title: str = "Privacy") -> list[Block]:
    """The guarantee, with its settings and caveats, and then the total of any account."""
    lead: list[Block] = [Heading(title), Text(guarantee(privacy), "strong")]
    if privacy.accountant == "gdp":  # The result is the total itself.
        return [lead[0], *total_blocks(privacy.account)]
    if privacy.epsilon is None:
        return [*lead, Bullets(privacy.caveats, "quiet"), *total_blocks(privacy.account)]
    details = {
        "noise multiplier": privacy.noise_multiplier,
        "clip norm": privacy.max_grad_norm,
        "sample rate": privacy.sample_rate,
        "steps": privacy.steps,
    }
    known = [f"{name} {number(value)}" for name, value in details.items() if value is not None]
    return [
        *lead,
        Text(f"({', '.join([*known, f'accountant {privacy.accountant}'])})", "quiet"),
        *(Text(_stage_text(position, stage)) for position, stage in enumerate(privacy.stages or (), 1)),
        Bullets(privacy.caveats, "quiet"),
        *total_blocks(privacy.account),
    ]


def handling_notes(result: Result) -> list[str]:
    """What whoever passes the report on must know."""
    notes = (
        ["Computed from private data without noise, so no ε covers this report."] if result.from_private_data else []
    )
    if report := result.report_privacy:
        unit = "test row" if report.unit == "record" else "user among the test rows"
        notes.append(
            f"This report's figures are differentially private: ε = {rounded_up(report.epsilon)} at "
            f"δ = {report.delta:g}, for each {unit}."
        )
    if result.min_cell:
        notes.append(
            f"{result.hidden_slices:,} slice(s) are hidden: those with under {result.min_cell:,} rows (for classes, "
            "also as few right or wrong ones), and any that would give them away. A row that is marked is so among "
            "those shown."
        )
    return notes


def report_privacy_blocks(result: Result) -> list[Block]:
    """For a noisy report, its own guarantee and what limits that."""
    if result.report_privacy is None:
        return []
    guarantee = Text(handling_notes(result)[0], "strong")
    return [Heading("This report's privacy"), guarantee, Bullets(result.report_privacy.caveats, "quiet")]


def _about(check: Check) -> str:
    """A row names its slice where the rule alone would not tell it from another row."""
    return check.scope or (check.subject if check.paired is not None else None) or ""


def check_note(check: Check) -> str:
    """What a check is about, and why it was not met."""
    return "; ".join(filter(None, [check.subject or check.scope, check.reason]))


def _figures_of(check: Check, joiner: str) -> list[str]:
    """A check's limit, value and interval. Those of about a share's size get fixed decimals, and amounts do not."""
    size = max(map(abs, [check.limit, check.value or 0, *(check.ci or ())]))
    if size and not 0.01 <= size < 10:
        return [AMOUNT.bare(check.limit), AMOUNT.bare(check.value), AMOUNT.span(check.ci, joiner)]
    value = "–" if check.value is None else f"{check.value:.4g}"
    return [f"{check.limit:.4g}", value, FRACTION.span(check.ci, joiner)]


def gate_blocks(result: Result) -> list[Block]:
    """A row for each rule, with notes on those that did not pass."""
    if not result.checks:
        return []
    has_subjects = any(map(_about, result.checks))
    rows = [
        [
            check.rule,
            *([_about(check)] if has_subjects else []),
            check.verdict,
            *_figures_of(check, ".." if has_subjects else " to "),
        ]
        for check in result.checks
    ]
    notes = [
        f"{check.rule} ({check_note(check)})"
        for check in result.checks
        if check.verdict != "pass" and check_note(check)
    ]
    if left_out := list(dict.fromkeys(title for check in result.checks for title in check.left_out or ())):
        notes.insert(0, f"Left out, as under the policy's least size: {listing(left_out, 20)}.")
    names = ["Rule", "Slice", "Verdict"] if has_subjects else ["Rule", "Verdict"]
    table = Table([*names, "Limit", "Value", "95% interval"], rows, labels=len(names), whole=True)
    return [Heading("Gate"), table, Bullets(notes[:20], "quiet")]


def by_columns(rows: Sequence[Keyed]) -> dict[str, list]:
    """Rows gathered under a header such as `Class`, `sex`, `sex × race` or `Class × sex`."""
    found: dict[str, list] = {}
    for row in rows:
        columns = [] if row.class_name is None else ["Class"]
        found.setdefault(" × ".join([*columns, *(row.group or ())]), []).append(row)
    return found


def slice_sets(breakdown: Breakdown) -> list[tuple[str, list[Slice]]]:
    """Each partition's slices, under its header."""
    parts = (breakdown.by_class, breakdown.by_group, breakdown.by_cell)
    return [entry for rows in parts for entry in by_columns(rows).items()]


def slice_table(header: str, slices: list[Slice], title: str | None = None, names: list[str] | None = None) -> Table:
    """Each slice's headline metric, with its loss and cost if there are any, and the worst marked."""
    rows = [each.estimate() for each in slices]
    unit = rows[0].metric.unit
    columns = [(header, names or [each.name for each in slices]), ("n", [f"{each.n:,}" for each in slices])]
    if is_attacked := any(each.clean is not None for each in slices):
        columns.append(("Clean", [unit.level(each.clean) for each in slices]))
    columns.append((title or rows[0].metric.title, [unit.level(row.value) for row in rows]))
    columns.append(("95% CI", [unit.span(row.ci, unit.dash) for row in rows]))
    if not is_attacked and unit.is_share and any(each.loss is not None for each in slices):
        columns.append(("Loss", [decimals(each.loss, 2) for each in slices]))
    if any(each.cap is not None for each in slices):
        columns.append(("Capped at", [unit.bare(each.cap) for each in slices]))
    if any(row.cost is not None for row in rows):
        columns.append(("Cost", [unit.signed(row.cost) for row in rows]))
        columns.append(("95% CI", [unit.span(row.cost_ci) for row in rows]))
    headers, cells = zip(*columns, strict=True)
    order = worst_first(slices)
    differ = len({row.value for row in rows} - {None}) > 1
    return Table(
        list(headers), list(map(list, zip(*cells, strict=True))), marked=order[0] if differ else None, urgency=order
    )


def overall_text(overall: Slice) -> str:
    """The headline metric in a sentence."""
    row = overall.estimate()
    unit = row.metric.unit
    about = "about " if overall.n_ci else ""
    return f"{row.metric.title} is {unit.level(row.value)} ({unit.span(row.ci)}) on {about}{overall.n:,} test rows."
