"""`verify`: running someone else's script under watch, and judging its claim."""

import math

from dpaudit import progress
from dpaudit.config.settings import Settings
from dpaudit.errors import InputError
from dpaudit.privacy.accounting import spent
from dpaudit.privacy.other_bounds import shuffled_batches_epsilon
from dpaudit.privacy.statement import USUAL_DELTA, Privacy
from dpaudit.results import Check, worst_verdict
from dpaudit.verify.checks import CHECKS, Claimed, Evidence, Measured, Sampler, VerifyResult, sampler_of
from dpaudit.verify.launch import launch
from dpaudit.verify.observation import Observation, ProbedStep

# Any other fault leaves no ε at all.
_PRICED = {"noise_multiplier", "sampling", "sample_rate", "accounting"}
_LEAST_MULTIPLIER = 0.1  # Below this, an ε would be in the thousands, and slow to find.
_RANGE_IN_INTERVALS = 2.4  # A probed step's range, in widths of a 95% interval.


def observe(script: str, settings: Settings) -> Observation:
    """What the script does in its first steps. If it crashes, its own error is raised."""
    with progress.task("Measuring the script", 1):
        ended = launch(script, settings)
    if ended.code is None:
        reason = f"the time limit of {settings.time_limit:g} s ran out; raise --time-limit"
        return Observation(ending="unfollowed", reason=reason)
    observation = Observation.model_validate_json(ended.observation) if ended.observation else None
    if observation and observation.ending != "crashed":
        return observation
    said = (observation and observation.reason) or ended.last_words or f"it ended with code {ended.code}"
    raise InputError(f"{settings.module or script} failed: {said}")


def judge(script: str, seen: Observation, settings: Settings) -> VerifyResult:
    """The checks, with the claim and the measurements side by side. A stated figure overrules the script's own."""
    claim = _claim(seen, settings)
    sampler = sampler_of(seen.batches, settings.records, claim.sample_rate)
    evidence = Evidence(seen, claim, sampler, heard=settings.sigma is None)
    if seen.steps:
        checks = [check(evidence).replace(rule=rule) for rule, check in CHECKS.items()]
    else:
        reason = seen.reason or "no step was seen in which an nn.Module's weights were trained by autograd"
        checks = [Check(rule="followed", limit=0, value=None, ci=None, verdict="inconclusive", reason=reason)]
    return VerifyResult(
        verdict=worst_verdict([check.verdict for check in checks]) or "inconclusive",
        claimed=claim,
        measured=_measured(evidence, checks),
        checks=checks,
        privacy=Privacy.unknown("a script's first steps can refute an ε, but cannot prove one"),
        setup={"script": " ".join([script, *settings.args])},
    )


def _claim(seen: Observation, settings: Settings) -> Claimed:
    opacus = seen.opacus
    heard_noise, heard_rate = opacus.history[0] if opacus.history else (opacus.noise_multiplier, None)
    z, rate = settings.sigma or heard_noise, settings.sample_rate or heard_rate
    steps = settings.steps or (settings.epochs and rate and math.ceil(settings.epochs / rate)) or opacus.steps
    is_assumed = not steps
    steps = int(steps or (math.ceil(1 / rate) if rate else 0))
    delta = settings.delta or opacus.delta or USUAL_DELTA
    return Claimed(
        source="options" if settings.sigma else "none" if z is None else "opacus",
        noise_multiplier=z,
        sample_rate=rate,
        steps=steps or None,
        steps_assumed=is_assumed,
        delta=delta,
        clip=settings.clip or opacus.clip,
        epsilon=_poisson_epsilon(z, rate, steps, delta) if z and rate else None,
    )


def _measured(evidence: Evidence, checks: list[Check]) -> Measured:
    sampler, seen = evidence.sampler, evidence.seen
    value = next((check.value for check in checks if check.rule == "noise_multiplier"), None)
    step = next((each for each in seen.steps if each.multiplier is not None and each.multiplier == value), None)
    failed = {check.rule for check in checks if check.verdict == "fail"}
    passed = {check.rule for check in checks if check.verdict == "pass"}
    if step is None and evidence.claim.noise_multiplier is None and "clipping" in passed:
        step = min((each for each in seen.steps if each.multiplier), key=_roughness, default=None)
    z = step.multiplier if step else None
    if "noise_multiplier" in failed and (step is None or "clipping" in failed):
        z, step = 0.0, None
    found = Measured(noise_multiplier=z, sampling=sampler.kind, sample_rate=sampler.rate, steps_watched=seen.updates)
    found = found.with_known(sample_rate_ci=sampler.rate_ci, records=sampler.population)
    if step and z:
        margin = _roughness(step) ** (1 / _RANGE_IN_INTERVALS)
        found = found.replace(
            noise_multiplier_ci=(z / margin, z * margin), sensitivity=step.sensitivity, noise=step.noise
        )
    if failed - _PRICED or (z is not None and z < _LEAST_MULTIPLIER):
        return found.replace(implied_epsilon=None, reason="with these faults, no useful ε follows")
    epsilon = _implied(z, sampler, evidence.claim, failed) if z else None
    return found.replace(implied_epsilon=epsilon).with_known(reason=None if epsilon else "too little was measured")


def _roughness(step: ProbedStep) -> float:
    assert step.multiplier and step.multiplier_range
    return step.multiplier_range[1] / step.multiplier


def _implied(z: float, sampler: Sampler, claim: Claimed, failed: set[str]) -> float | None:
    """A claimed figure stands wherever the measured one does not refute it."""
    z = z if "noise_multiplier" in failed else claim.noise_multiplier or z
    rate = sampler.rate if "sample_rate" in failed else claim.sample_rate or sampler.rate
    if not rate or claim.steps is None:
        return None
    if sampler.kind == "shuffle" and sampler.rate and sampler.population and sampler.batch_size:
        epochs = math.ceil(claim.steps / math.ceil(sampler.population / sampler.batch_size))
        return max(shuffled_batches_epsilon(z, epochs, claim.delta), claim.epsilon or 0)
    return _poisson_epsilon(z, rate, claim.steps, claim.delta) if sampler.kind == "poisson" else None


def _poisson_epsilon(z: float, rate: float, steps: int, delta: float) -> float | None:
    try:
        return spent(((z, min(1.0, rate), steps),), delta).epsilon
    except InputError:
        return None
