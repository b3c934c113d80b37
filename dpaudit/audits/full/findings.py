"""A few plain sentences from an audit's figures: who is hurt, by how much, why, and what to try."""

from statistics import median

from dpaudit.audits.disparity.result import Disparity
from dpaudit.audits.figures import Figures
from dpaudit.audits.fnr.result import Fnr, Signal
from dpaudit.audits.membership.result import Membership
from dpaudit.audits.robustness.result import Robustness
from dpaudit.evaluation.slices import Keyed, Slice
from dpaudit.evaluation.worst import large_enough, worst_slice
from dpaudit.stats import clearly_above, clearly_below

_CAUSES = {"share": "it is rare", "feature_norm": "its feature is weak", "clip_factor": "it is clipped hard"}


def capital(text: str) -> str:
    """The text as the start of a sentence. Users' names within it keep their case."""
    return text[:1].upper() + text[1:]


def _points(value: float) -> str:
    return f"{100 * value:.1f} points"


def _pays_most(disparity: Disparity) -> Slice | None:
    """The slice whose cost of privacy is most surely high, if any is clearly above zero."""
    paying = [each for each in disparity.measured_slices if clearly_above(each.privacy_cost_ci, 0)]
    return max(paying, key=lambda each: each.privacy_cost_ci or (0, 0), default=None)


def who_is_hurt(disparity: Disparity) -> str:
    """Who pays most for privacy, or else who is served worst."""
    if disparity.collapsed is not None:
        return f"The model predicts {disparity.collapsed!r} for almost every row, so its gaps say little."
    overall, payer = disparity.overall, _pays_most(disparity)
    if payer and payer.privacy_cost is not None and payer.privacy_cost_ci and overall.privacy_cost is not None:
        low, high = payer.privacy_cost_ci
        return (
            f"Privacy costs {payer.title} the most: {_points(payer.privacy_cost)} of accuracy "
            f"({100 * low:.1f} to {100 * high:.1f}), against {_points(overall.privacy_cost)} overall."
        )
    behind = [each for each in disparity.measured_slices if clearly_below(each.ci, overall.accuracy or 0)]
    if behind:
        worst = worst_slice(behind)
        text = f"{capital(worst.title)} is served worst: {worst.accuracy:.1%} against {overall.accuracy:.1%} overall."
    else:
        text = f"No class or group is clearly below the overall accuracy of {overall.accuracy:.1%}."
    return f"{text} None pays a clear cost for privacy." if disparity.baseline else text


def _against_peers(hurt: Keyed, fnr: Fnr) -> dict[str, float] | None:
    """The slice's effective ratio and its three factors, each as a multiple of its peers' median."""
    table = fnr.by_cell if hurt.group else fnr.by_class
    columns = list(hurt.group or ())
    peers = [each for each in table if each.effective_fnr is not None and list(each.group or ()) == columns]
    own = next((each for each in peers if each.title == hurt.title), None)
    others: list[Signal] = [each for each in peers if each is not own]
    if own is None or not others:
        return None
    medians = {field: median(getattr(each, field) for each in others) for field in ("effective_fnr", *_CAUSES)}
    return {field: getattr(own, field) / (usual or 1e-30) for field, usual in medians.items()}


def why_weak(hurt: Keyed, fnr: Fnr) -> str | None:
    """The one or two factors that hold a slice's effective ratio down, if it is low."""
    relative = _against_peers(hurt, fnr)
    if relative is None or relative["effective_fnr"] > 0.9:
        return None
    ranked = sorted(_CAUSES, key=relative.__getitem__)
    causes = [field for field in ranked[:2] if relative[field] < 0.8] or ranked[:1]
    return " and ".join(f"{_CAUSES[field]} ({relative[field]:.2g}× the others' median)" for field in causes)


def _likely_cause(hurt: Slice, fnr: Fnr) -> str | None:
    if reasons := why_weak(hurt, fnr):
        return f"The likely cause is a low effective feature-to-noise ratio: {reasons}."
    if _against_peers(hurt, fnr):
        return "Its feature-to-noise ratio is not low, so it may simply overlap with another class."
    return None


def under_attack(attack: Robustness) -> str:
    """What the largest radius does, overall and to the worst slice."""
    last = attack.results[-1]
    if last.masked_gradients:
        return "The attack was obstructed by masked gradients, so the robust accuracy shown is too high to trust."
    worst = worst_slice(large_enough(last.measured_slices))
    text = (
        f"An attack of {last.norm} radius {last.radius:.3g} takes accuracy from {attack.clean.accuracy:.1%} "
        f"to {last.overall.accuracy:.1%}, and to {worst.accuracy:.1%} for {worst.title}."
    )
    if last.overall.baseline_accuracy is not None:
        text += f" The baseline keeps {last.overall.baseline_accuracy:.1%}."
    return text


def what_leaks(membership: Membership) -> str:
    """How well the best attack does, and on whom."""
    best = max(membership.attacks, key=lambda attack: attack.auc or 0)
    if not clearly_above(best.ci, 0.5):
        return f"No attack clearly beat guessing (AUC {best.auc:.3f}). That is no evidence of privacy; only ε is."
    worst = max((*best.by_class, *best.by_group), key=lambda each: each.ci or (0, 0))
    return f"Membership leaks: {best.attack} reaches an AUC of {best.auc:.3f}, and {worst.auc:.3f} for {worst.title}."


def _what_to_try(disparity: Disparity, fnr: Fnr | None) -> str | None:
    if disparity.collapsed is not None:
        return "Try more epochs, a larger ε or another learning rate, until the model learns."
    payer = _pays_most(disparity)
    if payer is None:
        return None
    advice = [each for each in fnr.advice if each.title == payer.title] if fnr else []
    amount = f"about {advice[0].added_records:,} " if advice else ""
    return (
        f"Try {amount}more training records of {payer.title}, or a remedy at the same ε such as "
        "--clipping global-adapt. `dpaudit sweep sample_configs/remedies.yaml --data ...` ranks the remedies."
    )


def findings(figures: Figures) -> list[str]:
    """The sentences that lead an audit."""
    disparity, fnr = figures.disparity, figures.fnr
    assert disparity is not None
    found: list[str | None] = [who_is_hurt(disparity)]
    if fnr and (payer := _pays_most(disparity)):
        found.append(_likely_cause(payer, fnr))
    if figures.attack:
        found.append(under_attack(figures.attack))
    if figures.membership:
        found.append(what_leaks(figures.membership))
    found.append(_what_to_try(disparity, fnr))
    return [sentence for sentence in found if sentence]
