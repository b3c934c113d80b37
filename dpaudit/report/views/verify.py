"""The view of `verify`."""

from dpaudit.report.blocks import Block, Bullets, Heading, Table, Text, number
from dpaudit.report.views.common import check_note
from dpaudit.stats import rounded_up
from dpaudit.verify.result import VerifyResult

_OUTCOMES = {"pass": "no fault", "fail": "fail", "inconclusive": "inconclusive"}
_ASSUMPTIONS = {
    "clipping": "A record's effect is bounded",
    "noise_multiplier": "The noise is as claimed",
    "records_apart": "Records do not affect each other",
    "all_noised": "Nothing learns without noise",
    "fresh_noise": "The noise is fresh at each step",
    "one_step_each": "A record counts in its own step only",
    "sampling": "Batches are drawn as claimed",
    "sample_rate": "Their rate is as claimed",
    "divisor": "The batch's real size is not used",
    "empty_batches": "Empty batches get a step, or are too rare to matter",
    "accounting": "Every step is counted",
    "followed": "The script can be followed",
}


def verify_blocks(result: VerifyResult) -> list[Block]:
    """Claimed beside measured, each assumption, and the cause of each fault."""
    rows = [[_ASSUMPTIONS.get(check.rule, check.rule), _OUTCOMES[check.verdict]] for check in result.checks]
    found: list[Block] = [Heading("Claimed and measured"), _figures(result), Text(_note(result), "quiet")]
    found.append(Table(["Assumption", "Outcome"], rows, labels=2, whole=True))
    for verdict, title in (("fail", "Faults"), ("inconclusive", "Not measured")):
        notes = [
            check_note(check).replace("; ", ": ", bool(check.subject))
            for check in result.checks
            if check.verdict == verdict
        ]
        if notes:
            found += [Heading(title), Bullets(list(dict.fromkeys(notes)))]
    return found


def _figures(result: VerifyResult) -> Table:
    claimed, measured = result.claimed, result.measured

    def interval(ci: tuple[float, float] | None) -> str:
        return "" if ci is None or ci[0] == ci[1] else f"{number(ci[0])} to {number(ci[1])}"

    epsilons = ["–" if each is None else rounded_up(each) for each in (claimed.epsilon, measured.implied_epsilon)]
    rows = [
        [
            "Noise multiplier",
            number(claimed.noise_multiplier),
            number(measured.noise_multiplier),
            interval(measured.noise_multiplier_ci),
        ],
        ["Sampling", claimed.sampling, measured.sampling or "–", ""],
        ["Sample rate", number(claimed.sample_rate), number(measured.sample_rate), interval(measured.sample_rate_ci)],
        ["Most that a record moves the sum", "", number(measured.sensitivity), ""],
        ["Noise on each coordinate of it", "", number(measured.noise), ""],
        [f"ε at δ = {claimed.delta:g}", *epsilons, ""],
    ]
    return Table(["Figure", "Claimed", "Measured", "95% CI"], rows)


def _note(result: VerifyResult) -> str:
    claimed, measured = result.claimed, result.measured
    steps = f"{measured.steps_watched:,} steps"
    text = f"All {steps} were watched" if measured.is_whole_run else f"Only the first {steps} were watched"
    text += f", and {measured.steps_probed:,} of them probed."
    if claimed.steps:
        text += f" ε is for {claimed.steps:,} steps"
        text += "; --steps or --epochs gives the whole run." if claimed.steps_assumed else "."
    if measured.watched_epsilon is not None:
        return (
            f"{text} The watched steps imply {rounded_up(measured.watched_epsilon)}. Beyond them ε is undecided; "
            "a higher --time-limit watches more."
        )
    if measured.implied_epsilon is None:
        return f"{text} No ε is implied: {measured.reason}."
    return (
        f"{text} The second ε is implied if no record moves an update further than the probes did. It is no guarantee."
    )
