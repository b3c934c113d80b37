"""What a search for a remedy came to, in a sentence or two."""

from typing import Any

from dpaudit.audits.repair.result import Repair
from dpaudit.stats import clearly_above, rounded_up


def as_flags(options: dict[str, Any]) -> str:
    """Options as a command line gives them."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            words += [f"{flag} '{key}={item}'" for key, item in value.items()]
        else:
            words.append(flag if value is True else f"{flag} {value}")
    return " ".join(words)


def conclusion(repair: Repair) -> str:
    """It claims a repair only if the test rows confirm it."""
    before, after = repair.before, repair.after
    epsilon = f"ε = {rounded_up(after.privacy.epsilon or 0)}"
    if repair.chosen is None:
        costly = [each.name for each in repair.candidates if each.status == "costs too much accuracy"]
        text = f"No remedy helped beyond chance at {epsilon}, so the recipe stays as it is."
        return f"{text} A higher `--max-accuracy-loss` would admit {' and '.join(costly)}." if costly else text
    if repair.goal == "cost-gap":
        change = f"the cost gap from {100 * (before.cost_gap or 0):.1f} to {100 * (after.cost_gap or 0):.1f} points"
    elif before.robust and after.robust:
        change = f"robust accuracy from {before.robust.accuracy:.1%} to {after.robust.accuracy:.1%}"
    else:
        change = (
            f"the worst slice from {before.worst.accuracy:.1%} ({before.worst.title}) "
            f"to {after.worst.accuracy:.1%} ({after.worst.title})"
        )
    low, high = repair.gain_ci
    text = (
        f"At {epsilon}, `{as_flags(repair.options)}` takes {change}, a gain of {100 * repair.gain:.1f} points "
        f"({100 * low:.1f} to {100 * high:.1f}). Overall accuracy goes from {before.overall.accuracy:.1%} "
        f"to {after.overall.accuracy:.1%}."
    )
    return text if clearly_above(repair.gain_ci, 0) else f"{text} The test rows do not confirm that it helps."
