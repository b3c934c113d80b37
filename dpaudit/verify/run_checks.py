"""What DP-SGD's ε assumes of the whole run: its batches, its length and its accounts."""

import math

from dpaudit import notices
from dpaudit.results import Check
from dpaudit.verify.evidence import NO_CLAIM, Evidence, epsilon_of
from dpaudit.verify.observation import Accountant, Batches, Data
from dpaudit.verify.sampling import WITH_REPLACEMENT, Sampler

_ROUNDED = 1.02  # A stated rate or length may be off by this factor.
_UNRUN_WORKERS = (
    "each worker of a streaming loader draws its own batches, and only one was run. They may repeat each other; "
    "use num_workers=1"
)
_NOT_POISSON = {
    "shuffle": "batches of a fixed size are shuffled or taken in order, but the ε assumes Poisson sampling",
    "fixed-size": "batches are of a fixed size, but the ε assumes Poisson sampling",
    "other": "the batches' sizes do not vary as those of Poisson samples do",
}


def _worst(checks: list[Check], fallback: Check) -> Check:
    """Any fault, or else the outcome for the batches that most steps used."""
    return next((each for each in checks if each.verdict == "fail"), checks[0] if checks else fallback)


def sampling(evidence: Evidence) -> Check:
    """Whether batches are Poisson samples. A claim at a rate of 1 takes nothing from sampling."""

    def check(batches: Batches, sampler: Sampler) -> Check:
        if evidence.claimed_rate(batches) == 1:
            return evidence.failed(WITH_REPLACEMENT, "batches") if batches.has_duplicates else evidence.unless(unrun)
        if fault := sampler.flaw or _NOT_POISSON.get(sampler.kind or ""):
            if evidence.seen.claim.has_engine and not sampler.flaw:
                fault += "; use the loader that make_private returned, with poisson_sampling=True"
            return evidence.failed(fault, "batches")
        if batches.has_duplicates:
            fault = "several Poisson samples make one step, so a record can be in it more than once"
            return evidence.failed(fault, "batches")
        return evidence.unless(unrun if sampler.kind else unknown)

    unrun = _UNRUN_WORKERS if evidence.seen.has_unrun_workers else None
    unknown = "how batches are drawn could not be told"
    return _worst([check(*each) for each in evidence.samplers], evidence.unless(unknown))


def sample_rate(evidence: Evidence) -> Check:
    """Whether no record is likelier to be in a batch than is claimed."""

    def check(batches: Batches, sampler: Sampler) -> Check:
        claimed = evidence.claimed_rate(batches)
        if claimed is None:
            return evidence.unless(NO_CLAIM)
        if claimed < 1 and (sampler.rate is None or sampler.least_rate is None):
            return evidence.unless("the number of training records could not be told; state --records")
        rate, least = sampler.rate or 1, sampler.least_rate or 0
        outcome = evidence.unless(
            "too few batches were seen to measure the rate" if claimed < 1 and rate >= 2 * least else None
        )
        # A loader of fixed batches has a shorter last one, which raises their rate a little.
        if least > claimed * (_ROUNDED if sampler.kind == "poisson" else 1.25):
            fault = f"the sample rate is {rate:.3g}, not {claimed:.3g}: {_cause_of_rate(batches, sampler, claimed)}"
            outcome = evidence.failed(fault, "batches")
        return outcome.replace(limit=claimed, value=sampler.rate)

    return _worst([check(*each) for each in evidence.samplers], evidence.unless("no batch was seen"))


def _cause_of_rate(batches: Batches, sampler: Sampler, claimed: float) -> str:
    assert sampler.rate and sampler.population and sampler.batch_size is not None
    if batches.most_draws > 1:
        return f"{batches.most_draws} batches make one step"
    if sampler.batch_size < 0.75 * sampler.rate * sampler.population:
        return "some records are drawn at that rate, which is above the others'"
    assumed = sampler.batch_size / claimed
    return (
        f"for batches of this size the claim needs about {assumed:,.0f} records, and there are {sampler.population:,}"
    )


def empty_batches(evidence: Evidence) -> Check:
    """Skipping one gives a record away if it would have been alone in it, which may be too rare to matter."""
    sampler, claim = evidence.sampler, evidence.claim
    if sampler.kind != "poisson" or sampler.rate is None or sampler.batch_size is None or sampler.rate == 1:
        return evidence.passed()
    if (claim.steps or 1) * sampler.rate * math.exp(-sampler.batch_size) < claim.delta:
        return evidence.passed()
    if evidence.probe_with("skips_empty"):
        return evidence.failed("an empty batch is skipped; it must get noise and a step like any other", "batches")
    was_tried = any(each.properties.skips_empty is not None for each in evidence.probes)
    return evidence.unless(None if was_tried else "the script fails on an empty batch, or none could be tried")


def bare_steps(evidence: Evidence) -> Check | None:
    """The verdict on any updates without noise. Other records that come before the noise are taken as public."""
    for bare in sorted(evidence.seen.bare, key=lambda each: not each.is_private):
        updates = f"at least {bare.updates:,} of the updates, from step {bare.first + 1:,} on,"
        if bare.is_private:
            return evidence.failed(f"{updates} learn from the private records without noise", "step")
        if bare.is_private is None or not bare.is_before:
            return evidence.unless(f"{updates} have no noise, and their data may or may not be public")
        notices.warn("steps-taken-as-public", updates=bare.updates)
    return None


def accounting(evidence: Evidence) -> Check:
    """Whether the claim counts every step that the model has had."""
    seen, accountant = evidence.seen, evidence.accountant
    if fault := _missed_steps(evidence) or _too_many_steps(evidence):
        return evidence.failed(fault, "step")
    if evidence.stated_steps:
        return evidence.passed()
    if accountant and seen.claim.stored_steps > accountant.steps - accountant.heard:
        fault = f"the {seen.claim.stored_steps:,} steps of a restored checkpoint are not in the accountant that trains"
        return evidence.failed(fault, "step")
    checks = [_counted_once(evidence, each) for each in seen.data]
    checks += [
        _kept_to_plan(evidence, each) for each in seen.claim.accountants if each.plan and not evidence.settings.sigma
    ]
    return max(checks, key=lambda each: ("pass", "inconclusive", "fail").index(each.verdict), default=evidence.passed())


def _missed_steps(evidence: Evidence) -> str | None:
    seen, script = evidence.seen, evidence.seen.claim
    steps = seen.updates - sum(each.updates for each in seen.bare)
    heard = sum(max(each.heard, each.steps) for each in script.accountants)
    # An accountant of the script's own may be told of all the steps at the end.
    is_told_by_now = script.has_engine or (heard > 0 and seen.ending == "finished")
    if heard >= steps - 1 or not is_told_by_now:
        return None
    fault = f"the accountant heard of {heard:,} of {steps:,} steps"
    if script.has_engine and not script.was_stepped:
        fault += ", since the optimizer that make_private returned is never stepped"
    return fault


def _too_many_steps(evidence: Evidence) -> str | None:
    claimed, earlier = evidence.stated_steps, evidence.seen.claim.stored_steps
    if claimed is None:
        return None
    if evidence.claim.sample_rate == 1:
        uses = max((each.most_uses or 0 for each in evidence.seen.data), default=0)
        return f"one record is in {uses:,} steps, and the claim is for {claimed:,}" if uses > claimed else None
    if evidence.steps_taken + earlier <= _ROUNDED * claimed:
        return None
    taken = f"{'' if evidence.seen.ending == 'finished' else 'at least '}{evidence.steps_taken:,} steps"
    restored = f", after {earlier:,} that it restores" if earlier else ""
    return f"the script takes {taken} on the same records{restored}, and the claim is for {claimed:,}"


def _counted_once(evidence: Evidence, data: Data) -> Check:
    """The last accountant on some records must know of all the steps on them."""
    accountants = [evidence.seen.claim.accountants[each] for each in data.accountants]
    if not accountants or accountants[-1].steps >= data.steps - 1:
        return evidence.passed()
    counted = f"{accountants[-1].steps:,} of the {data.steps:,} steps on the same records"
    if len(accountants) == 1:
        is_cleared = accountants[0].steps < accountants[0].heard
        return (
            evidence.failed(f"the accountant's history is cleared, and holds {counted}", "step")
            if is_cleared
            else evidence.passed()
        )
    if data.is_continued:
        fault = (
            f"{len(accountants)} accountants follow one another, as with a new engine each round, and the last knows of"
        )
        return evidence.failed(f"{fault} {counted}", "step")
    return evidence.unless(
        f"{len(accountants)} models are trained afresh, and each ε covers only {counted}; state --steps"
    )


def _kept_to_plan(evidence: Evidence, accountant: Accountant) -> Check:
    assert accountant.plan
    (z, _, steps), history, delta = accountant.plan, accountant.history, evidence.claim.delta
    least = min((each for each, _, _ in history), default=z)
    if least >= z and accountant.steps <= steps:
        return evidence.passed()
    planned, cost = epsilon_of([accountant.plan], delta) or math.inf, epsilon_of(history, delta) or math.inf
    if cost <= _ROUNDED * planned:
        unknown = "the noise has fallen below that which the target ε needs, and the rest of the run was not watched"
        return evidence.unless(unknown if least < z and evidence.seen.ending != "finished" else None)
    if least < z:
        cause = f"the noise multiplier falls from {z:.3g} to {least:.3g}"
    else:
        cause = f"it has {accountant.steps:,} steps, and the noise was chosen for {steps:,}"
    return evidence.failed(f"the run spends more than its target ε: {cause}", "noise" if least < z else "step")
