"""An audit as a terminal shows it: what a reader can take in on one screen. The page has everything."""

from dpaudit.audits.disparity import Disparity
from dpaudit.evaluation.slices import Slice, large_enough
from dpaudit.notices.english import USUAL_CAVEATS
from dpaudit.privacy.statement import Privacy
from dpaudit.report.blocks import Block, Bullets, Heading, Table, Text
from dpaudit.report.views.common import gate_blocks, guarantee, privacy_title, total_blocks
from dpaudit.stats import clearly_above
from dpaudit.studies.audit import AuditResult
from dpaudit.tasks import METRICS
from dpaudit.tasks.metric import Metric

_MOST_SLICES, _MOST_PAYERS = 7, 3
_SECTIONS = ("train", "disparity", "explain", "remedy", "fnr", "attack", "membership")


def audit_summary(result: AuditResult) -> list[Block]:
    """The findings, the slices that matter, the privacy, where the rest is, and the rules that were not met."""
    found: list[Block] = [Heading("Findings"), Bullets(result.findings, "strong"), _slices_table(result.disparity)]
    found += [Heading(privacy_title(result)), *_privacy(result.privacy)]
    if digest := result.setup.get("release SHA-256"):
        found.append(Text(f"Release {digest}", "quiet"))
    if training := result.train:
        found += [Text(f"Saved {path}.") for path in (training.checkpoint, training.release) if path]
    found += [Heading("The rest"), Text(_where_the_rest_is(result), "quiet")]
    found.append(Bullets([f"{name} was not run: {why}" for name, why in result.skipped.items()], "quiet"))
    unmet = [check for check in result.checks if check.verdict != "pass"]
    if result.checks:
        found += gate_blocks(result.replace(checks=unmet)) or [Heading("Gate")]
        found.append(Text(f"{len(result.checks) - len(unmet)} of {len(result.checks)} checks pass."))
    return found


def _slices_table(disparity: Disparity) -> Table:
    """All rows, then the slices that most surely pay for privacy and those that are served worst."""
    is_rare = disparity.judged_by or any(label.judged_by for label in disparity.by_label or ())
    metric = METRICS["auc"] if is_rare else disparity.overall.headline
    named = [] if disparity.by_label else [("All rows", disparity.overall)]
    candidates = [(each.title, each) for each in large_enough(disparity.measured_slices) if each.key()]
    if disparity.by_label:
        candidates = [
            (f"{label.label}: {each.title}", each)
            for label in disparity.by_label
            for each in (label.overall, *large_enough(label.single_groups))
        ]
    urgent = _most_urgent([pair for pair in candidates if pair[1].estimate(metric).value is not None], metric)
    named += urgent
    has_cost = any(each.estimate(metric).cost is not None for _, each in named)
    unit, rows = metric.unit, []
    for name, each in named:
        row = each.estimate(metric)
        costs = [unit.signed(row.cost), unit.span(row.cost_ci, "..")] if has_cost else []
        rows.append([name, f"{each.n:,}", unit.level(row.value), unit.span(row.ci, unit.dash), *costs])
    worst = len(named) - len(urgent) if len({each.estimate(metric).value for _, each in urgent}) > 1 else None
    return Table(["Slice", "n", metric.title, "95% CI", *["Cost", "95% CI"] * has_cost], rows, marked=worst)


def _most_urgent(named: list[tuple[str, Slice]], metric: Metric) -> list[tuple[str, Slice]]:
    worst_first = sorted(named, key=lambda pair: -metric.badness(pair[1].estimate(metric).value or 0))
    payers = [pair for pair in named if clearly_above(pair[1].estimate(metric).cost_ci, 0)]
    payers.sort(key=lambda pair: pair[1].estimate(metric).cost_ci or (0, 0), reverse=True)
    chosen = list(dict.fromkeys(name for name, _ in [*payers[:_MOST_PAYERS], *worst_first]))[:_MOST_SLICES]
    return [pair for pair in worst_first if pair[0] in chosen]


def _privacy(privacy: Privacy) -> list[Block]:
    """Without the caveats that every private model has, which the page and the card list."""
    usual = {each.text for each in privacy.notices if each.code in USUAL_CAVEATS}
    caveats = [text for text in privacy.caveats if text not in usual]
    own: list[Block] = [Text(guarantee(privacy), "strong"), Bullets(caveats, "quiet")]
    return own + total_blocks(privacy.account)


def _where_the_rest_is(result: AuditResult) -> str:
    sections = ", ".join(name for name in _SECTIONS if getattr(result, name))
    pages = [path for path in result.reports if path.lower().endswith((".html", ".md"))]
    where = f"{pages[0]} has" if pages else "`--report audit.html` writes"
    uncovered = "" if result.report_privacy else " No ε covers them, or this summary."
    return f"{where} every table and caveat of: {sections}.{uncovered}"
