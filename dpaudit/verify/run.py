"""`verify`: running someone else's script under watch, and judging its claim."""

import math

from dpaudit import progress
from dpaudit.config.settings import Settings
from dpaudit.errors import InputError
from dpaudit.privacy.other_bounds import shuffled_batches_epsilon
from dpaudit.privacy.statement import Privacy
from dpaudit.results import Check, worst_verdict
from dpaudit.verify.checks import CHECKS, worst_probe
from dpaudit.verify.evidence import LEAST_MULTIPLIER, NO_CLAIM, Evidence, epsilon_of
from dpaudit.verify.launch import launch
from dpaudit.verify.observation import Observation
from dpaudit.verify.result import Measured, VerifyResult

# Any other fault leaves no ε at all.
_PRICED = {"noise_multiplier", "sampling", "sample_rate", "accounting"}


def observe(script: str, settings: Settings) -> Observation:
    """What the script does. If it crashes before a step is measured, its own error is raised."""
    with progress.task("Measuring the script", 1):
        ended = launch(script, settings)
    if ended.code is None:
        reason = f"the time limit of {settings.time_limit:g} s ran out; raise --time-limit"
        return Observation(ending="unfollowed", reason=reason)
    observation = Observation.model_validate_json(ended.observation) if ended.observation else None
    if observation and observation.ending != "crashed":
        return observation
    said = (observation and observation.reason) or ended.last_words or f"it ended with code {ended.code}"
    if observation and observation.probes:
        return observation.replace(reason=said)
    raise InputError(f"{settings.module or script} failed: {said}")


def judge(script: str, seen: Observation, settings: Settings) -> VerifyResult:
    """The checks, with the claim and the measurements side by side. If the script crashed, only a fault is reported."""
    if seen.has_unfollowed_rounds:
        reason = "local steps seem to be noised together, and no user could be added to a round or removed from it"
        seen = seen.replace(probes=[], data=[], reason=reason)
    evidence = Evidence(seen, settings)
    checks = [check(evidence).replace(rule=rule) for rule, check in CHECKS.items()] if seen.probes else []
    if not (seen.probes and seen.is_followed):
        checks.append(evidence.unless(_why_unfollowed(seen)).replace(rule="followed"))
    verdict = worst_verdict([check.verdict for check in checks]) or "inconclusive"
    if seen.ending == "crashed" and verdict != "fail":
        raise InputError(f"{settings.module or script} failed: {seen.reason}")
    return VerifyResult(
        verdict=verdict,
        claimed=evidence.claim,
        measured=_measured(evidence, checks),
        checks=checks,
        privacy=Privacy.unknown("measuring a script can refute an ε, but cannot prove one"),
        setup={"script": " ".join([script, *settings.args])},
    )


def _why_unfollowed(seen: Observation) -> str:
    if seen.has_gradients and not seen.updates and not seen.reason:
        return "no weight ever moves, as with a learning rate of 0 or an optimizer that holds other weights"
    if not seen.has_gradients and not seen.reason:
        return "the script takes no gradient with autograd, so no step could be followed"
    return seen.reason or "no step was seen in which a model's weights were trained"


def _measured(evidence: Evidence, checks: list[Check]) -> Measured:
    sampler, seen = evidence.sampler, evidence.seen
    failed = {check.rule for check in checks if check.verdict == "fail"}
    noise = next((check for check in checks if check.rule == "noise_multiplier"), None)
    probe = worst_probe(evidence) if noise and (noise.limit or noise.reason == NO_CLAIM) else None
    z = probe.multiplier if probe else None
    if "clipping" in failed or ("noise_multiplier" in failed and not any(each.noise for each in seen.probes)):
        z, probe = 0.0, None
    found = Measured(
        noise_multiplier=z,
        sampling=sampler.kind,
        sample_rate=sampler.rate,
        steps_watched=seen.updates,
        steps_probed=len(seen.probes),
        is_whole_run=seen.ending == "finished",
    )
    found = found.with_known(sample_rate_ci=sampler.rate_ci, records=sampler.population)
    if probe and z:
        margin = math.exp(1.96 * probe.error)
        found = found.replace(
            noise_multiplier_ci=(z / margin, z * margin), sensitivity=probe.sensitivity, noise=probe.noise
        )
    if failed - _PRICED or (z is not None and z < LEAST_MULTIPLIER):
        return found.replace(implied_epsilon=None, reason="with these faults, no useful ε follows")
    if not z or (not failed and any(check.verdict != "pass" for check in checks)):
        return found.replace(implied_epsilon=None, reason="too little was measured")
    if not failed:
        return _as_claimed(found, evidence)
    epsilon = _implied(z, evidence, failed)
    return found.replace(implied_epsilon=epsilon).with_known(reason=None if epsilon else "no useful ε follows")


def _as_claimed(found: Measured, evidence: Evidence) -> Measured:
    """No fault was found, so the claim stands as far as the run was watched."""
    claim, watched = evidence.claim, evidence.steps_taken
    if claim.sample_rate == 1:
        watched = max((each.most_uses or each.steps for each in evidence.seen.data), default=0)
    if found.is_whole_run and claim.epsilon:
        return found.replace(implied_epsilon=claim.epsilon)
    if found.is_whole_run or not (claim.noise_multiplier and claim.sample_rate):
        return found.replace(implied_epsilon=None, reason="no useful ε follows")
    epsilon = epsilon_of([(claim.noise_multiplier, claim.sample_rate, watched)], claim.delta)
    reason = f"it is undecided beyond the {found.steps_watched:,} steps that were watched"
    return found.replace(
        implied_epsilon=None, watched_epsilon=claim.epsilon if claim.steps_assumed else epsilon, reason=reason
    )


def _implied(z: float, evidence: Evidence, failed: set[str]) -> float | None:
    """A claimed figure stands wherever the measured one does not refute it."""
    claim, sampler = evidence.claim, evidence.sampler
    z = z if "noise_multiplier" in failed else claim.noise_multiplier or z
    rate = sampler.rate if "sample_rate" in failed else claim.sample_rate or sampler.rate
    steps = max(claim.steps or 0, evidence.steps_taken + evidence.seen.claim.stored_steps)
    if not rate or not steps:
        return None
    if claim.sample_rate == 1:
        uses = max(each.most_uses or 0 for each in evidence.seen.data)
        epsilon = epsilon_of([(z, 1.0, max(claim.steps or 0, uses))], claim.delta)
    elif sampler.kind == "shuffle" and sampler.population and sampler.batch_size:
        epochs = math.ceil(steps / math.ceil(sampler.population / sampler.batch_size))
        epsilon = shuffled_batches_epsilon(z, epochs, claim.delta)
    else:
        epsilon = epsilon_of([(z, rate, steps)], claim.delta) if sampler.kind == "poisson" else None
    heard = epsilon_of(evidence.accountant.history, claim.delta) if evidence.accountant else None
    return epsilon and max(epsilon, heard or 0, claim.epsilon or 0)
