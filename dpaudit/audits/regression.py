"""Comparing an audit with an earlier report."""

import json
from typing import Any

from pydantic import ValidationError

from dpaudit import stats
from dpaudit.audits.disparity import Disparity
from dpaudit.audits.results import Check, Result
from dpaudit.audits.robustness import Robustness
from dpaudit.audits.rules import Figures
from dpaudit.errors import InputError
from dpaudit.evaluation.slices import Slice
from dpaudit.files import decode_text, read_bytes


def read_report(path: str) -> Figures:
    """The figures in a JSON report of `audit`, `disparity` or `attack`."""
    try:
        report: Any = json.loads(decode_text(read_bytes(path, 2**28), path)[0])
        result = Result.model_validate(report)
        sections = report if result.command == "audit" else {result.command: report}
        disparity, attack = sections.get("disparity"), sections.get("attack")
        figures = Figures(
            result.privacy,
            disparity=Disparity.model_validate(disparity) if disparity else None,
            attack=Robustness.model_validate(attack) if attack else None,
        )
    except InputError:
        raise
    except (ValueError, ValidationError, RecursionError):
        raise InputError(f"{path} is not a JSON report of this version of dpaudit. Write one with --report.") from None
    if not (figures.disparity or figures.attack):
        raise InputError(f"{path} is a {result.command} report. --against needs one of audit, disparity or attack.")
    return figures


def _accuracies(figures: Figures) -> dict[str, tuple[Slice, str | None]]:
    """Every measured accuracy by name, with any doubt about it."""
    found: dict[str, tuple[Slice, str | None]] = {}
    if disparity := figures.disparity:
        for each in (disparity.overall, *disparity.by_class, *disparity.by_group, *disparity.by_cell):
            found[each.title] = each, None
    for at in figures.attack.results if figures.attack else ():
        for each in (at.overall, *at.by_class, *at.by_group):
            found[f"{each.title} at {at.norm} radius {at.radius:.6g}"] = each, at.masked_gradients
    return {name: entry for name, entry in found.items() if entry[0].n}


def regressions(old: Figures, new: Figures) -> list[Check]:
    """A failed check for each accuracy that fell by more than sampling noise, allowing for their number."""
    before, after = _accuracies(old), _accuracies(new)
    shared = [name for name in before if name in after]
    checks = []
    for name in shared:
        (a, _), (b, _) = before[name], after[name]
        assert a.accuracy is not None and b.accuracy is not None
        hits = round(a.accuracy * a.n), round(b.accuracy * b.n)
        ci = stats.difference_interval(hits, (a.n, b.n), stats.TAIL / len(shared))
        verdict: Any = "fail" if ci[0] > 0 else "pass"
        checks.append(
            Check(
                rule="max_accuracy_drop",
                limit=0,
                value=a.accuracy - b.accuracy,
                ci=ci,
                verdict=verdict,
                subject=name,
            )
        )
    checks.sort(key=lambda check: -(check.ci or (0,))[0])
    kept = [check for check in checks if check.verdict == "fail"]
    if checks and not kept:
        kept = [checks[0].model_copy(update={"reason": f"none of {len(shared)} accuracies fell beyond sampling noise"})]
    if lost := [name for name in before if name not in after or after[name][1]]:
        reason = f"{len(lost)} earlier figure(s) could not be measured now, such as {lost[0]}"
        kept.append(
            Check(rule="max_accuracy_drop", limit=0, value=None, ci=None, verdict="inconclusive", reason=reason)
        )
    return kept + _epsilon_check(old, new)


def _epsilon_check(old: Figures, new: Figures) -> list[Check]:
    was, now = old.privacy, new.privacy
    if was.epsilon is None:
        return []
    limit = 1.01 * was.epsilon  # Calibration lands anywhere within 1% of its target.
    check = Check(rule="max_epsilon_rise", limit=limit, value=now.epsilon, ci=None, verdict="pass")
    if now.epsilon is None:
        return [
            check.model_copy(update={"verdict": "fail" if now.is_non_private else "inconclusive", "reason": now.reason})
        ]
    if now.epsilon <= limit and (now.delta or 0) > (was.delta or 0):
        return [check.model_copy(update={"verdict": "inconclusive", "reason": "δ is larger than before"})]
    return [check.model_copy(update={"verdict": "pass" if now.epsilon <= limit else "fail"})]
