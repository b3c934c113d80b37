"""A few plain sentences from an audit's figures: who is hurt, by how much, why, and what to try."""

from statistics import median

from dpaudit.audits.disparity import Disparity
from dpaudit.audits.fnr import Fnr, Signal
from dpaudit.audits.membership import Membership
from dpaudit.audits.robustness import Robustness
from dpaudit.audits.rules import Figures, single_groups
from dpaudit.evaluation.slices import Slice


def points(value: float) -> str:
    return f"{100 * value:.1f} points"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def all_slices(disparity: Disparity) -> list[Slice]:
    return [each for each in (*disparity.by_class, *single_groups(disparity.by_group), *disparity.by_cell) if each.n]


def worst_served(slices: list[Slice]) -> Slice:
    """Judged by the top of the interval, so that a tiny slice does not lead by chance."""
    return min((each for each in slices if each.ci), key=lambda each: ((each.ci or (1, 1))[1], each.accuracy))


def pays_most(disparity: Disparity) -> Slice | None:
    """The slice whose cost of privacy is most surely high, if any is clearly above zero."""
    paying = [each for each in all_slices(disparity) if each.privacy_cost_ci and each.privacy_cost_ci[0] > 0]
    return max(paying, key=lambda each: each.privacy_cost_ci or (0, 0), default=None)


def who_is_hurt(disparity: Disparity) -> str:
    if disparity.collapsed is not None:
        return f"The model predicts {disparity.collapsed!r} for almost every row, so its gaps say little."
    overall = disparity.overall
    payer = pays_most(disparity)
    if payer and payer.privacy_cost is not None and payer.privacy_cost_ci and overall.privacy_cost is not None:
        low, high = payer.privacy_cost_ci
        return (
            f"Privacy costs {payer.title} the most: {points(payer.privacy_cost)} of accuracy "
            f"({100 * low:.1f} to {100 * high:.1f}), against {points(overall.privacy_cost)} overall."
        )
    worst = worst_served(all_slices(disparity))
    text = f"{capital(worst.title)} is served worst: {worst.accuracy:.1%} against {overall.accuracy:.1%} overall."
    if worst.ci and overall.accuracy is not None and worst.ci[1] >= overall.accuracy:
        text = f"No class or group is clearly below the overall accuracy of {overall.accuracy:.1%}."
    return text + (" None pays a clear cost for privacy." if disparity.baseline else "")


def likely_cause(hurt: Slice | Signal, fnr: Fnr) -> str | None:
    peers = [
        each
        for each in (fnr.by_cell if hurt.group else fnr.by_class)
        if each.effective_fnr is not None and list(each.group or ()) == list(hurt.group or ())
    ]
    own = next((each for each in peers if each.title == hurt.title), None)
    others = [each for each in peers if each is not own]
    if own is None or not others:
        return None

    def relative(field: str) -> float:
        return getattr(own, field) / (median(getattr(each, field) for each in others) or 1e-30)

    if relative("effective_fnr") > 0.9:
        return "Its feature-to-noise ratio is not low, so it may simply overlap with another class."
    wording = {
        "share": "it is rare",
        "feature_norm": "its feature is weak",
        "clip_factor": "it is clipped hard",
    }
    causes = [field for field in sorted(wording, key=relative) if relative(field) < 0.8] or [min(wording, key=relative)]
    reasons = " and ".join(f"{wording[field]} ({relative(field):.2g}× the others' median)" for field in causes[:2])
    return f"The likely cause is a low effective feature-to-noise ratio: {reasons}."


def under_attack(attack: Robustness) -> str:
    last = attack.results[-1]
    if last.masked_gradients:
        return "The attack was obstructed by masked gradients, so the robust accuracy shown is too high to trust."
    worst = worst_served([*last.by_class, *single_groups(last.by_group), *last.by_cell])
    text = (
        f"An attack of {last.norm} radius {last.radius:.3g} takes accuracy from {attack.clean.accuracy:.1%} "
        f"to {last.overall.accuracy:.1%}, and to {worst.accuracy:.1%} for {worst.title}."
    )
    if last.overall.baseline_accuracy is not None:
        text += f" The baseline keeps {last.overall.baseline_accuracy:.1%}."
    return text


def what_leaks(membership: Membership) -> str:
    best = max(membership.attacks, key=lambda attack: attack.auc or 0)
    if best.ci is None or best.ci[0] <= 0.5:
        return f"No attack clearly beat guessing (AUC {best.auc:.3f}). That is no evidence of privacy; only ε is."
    worst = max((*best.by_class, *best.by_group), key=lambda each: each.ci or (0, 0))
    return f"Membership leaks: {best.attack} reaches an AUC of {best.auc:.3f}, and {worst.auc:.3f} for {worst.title}."


def findings(figures: Figures) -> list[str]:
    found = []
    if disparity := figures.disparity:
        found.append(who_is_hurt(disparity))
        payer = pays_most(disparity)
        if payer and figures.fnr and (cause := likely_cause(payer, figures.fnr)):
            found.append(cause)
    if figures.attack:
        found.append(under_attack(figures.attack))
    if figures.membership:
        found.append(what_leaks(figures.membership))
    if disparity and disparity.collapsed is not None:
        found.append("Try more epochs, a larger ε or another learning rate, until the model learns.")
    elif disparity and (payer := pays_most(disparity)):
        advice = next((each for each in figures.fnr.advice if each.title == payer.title), None) if figures.fnr else None
        amount = f"about {advice.added_records:,} " if advice else ""
        found.append(
            f"Try {amount}more training records of {payer.title}, or a remedy at the same ε such as "
            "--clipping global-adapt. `dpaudit sweep sample_configs/remedies.yaml --data ...` ranks the remedies."
        )
    return found
