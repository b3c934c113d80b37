"""What DP-SGD's ε assumes of each step, set against the probes. What was not measured never passes."""

import itertools
import math
from collections.abc import Callable

from dpaudit import notices
from dpaudit.errors import listing
from dpaudit.results import Check
from dpaudit.verify import causes, run_checks
from dpaudit.verify.evidence import NO_CLAIM, Evidence
from dpaudit.verify.observation import Probe

_TOLERANCE = 0.03
_ERRORS = 5.0  # An estimate is this many standard errors off less than once in a million times.
_WIDEST_ERROR = 0.045
_UNBOUNDED = 5.0  # The growth of a shift, for a gradient a hundred times as long.
_NOT_NORMAL = 0.4  # In the excess kurtosis of a difference of two draws.


def _obstacle(evidence: Evidence) -> str | None:
    """Why a probe's shift would not be the most that a record can do."""
    probes = evidence.probes
    if any(each.properties.is_linear is False for each in probes):
        return "the place where the noise is added was not found, and the update is not linear in it, as with Adam"
    if any(each.properties.is_steady is False for each in probes):
        return "some random draw of the script's follows the batch's size, so two batches cannot be compared"
    if not probes[0].is_resolved:
        return "one record moves the weights by less than their rounding"
    return None


def _is_low(evidence: Evidence, probe: Probe) -> bool:
    claimed = evidence.claimed_noise(probe)
    if probe.multiplier is None or claimed is None or not probe.is_resolved:
        return False
    return probe.multiplier * math.exp(_ERRORS * probe.error) < (1 - _TOLERANCE) * claimed


def _is_unbounded(evidence: Evidence, probe: Probe) -> bool:
    """A tiny gradient may still be growing toward its clip norm, but then it is within the claim."""
    growth = probe.properties.growth or 0
    return growth > _UNBOUNDED and (_is_low(evidence, probe) or growth > 90)


def _leaves_out_a_part(evidence: Evidence, probe: Probe) -> bool:
    """A true clip brings every huge gradient to one length. Then a small excess is no rounding of the claim."""
    lone, claimed = [each for each in probe.lone_multipliers if each], evidence.claimed_noise(probe)
    if probe.error or not probe.is_scaled or probe.properties.coupling or len(lone) < 2 or not claimed:
        return False
    return max(lone) > 1.0003 * min(lone) and max(lone) < 0.9995 * claimed and causes.clipped_parts(probe) is None


def _clipping(evidence: Evidence) -> Check:
    if obstacle := _obstacle(evidence):
        return evidence.unless(obstacle)
    for probe in evidence.probes:
        if _is_unbounded(evidence, probe):
            growth = probe.properties.growth
            fault = f"a gradient 100 times as long moves the update {growth:.3g} times as far"
            cause = "gradients are not clipped, or not all of them"
            if probe.properties.noise_follows_data and not probe.properties.is_noise_sparse:
                cause = "the clip norm grows with the gradients"
            return evidence.failed(f"{cause}: {fault}", "step", probe)
    if not any(each.is_scaled or each.properties.clip_binds for each in evidence.probes):
        return evidence.unless("the gradients do not come from autograd, and no record that was tried is clipped")
    return evidence.passed()


def worst_probe(evidence: Evidence) -> Probe | None:
    """The first that refutes the claimed noise, or else the one nearest to it."""
    measured = [each for each in evidence.probes if each.multiplier is not None and each.is_resolved]
    low = [each for each in measured if _is_low(evidence, each) or _leaves_out_a_part(evidence, each)]

    def top(probe: Probe) -> float:
        return (probe.multiplier or 0) * math.exp(_ERRORS * probe.error) / (evidence.claimed_noise(probe) or 1)

    return low[0] if low else min(measured, key=top, default=None)


def _noise(evidence: Evidence) -> Check:
    if not any(each.noise for each in evidence.probes):
        return _no_noise(evidence)
    if check := _wrong_kind_of_noise(evidence):
        return check
    probe = worst_probe(evidence)
    if (obstacle := _obstacle(evidence)) or probe is None:
        return evidence.unless(obstacle or "no record moved the update")
    claimed = evidence.claimed_noise(probe)
    if claimed is None:
        return evidence.unless(NO_CLAIM)
    assert probe.multiplier is not None
    if _is_low(evidence, probe) or _leaves_out_a_part(evidence, probe):
        cause = causes.of_low_noise(evidence, probe, claimed, _is_unbounded(evidence, probe))
        digits = 3 if _is_low(evidence, probe) else 5
        fault = f"the noise multiplier is {probe.multiplier:.{digits}g}, not {claimed:.{digits}g}: {cause}"
        return evidence.failed(fault, "noise", probe).replace(limit=claimed, value=probe.multiplier)
    unknown = "too few replays fitted in the time to measure the noise" if probe.error > _WIDEST_ERROR else None
    if any((each.properties.kurtosis or 0) > _NOT_NORMAL for each in evidence.probes):
        unknown = "the noise is not normal, and only the Gaussian mechanism's ε is checked"
    if probe.multiplier > 1.2 * claimed and not unknown and not evidence.probe_with("coupling"):
        notices.warn("more-noise-than-claimed", measured=probe.multiplier, claimed=claimed)
    return evidence.unless(unknown).replace(limit=claimed, value=probe.multiplier)


def _no_noise(evidence: Evidence) -> Check:
    seen = evidence.seen
    if evidence.probe_with("has_hidden_noise") or evidence.probe_with("has_same_noise"):
        return evidence.unless("the noise comes from no generator that could be drawn from afresh")
    is_meant_private = seen.claim.noise_multiplier or evidence.sampler.kind == "poisson" or "noise" in seen.lines
    if seen.ending == "stopped" and not is_meant_private:
        return evidence.unless("no step that was watched has noise. If it begins later, raise --time-limit")
    return evidence.failed(f"the update has no noise: {causes.of_no_noise(seen)}", "step")


def _wrong_kind_of_noise(evidence: Evidence) -> Check | None:
    if probe := evidence.probe_with("is_cut_off"):
        return evidence.failed(
            "the noise is cut off, so it is not normal, and some updates give a record away", "noise", probe
        )
    if any((each.properties.kurtosis or 0) < -_NOT_NORMAL for each in evidence.probes):
        return evidence.failed("the noise is not normal but bounded, as from rand in place of randn", "step")
    if _obstacle(evidence):
        return None
    if probe := evidence.probe_with("is_noise_sparse"):
        fault = "the batch decides which weights get noise, as when only the rows of an embedding that it uses do"
        return evidence.failed(fault, "noise", probe)
    if probe := evidence.probe_with("is_noise_shared"):
        if probe.error:
            return evidence.unless("fewer numbers are drawn than there are weights, as with a projection")
        return evidence.failed(
            "several weights get the same draw of noise, so their difference has none", "noise", probe
        )
    if probe := evidence.probe_with("noise_follows_data"):
        if probe.properties.has_other_noise:
            return evidence.unless(
                "the noise's size follows the batch, by way of a noised figure that was not followed"
            )
        return evidence.failed(
            "the noise depends on the batch's records, as when their own norms set the clip norm", "noise", probe
        )
    return None


def _records_apart(evidence: Evidence) -> Check:
    if obstacle := _obstacle(evidence):
        return evidence.unless(obstacle)
    coupled = [each for each in evidence.probes if each.properties.coupling]
    for probe in coupled:
        assert probe.properties.coupling
        cause, where = causes.COUPLINGS[probe.properties.coupling]
        if _is_low(evidence, probe) or not probe.noise:
            return evidence.failed(cause, where)
    for probe in coupled:
        assert probe.properties.coupling
        # Where groups are clipped, one record can turn one group round. Noise for twice the clip norm covers that.
        lone = max(filter(None, probe.lone_multipliers), default=0)
        if lone < 1.9 * (evidence.claimed_noise(probe) or math.inf):
            cause = causes.COUPLINGS[probe.properties.coupling][0]
            return evidence.unless(f"{cause}. No record that was tried broke the claim, but another may")
    if any(each.properties.is_editable is False for each in evidence.probes):
        return evidence.unless("no record could be added or removed, since the draw of a batch was not followed")
    if evidence.seen.is_scaled_on_data:
        return evidence.unless(
            "the features are scaled by the private records' own mean and deviation, or range, so each record changes "
            "all the others and the ε does not cover that; scale by constants or by public data"
        )
    return evidence.passed()


def _all_noised(evidence: Evidence) -> Check:
    if probe := evidence.probe_with("leaky_buffers"):
        buffers = listing(probe.properties.leaky_buffers, 3)
        return evidence.failed(f"the buffers {buffers} learn from the batch without noise", "model", probe)
    if not any(each.noise for each in evidence.probes):
        return evidence.unless("no noise was found to compare with")
    if probe := evidence.probe_with("unnoised"):
        weights = listing(probe.properties.unnoised, 3)
        fault = f"{weights} learn from the batch without noise, as by a second optimizer or a loop that leaves them out"
        return evidence.failed(fault, "step", probe)
    if evidence.seen.is_tuned_on_data:
        return evidence.failed("the clip norm is set from the private records' own gradients, without noise", "noise")
    if evidence.seen.is_steered_by_data:
        fault = "the learning rate follows a figure of the private batches without noise, such as the training loss"
        return evidence.failed(fault, "scheduler")
    if check := run_checks.bare_steps(evidence):
        return check
    if evidence.probe_with("has_other_path"):
        return evidence.unless(
            "some weights get no noise of their own, and may or may not learn from noised ones alone"
        )
    return evidence.passed()


def _fresh_noise(evidence: Evidence) -> Check:
    seen = evidence.seen
    where = "seed" if "seed in a step" in seen.lines else "noise"
    if evidence.probe_with("has_same_noise"):
        return evidence.failed("every step gets the same noise, which cancels between steps", where)
    if seen.repeated_noise is not None:
        fault = f"step {seen.repeated_noise + 1:,} gets the same noise as was drawn before, which cancels it"
        return evidence.failed(fault, where)
    if not any(each.noise for each in evidence.probes):
        return evidence.unless("no noise was found to compare with")
    if evidence.probe_with("has_fixed_seed"):
        notices.warn("script-seeded", where=seen.lines.get("seed", "the script"))
    return evidence.passed()


def _one_step_each(evidence: Evidence) -> Check:
    if obstacle := _obstacle(evidence):
        return evidence.unless(obstacle)
    for probe in evidence.probes:
        carried = probe.properties.carried
        # Adaptive clipping carries a noised count, whose noise may be added beyond torch's sight.
        if carried == "sum" or (carried in ("clip", "other") and not probe.properties.has_other_noise):
            return evidence.failed(causes.CARRIED[carried], "step")
    return evidence.unless(
        None if evidence.probe_with("carried") else "two noised steps in a row could not be replayed"
    )


def _divisor(evidence: Evidence) -> Check:
    if evidence.sampler.kind != "poisson" or evidence.sampler.rate == 1:
        return evidence.passed()
    if not any(each.noise for each in evidence.probes):
        return evidence.unless("no noise was found to compare with")
    if obstacle := _obstacle(evidence):
        return evidence.unless(obstacle)
    sized = [(each.effect, each.records) for each in evidence.probes if each.effect and each.records]
    pairs = [(a, b) for a, b in itertools.pairwise(sized) if a[1] != b[1]]
    divided = [abs(math.log(a[0] / b[0]) / math.log(b[1] / a[1]) - 1) < 0.02 for a, b in pairs]
    if evidence.probe_with("is_mean") or evidence.probe_with("size_in_update") or sum(divided) > len(pairs) / 2:
        fault = "the sum is divided by the batch's real size, which is private; divide by the expected size"
        return evidence.failed(fault, "step")
    follows_records = evidence.probe_with("is_noise_sparse") or evidence.probe_with("noise_follows_data")
    if evidence.probe_with("size_in_noise") and not follows_records:
        return evidence.failed(
            "the noise follows the batch's real size, which is private; use the expected size", "noise"
        )
    return evidence.unless("no two batches of different sizes were probed" if sized and not pairs else None)


CHECKS: dict[str, Callable[[Evidence], Check]] = {
    "clipping": _clipping,
    "noise_multiplier": _noise,
    "records_apart": _records_apart,
    "all_noised": _all_noised,
    "fresh_noise": _fresh_noise,
    "one_step_each": _one_step_each,
    "sampling": run_checks.sampling,
    "sample_rate": run_checks.sample_rate,
    "divisor": _divisor,
    "empty_batches": run_checks.empty_batches,
    "accounting": run_checks.accounting,
}
