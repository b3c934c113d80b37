"""Naming the likeliest slip behind a noise multiplier that is too low."""

import math

from dpaudit.verification.observation import Observation, ProbedStep


def _is_near(value: float, target: float | None, step: ProbedStep) -> bool:
    assert step.multiplier and step.multiplier_range
    slack = 0.04 + (step.multiplier_range[1] / step.multiplier - 1) / 2
    return target is not None and abs(math.log(value / target)) < slack


def cause_of_low_noise(step: ProbedStep, claimed: float, clip: float | None, batch_size: float | None) -> str:
    """`clip` is the clip norm that the script means to use, if that is known."""
    assert step.multiplier
    ratio = step.multiplier / claimed
    if ratio < 1e-4:
        return "next to none is added, or all weights of a tensor get the same draw"
    moved = [part for part in step.by_tensor if part > 0.01 * step.sensitivity]
    if len(moved) > 1 and max(moved) < 1.02 * min(moved) and _is_near(ratio, len(moved) ** -0.5, step):
        return f"each of {len(moved)} tensors is clipped by itself, but the noise is that of one"
    if (
        batch_size
        and batch_size > 3
        and (_is_near(ratio, 1 / batch_size, step) or _is_near(ratio, 1 / step.records, step))
    ):
        return "the noise is divided by the batch size twice"
    # An optimizer is usually handed the mean gradient, from which the clip norm in use follows.
    used = step.sensitivity * batch_size if step.is_gradient and batch_size else None
    if clip and used and _is_near(ratio, clip / used, step):
        return f"records are clipped to {used:.3g}, not the {clip:g} that the noise is for; is a clip argument ignored?"
    if _is_near(ratio, clip or used, step):
        return "the noise is scaled by the clip norm twice (zC², not zC)"
    if _is_near(1 / ratio, clip or used, step):
        return f"the noise is not scaled to the clip norm of {clip or used:.3g}; is a clip argument ignored?"
    return "the noise is too small for the clip norm in use; is a noise or clip argument ignored?"


def cause_of_no_noise(seen: Observation) -> str:
    """For a step that has none at all."""
    if seen.uses_closure:
        return "the optimizer's closure computes the gradient again, which erases the noise"
    if seen.opacus.noise_multiplier and not seen.opacus.was_stepped:
        return "the script steps the original optimizer, and not the one that make_private returned"
    return "none is added, or it is overwritten before the step"
