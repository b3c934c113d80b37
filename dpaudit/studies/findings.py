"""A few plain sentences from an audit's figures: who is hurt, by how much, why, and what to try."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, TypeVar

from dpaudit.audits.disparity import Disparity
from dpaudit.audits.figures import Figures
from dpaudit.errors import counted
from dpaudit.evaluation.slices import Keyed, Slice, large_enough, worst_slice
from dpaudit.record import Interval
from dpaudit.stats import clearly_above, clearly_below, rounded_up
from dpaudit.studies.cause import Cause, SliceCause
from dpaudit.studies.remedy.result import Repair, conclusion
from dpaudit.tasks import METRICS
from dpaudit.tasks.metric import Unit

if TYPE_CHECKING:  # These load torch.
    from dpaudit.audits.attack import Robustness
    from dpaudit.audits.fnr import Fnr, Signal
    from dpaudit.audits.membership import Membership

Paying = TypeVar("Paying", Slice, SliceCause)
_CAUSES = {"share": "it is rare", "feature_norm": "its feature is weak", "clip_factor": "it is clipped hard"}


def capital(text: str) -> str:
    """The text as the start of a sentence. Users' names within it keep their case."""
    return text[:1].upper() + text[1:]


def _pays_most(slices: Sequence[Paying]) -> Paying | None:
    """The slice whose cost of privacy is most surely high, if any is clearly above zero."""
    paying = [each for each in slices if clearly_above(each.privacy_cost_ci, 0)]
    return max(paying, key=lambda each: each.privacy_cost_ci or (0, 0), default=None)


def _cost(each: Slice | SliceCause, unit: Unit) -> str:
    return f"{unit.points(each.privacy_cost)} ({unit.span(each.privacy_cost_ci)})"


def _who_pays(payer: Slice, disparity: Disparity) -> str:
    """A larger cost that is less certain is named too, since the tables show it."""
    metric = payer.headline
    cost = f"{_cost(payer, metric.unit)} of {metric.noun}"
    if payer is disparity.overall:
        return f"Privacy costs {cost}."
    overall = f"against {metric.unit.points(disparity.overall.privacy_cost)} overall"
    largest = max(disparity.measured_slices, key=lambda each: each.privacy_cost or 0)
    if largest.privacy_cost == payer.privacy_cost:
        text = f"Privacy costs {payer.title} the most: {cost}, {overall}."
    else:
        text = (
            f"Privacy most surely costs {payer.title}: {cost}, {overall}. "
            f"The cost for {largest.title} is larger but less certain: {_cost(largest, metric.unit)}."
        )
    crossed = [each for each in disparity.by_group if each.is_intersection and each.n]
    if any((each.privacy_cost or 0) > (largest.privacy_cost or 0) for each in crossed):
        text += " Some intersections of groups show more, on fewer rows and so with less certainty."
    return text


def chance_covered(disparity: Disparity, briefly: bool = False) -> str:
    """The kinds of chance that its intervals allow for."""
    if "noise" in disparity.chance_covered:
        return "Intervals cover the choice of test rows and the report's noise, but not training again."
    if disparity.runs > 1:
        return (
            f"The interval covers the test rows and {disparity.runs} training runs."
            if briefly
            else (
                f"Each figure is the mean of {disparity.runs} training runs, each with its own twin if there are any. "
                "Intervals cover the choice of test rows and the spread between runs."
            )
        )
    if disparity.cost_runs:
        again = "the twin's training" if disparity.only_twin_repeated else "training"
        covered = f"the test rows and {disparity.cost_runs} runs of {again}"
        if briefly:
            return f"The interval covers {covered}."
        return f"The figures are this model's. A cost's interval covers {covered}, and any other the test rows alone."
    if briefly:
        return "The interval covers the test rows, but not training again."
    return "Intervals cover the choice of test rows alone. Training again adds spread, which `audit --seeds` includes."


def _furthest_behind(disparity: Disparity) -> Slice | None:
    """The worst of the slices that are clearly served worse than all rows."""
    overall = disparity.overall
    is_clearly_worse = clearly_below if overall.headline.better == "higher" else clearly_above
    behind = [each for each in disparity.measured_slices if is_clearly_worse(each.estimate().ci, overall.quality)]
    return worst_slice(behind) if behind else None


def _who_is_served_worst(disparity: Disparity) -> str:
    metric = disparity.overall.headline
    usual = metric.unit.level(disparity.overall.quality)
    if worst := _furthest_behind(disparity):
        name = "" if metric.unit.is_share else f"{metric.noun} "
        return (
            f"{capital(worst.title)} is served worst: {name}{metric.unit.level(worst.quality)} against {usual} overall."
        )
    if disparity.by_class:
        return f"No class or group is clearly below the overall {metric.noun} of {usual}."
    if disparity.by_group:
        return f"No group is clearly worse than the overall {metric.noun} of {usual}."
    return f"The {metric.noun} is {usual}. Pass --group to see who is served worse."


def _auc_cost(disparity: Disparity) -> str | None:
    """What privacy costs in AUC, overall and in the group that most surely pays, if it clearly costs any."""
    overall, unit = disparity.overall, METRICS["auc"].unit
    paying = [each for each in disparity.single_groups if clearly_above(each.auc_cost_ci, 0)]
    payer = max(paying, key=lambda each: each.auc_cost_ci, default=None)
    if not (payer or clearly_above(overall.auc_cost_ci, 0)):
        return None
    text = f"Privacy costs {unit.points(overall.auc_cost)} of AUC ({unit.span(overall.auc_cost_ci)})"
    if payer and payer.auc_cost > overall.auc_cost:
        text += f", and {unit.bare(payer.auc_cost)} ({unit.span(payer.auc_cost_ci)}) for {payer.title}"
    return f"{text}."


def _by_auc(disparity: Disparity) -> str:
    overall, unit = disparity.overall, METRICS["auc"].unit
    text = (
        f"The outcome is rare, so accuracy says little. AUC is {unit.level(overall.auc)} ({unit.span(overall.auc_ci)})"
    )
    if behind := [each for each in disparity.single_groups if clearly_below(each.auc_ci, overall.auc)]:
        worst = min(behind, key=lambda each: each.auc)
        text += f", and only {unit.level(worst.auc)} for {worst.title}"
    if overall.auc_cost_ci is None:
        return f"{text}."
    unclear = f"Privacy has no clear cost in it: {unit.points(overall.auc_cost)} ({unit.span(overall.auc_cost_ci)})."
    doubt = f" But {disparity.baseline.problem}." if disparity.baseline and disparity.baseline.problem else ""
    return f"{text}. {_auc_cost(disparity) or unclear} {chance_covered(disparity, briefly=True)}{doubt}"


def _level(disparity: Disparity) -> str | None:
    """Whether a rare outcome comes about as often as the probabilities say."""
    rarer = min(disparity.by_class, key=lambda each: each.n, default=None)
    if rarer is None or len(disparity.by_class) != 2 or rarer.observed_over_expected_ci is None:
        return None

    def times(each: Slice) -> str:
        low, high = each.observed_over_expected_ci or (0, 0)
        return f"{each.observed_over_expected:.2f} times as often as predicted ({low:.2f} to {high:.2f})"

    cells = [each for each in disparity.by_cell if each.class_name == rarer.class_name]
    off = [each for each in cells if clearly_above(ci := each.observed_over_expected_ci, 1) or clearly_below(ci, 1)]
    text = f"Calibration: {rarer.title} comes about {times(rarer)}"
    if worst := max(off, key=lambda each: abs((each.observed_over_expected or 0) - 1), default=None):
        text += f"; for {Keyed(group=worst.group).title}, {times(worst)}"
    return f"{text}."


def decision(disparity: Disparity) -> str | None:
    """What the chosen threshold or top share selects."""
    overall = disparity.overall
    if disparity.threshold is None and disparity.top_share is None:
        return None
    where = (
        f"In the top {100 * (disparity.top_share or 0):g}%"
        if disparity.threshold is None
        else f"From a threshold of {disparity.threshold:.3g}"
    )
    if None in (overall.precision, overall.lift, overall.true_positive_rate):
        return f"{where}, the positive class is predicted."
    return (
        f"{where}, {overall.selection_rate:.1%} of rows are predicted {disparity.positive_class!r}. Precision is "
        f"{overall.precision:.1%}, a lift of {overall.lift:.3g}, "
        f"and {overall.true_positive_rate:.1%} of the cases are found."
    )


def _urgency(label: Disparity) -> tuple[bool, Interval, float]:
    """A label that is never predicted comes first, then the surest cost of privacy, then the worst slice."""
    payer = _pays_most(label.measured_slices)
    if label.judged_by:
        return False, max(label.overall.auc_cost_ci or (0, 0), (0, 0)), -(label.overall.auc or 0)
    worst = worst_slice(large_enough(label.measured_slices))
    return label.collapsed is not None, (payer and payer.privacy_cost_ci) or (0, 0), -(worst.quality or 0)


def who_is_hurt(disparity: Disparity) -> str:
    """Who pays most for privacy, and who is served worst."""
    if disparity.judged_by and disparity.overall.auc is not None and not disparity.conclusion_hidden:
        return _by_auc(disparity)
    if disparity.collapsed is not None:
        return f"The model predicts {disparity.collapsed!r} for almost every row, so its gaps say little."
    if disparity.conclusion_hidden:
        return "Who is worst off cannot be said without a slice that --min-cell hides."
    if disparity.by_label:
        label = max(disparity.by_label, key=_urgency)
        return f"Of the labels, {label.label!r} is of most concern. {who_is_hurt(label)}"
    guessed = disparity.baseline.guessed if disparity.baseline else None
    doubt = f" That rests on a twin whose {' and '.join(guessed)} had to be guessed." if guessed else ""
    if payer := _pays_most(disparity.measured_slices):
        text = f"{_who_pays(payer, disparity)} {chance_covered(disparity, briefly=True)}{doubt}"
        worst = _furthest_behind(disparity)  # A small cost must not hide a slice that is served far worse.
        return f"{text} {_who_is_served_worst(disparity)}" if worst and worst is not payer else text
    text = _who_is_served_worst(disparity)
    if not disparity.baseline:
        return text
    runs = disparity.cost_runs or disparity.runs
    lead = (
        "None pays a clear cost for privacy"
        if disparity.by_class or disparity.by_group
        else "Privacy has no clear cost"
    )
    return f"{text} {lead} {'over' if runs > 1 else 'in'} {counted(runs, 'training run')}.{doubt}"


def share_of_gain(each: Slice) -> float | None:
    """A language model's fall in loss from its base, over the baseline's, if both clearly fell."""
    if each.gain is None or each.privacy_cost is None or not clearly_above(each.gain_ci, 0):
        return None
    return each.gain / (each.gain + each.privacy_cost) if each.privacy_cost > -each.gain / 2 else None


def overall_gain(overall: Slice) -> str | None:
    """What fine-tuning did to a language model's loss, if its base is known."""
    if overall.gain is None:
        return None
    unit, share = overall.headline.unit, share_of_gain(overall)
    text = (
        f"Fine-tuning took the loss from the base model's {unit.bare(overall.base_loss)} to {unit.bare(overall.loss)}, "
        f"a gain of {unit.bare(overall.gain)} ({unit.span(overall.gain_ci)})."
    )
    return text if share is None else f"{text} That is {share:.0%} of the baseline's gain."


def what_was_gained(disparity: Disparity) -> str | None:
    """The same, with the group that most surely gains less than the others."""
    overall = disparity.overall
    text, unit = overall_gain(overall), overall.headline.unit
    behind = [each for each in disparity.single_groups if text and clearly_below(each.gain_ci, overall.gain or 0)]
    if not behind:
        return text
    least = min(behind, key=lambda each: (each.gain_ci or (0, 0))[1])
    verb = "is worse off than with the base" if clearly_below(least.gain_ci, 0) else "gains less"
    return f"{text} {capital(least.title)} {verb}: {unit.bare(least.gain)} ({unit.span(least.gain_ci)})."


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


def cause_in_words(cause: SliceCause, unit: Unit) -> str:
    """How one slice's cost splits."""
    if not clearly_above(cause.privacy_cost_ci, 0):
        return f"{capital(cause.title)} pays no clear cost for privacy: {_cost(cause, unit)}."
    whose = f"for {cause.title}" if cause.key() else "overall"
    lead = {
        "clipping": f"Clipping causes the cost {whose}",
        "noise": f"Noise causes the cost {whose}",
        "both": f"Clipping and noise both cause the cost {whose}",
        None: f"The runs do not tell clipping from noise {whose}",
    }[cause.culprit]
    text = (
        f"{lead}: of {unit.points(cause.privacy_cost)}, {unit.bare(cause.due_to_clipping)} "
        f"({unit.span(cause.due_to_clipping_ci)}) are due to clipping and {unit.bare(cause.due_to_noise)} "
        f"({unit.span(cause.due_to_noise_ci)}) to noise."
    )
    if clearly_above(cause.recovered_by_stride_ci, 0):
        text += f" Without noise, a higher learning rate wins back {unit.points(cause.recovered_by_stride)}."
    return text


def measured_cause(cause: Cause, about: Keyed | None = None) -> str:
    """The cause for the slice that the text is `about`, or else for the one that most surely pays."""
    if cause.auc and cause.calibration_error:
        texts = [
            f"{measured_cause(each)} That is in {each.in_terms_of.noun}."
            for each in (cause.auc, cause.calibration_error)
        ]
        return " ".join(texts if _pays_most(cause.calibration_error.measured_slices) else texts[:1])
    own = next((each for each in cause.measured_slices if about and each.key() == about.key()), None)
    payer = own or _pays_most(cause.measured_slices)
    if cause.conclusion_hidden:
        return "The slice that most surely pays for privacy is hidden by --min-cell, and so is its cause."
    if payer is None:
        return f"Over {cause.runs} runs, no slice pays a clear cost for privacy, so there is no cause to name."
    basis = "The intervals cover" if cause.is_of_one_model else "These are means of"
    return f"{cause_in_words(payer, cause.unit)} {basis} {cause.runs} runs."


def under_attack(attack: Robustness) -> str:
    """What the largest radius does, overall and to the worst slice."""
    last, metric = attack.results[-1], attack.clean.headline
    level = metric.unit.level
    if last.masked_gradients:
        return f"The attack was obstructed by masked gradients, so the robust {metric.noun} shown is too good to trust."
    text = (
        f"An attack of {last.norm} radius {last.radius:.3g} takes {metric.noun} from {level(attack.clean.quality)} "
        f"to {level(last.overall.quality)}"
    )
    if (worst := worst_slice(large_enough(last.measured_slices))) is not last.overall:
        text += f", and for {worst.title} from {level(worst.clean)} to {level(worst.quality)}"
    text += "."
    if (of_baseline := last.overall.estimate().baseline) is not None:
        text += f" The baseline {'keeps' if metric.better == 'higher' else 'goes to'} {level(of_baseline)}."
    return text


def what_leaks(membership: Membership) -> str:
    """How well the best attack does, and on whom."""
    best = max(membership.attacks, key=lambda attack: attack.auc or 0)
    if not clearly_above(best.ci, 0.5):
        return f"No attack clearly beat guessing (AUC {best.auc:.3f}). That is no evidence of privacy; only ε is."
    worst = max((*best.by_class, *best.by_group), key=lambda each: each.ci or (0, 0), default=best)
    return f"Membership leaks: {best.attack} reaches an AUC of {best.auc:.3f}, and {worst.auc:.3f} for {worst.title}."


def _next_step(figures: Figures) -> str | None:
    """Nothing is advised here that was not tested."""
    disparity, epsilon = figures.disparity, figures.privacy.epsilon
    assert disparity is not None
    parts: Sequence[Disparity] = disparity.by_label or ()
    needs_help = any(
        _auc_cost(each) if each.judged_by else each.collapsed is not None or _pays_most(each.measured_slices)
        for each in (disparity, *parts)
    )
    if not needs_help or epsilon is None or disparity.overall.perplexity is not None:  # `remedy` needs a label.
        return None
    return f"No tested repair is shown. `dpaudit remedy` tests those that suit this data, at ε = {rounded_up(epsilon)}."


def findings(figures: Figures, cause: Cause | None = None, repair: Repair | None = None) -> list[str]:
    """The sentences that lead an audit."""
    disparity = figures.disparity
    assert disparity is not None
    found: list[str | None] = [who_is_hurt(disparity), what_was_gained(disparity)]
    payer = _pays_most(disparity.measured_slices)
    if disparity.judged_by:
        payer = disparity.overall if _auc_cost(disparity) else None
        found += [_level(disparity), decision(disparity)]
    if cause:
        found.append(measured_cause(cause, payer))
    elif payer:
        found.append("The cause was not measured. `--explain` splits the cost between clipping and noise.")
    found.append(conclusion(repair) if repair else _next_step(figures))
    if not disparity.judged_by:
        found += [_auc_cost(disparity), decision(disparity)]
    if figures.attack:
        found.append(under_attack(figures.attack))
    if figures.membership:
        found.append(what_leaks(figures.membership))
    return [sentence for sentence in found if sentence]
