"""Naming the slip behind a fault. A cause is named only where the measurements single it out."""

import math

from dpaudit.verify.evidence import Evidence
from dpaudit.verify.observation import Observation, Probe

# Each with the key of the script's line.
COUPLINGS = {
    "displacing": ("batches are cut to a largest size, so one more record pushes another out", "batches"),
    "inputs": ("one record changes the others' inputs, as with statistics of the batch or mixup", "batches"),
    "padding": (
        "one record's length changes the others' outputs: they are padded to the longest, with no mask",
        "model",
    ),
    "outputs": ("one record changes the model's output for the others, as with BatchNorm", "model"),
    "loss": (
        "one record changes the others' gradients before they are clipped, as when the loss compares records or "
        "divides by a total of the batch",
        "model",
    ),
    "microbatches": (
        "microbatches are clipped as a whole, so one record can move the sum by twice the clip norm",
        "step",
    ),
    "sum": ("a record's effect depends on the others: gradients are clipped after they are summed or averaged", "step"),
}
CARRIED = {
    "sum": "a record is still in the next update, without its noise: a sum is not reset between steps",
    "clip": "the size of later steps' noise follows the records without noise, as when their norms set the clip norm",
    "other": "a record changes the next step other than through the noised sum",
}


def of_low_noise(evidence: Evidence, probe: Probe, claimed: float, is_unbounded: bool) -> str:
    """Why the noise multiplier is below the claim."""
    if is_unbounded:
        return "without a clip, no amount of noise is enough"
    if not probe.multiplier:
        return "some weights that a record moves get none"
    if probe.properties.coupling:
        return COUPLINGS[probe.properties.coupling][0]
    ratio = probe.multiplier / claimed
    lone = [each for each in probe.lone_multipliers if each]
    if lone and probe.multiplier < 0.95 * min(lone):
        return "gradients of an ordinary size move the sum further than huge ones do, so the clip is worked out wrongly"
    if probe.noised_updates > 1 and _is_near(ratio, probe.noised_updates**-0.5, probe):
        return f"one batch is used for {probe.noised_updates} steps"
    rows = probe.rows_per_record
    if rows > 1 and (_is_near(ratio, 1 / rows, probe) or (ratio > 1 / rows and not _agree(lone))):
        return f"a record makes {rows} rows, which are clipped one by one and not together"
    if parts := clipped_parts(probe):
        if _is_near(ratio, parts**-0.5, probe):
            return f"each of {parts} tensors or layers is clipped by itself, but the noise is that of one"
        return f"each of {parts} tensors or layers is clipped by itself, and the noise is too small for all of them"
    if len(lone) > 1 and not _agree(lone):
        return "huge gradients are not all clipped to one length, so their norm is wrong or leaves out some weights"
    return _of_scale(evidence, probe, claimed)


def _of_scale(evidence: Evidence, probe: Probe, claimed: float) -> str:
    """The clip works, so the noise or the clip norm has the wrong size."""
    assert probe.multiplier
    ratio, clip, size = probe.multiplier / claimed, evidence.claim.clip, evidence.sampler.batch_size or 1
    # The noise is added to the sum or to the mean.
    units = [1.0, size] if size > 3 else [1.0]
    slack = 0.05 + 2 / math.sqrt(size * max(1, evidence.steps_taken))
    if clip and not any(_is_near(probe.sensitivity * each, clip, probe, slack * (each > 1)) for each in units):
        for unit in units:
            if _is_near(probe.noise * unit, claimed * clip, probe, slack * (unit > 1)):
                used = f"a record counts for {probe.sensitivity * unit:.3g}, not the {clip:g} that the noise is for"
                return f"{used}; is a clip argument ignored, or a record weighted after its clip?"
    norms = [clip] if clip else [probe.sensitivity * each for each in units]
    guesses = {
        "the noise is divided by the batch size twice": size > 3 and _is_near(ratio, 1 / size, probe, slack),
        "the noise is divided by the square root of the batch size": size > 3
        and _is_near(ratio, size**-0.5, probe, slack / 2),
        "the noise is scaled by the clip norm twice (zC², not zC)": any(_is_near(ratio, each, probe) for each in norms),
        "the noise is not multiplied by the clip norm": any(_is_near(ratio, 1 / each, probe) for each in norms),
        "the noise's variance and its standard deviation are mixed up": any(
            _is_near(probe.multiplier * norm, (claimed * norm) ** power, probe)
            for norm in norms[:1]
            for power in (0.5, 2)
        ),
    }
    figures = f"one record moves the sum by {probe.sensitivity:.3g}, and the noise on it is {probe.noise:.3g}"
    fitting = [guess for guess, fits in guesses.items() if fits]
    return f"{figures}, as when {' or '.join(fitting)}" if fitting and probe is evidence.probes[0] else figures


def clipped_parts(probe: Probe) -> int | None:
    """How many parts of the gradient have one length for any huge gradient, if there are several."""
    if len(probe.by_tensor) < 2 or len(probe.by_tensor[0]) != len(probe.by_tensor[1]):
        return None
    parts, pending = 0, (0.0, 0.0)
    for first, second in zip(*probe.by_tensor[:2], strict=True):
        pending = math.hypot(pending[0], first), math.hypot(pending[1], second)
        if min(pending) and max(pending) < (1 + 2e-5) * min(pending):
            parts, pending = parts + 1, (0.0, 0.0)
    return parts if parts > 1 and not any(pending) else None


def of_no_noise(seen: Observation) -> str:
    """Why there is none at all."""
    if seen.uses_closure and "noise" in seen.lines:
        return "it is overwritten before the step, as when the optimizer's closure computes the gradient again"
    if seen.claim.noise_multiplier and not seen.claim.was_stepped and "noise" not in seen.lines:
        return "the script steps the original optimizer, and not the one that make_private returned"
    return "what is drawn never reaches the weights" if "noise" in seen.lines else "none is drawn"


def _agree(values: list[float]) -> bool:
    return max(values, default=0) < 1.0003 * min(values, default=1)


def _is_near(value: float, target: float, probe: Probe, slack: float = 0.0) -> bool:
    return abs(math.log(value / target)) < 0.005 + slack + 3 * probe.error
