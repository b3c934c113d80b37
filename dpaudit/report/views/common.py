"""Blocks that many results share."""

from collections.abc import Sequence

from dpaudit.audits.results import Check, Result
from dpaudit.evaluation.slices import Breakdown, Keyed, Slice
from dpaudit.privacy.plan import Privacy
from dpaudit.report.blocks import (
    Block,
    Bullets,
    Heading,
    Table,
    Text,
    number,
    percent,
    rounded_up,
    signed_points,
    span,
)

_VERDICTS = {
    "pass": "PASS: every rule is met.",
    "fail": "FAIL: at least one rule is broken.",
    "inconclusive": "INCONCLUSIVE: no rule is broken, but at least one could not be decided.",
}


def privacy_blocks(privacy: Privacy) -> list[Block]:
    if privacy.epsilon is None:
        verdict = "No privacy guarantee" if privacy.is_non_private else "No ε is given"
        return [Heading("Privacy"), Text(f"{verdict}: {privacy.reason}.", "strong"), Bullets(privacy.caveats, "quiet")]
    details = {
        "noise multiplier": privacy.noise_multiplier,
        "clip norm": privacy.max_grad_norm,
        "sample rate": privacy.sample_rate,
        "steps": privacy.steps,
    }
    neighbours = f" (neighbours {privacy.neighbours})" if (privacy.neighbours or "").startswith("replace") else ""
    known = [f"{name} {number(value)}" for name, value in details.items() if value is not None]
    return [
        Heading("Privacy"),
        Text(
            f"ε = {rounded_up(privacy.epsilon)} at δ = {privacy.delta:g}, for each {privacy.unit}{neighbours}.",
            "strong",
        ),
        Text(f"({', '.join([*known, f'accountant {privacy.accountant}'])})", "quiet"),
        Bullets(privacy.caveats, "quiet"),
    ]


def verdict_text(result: Result) -> Text | None:
    return Text(_VERDICTS[result.gate], result.gate) if result.gate else None


def check_note(check: Check) -> str:
    return "; ".join(filter(None, [check.subject, check.reason]))


def gate_blocks(result: Result, with_verdict: bool = True) -> list[Block]:
    verdict = verdict_text(result)
    if verdict is None:
        return []
    rows = [
        [
            check.rule,
            check.verdict,
            f"{check.limit:.4g}",
            "–" if check.value is None else f"{check.value:.4g}",
            "–" if check.ci is None else f"{check.ci[0]:.3f} to {check.ci[1]:.3f}",
        ]
        for check in result.checks
    ]
    notes = [
        f"{check.rule} ({check_note(check)})"
        for check in result.checks
        if check.verdict != "pass" and check_note(check)
    ]
    table = Table(["Rule", "Verdict", "Limit", "Value", "95% interval"], rows, labels=2)
    return [Heading("Gate"), table, Bullets(notes[:20], "quiet"), *([verdict] if with_verdict else [])]


def by_columns(rows: Sequence[Keyed]) -> dict[str, list]:
    """Rows gathered under a header such as `Class`, `sex`, `sex × race` or `Class × sex`."""
    found: dict[str, list] = {}
    for row in rows:
        found.setdefault(" × ".join([*([] if row.class_name is None else ["Class"]), *(row.group or ())]), []).append(
            row
        )
    return found


def slice_sets(breakdown: Breakdown) -> list[tuple[str, list[Slice]]]:
    parts = (breakdown.by_class, breakdown.by_group, breakdown.by_cell)
    return [entry for rows in parts for entry in by_columns(rows).items()]


def worst_first(slices: Sequence[Slice]) -> list[int]:
    return sorted(range(len(slices)), key=lambda i: (slices[i].accuracy is None, slices[i].accuracy or 0.0))


def slice_table(header: str, slices: list[Slice], accuracy: str = "Accuracy") -> Table:
    has_loss = any(each.loss is not None for each in slices)
    has_cost = any(each.privacy_cost is not None for each in slices)
    headers = [header, "n", accuracy, "95% CI", *["Loss"] * has_loss, *["Cost", "95% CI"] * has_cost]
    rows = [
        [
            each.name,
            f"{each.n:,}",
            percent(each.accuracy),
            span(each.ci, "-"),
            *["–" if each.loss is None else f"{each.loss:.2f}"] * has_loss,
            *[signed_points(each.privacy_cost), span(each.privacy_cost_ci)] * has_cost,
        ]
        for each in slices
    ]
    order = worst_first(slices)
    differ = len({each.accuracy for each in slices} - {None}) > 1
    return Table(headers, rows, marked=order[0] if differ else None, urgency=order)


def overall_text(overall: Slice, what: str = "Accuracy") -> str:
    return f"{what} is {percent(overall.accuracy)} ({span(overall.ci)}) on {overall.n:,} test rows."
