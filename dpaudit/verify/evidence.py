"""What the checks judge by: the observation, and the claim that is read from it or stated."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from dpaudit.config.settings import Settings
from dpaudit.errors import InputError
from dpaudit.privacy.accounting import spent
from dpaudit.privacy.statement import USUAL_DELTA
from dpaudit.results import Check
from dpaudit.verify.observation import Accountant, Batches, Observation, Probe, Steps
from dpaudit.verify.result import Claimed
from dpaudit.verify.sampling import Sampler, sampler_of

NO_CLAIM = "no claim was found; state --sigma, --sample-rate, --steps and --delta"
LEAST_MULTIPLIER = 0.1  # Below this, an ε would be in the thousands, and slow to find.
_MOST_ENTRIES, _GRID = 12, 1.02


def epsilon_of(history: list[Steps], delta: float) -> float | None:
    """None if it is too large to work out. A long schedule's noise is rounded down to a few values."""
    if len(history) > _MOST_ENTRIES:
        rounded: Counter[tuple[float, float]] = Counter()
        for z, rate, steps in history:
            rounded[_GRID ** math.floor(math.log(z or 1e-9, _GRID)), rate] += steps
        history = [(z, rate, steps) for (z, rate), steps in rounded.items()]
    if not history or min(z for z, _, _ in history) < LEAST_MULTIPLIER:
        return None
    try:
        return spent(tuple((z, min(1.0, rate), steps) for z, rate, steps in history), delta).epsilon
    except InputError:
        return None


@dataclass(frozen=True)
class Evidence:
    """A figure that the `settings` state overrules the script's own."""

    seen: Observation
    settings: Settings

    @cached_property
    def probes(self) -> list[Probe]:
        """Those of the steps with noise, if there are any. Steps without are judged by whose data they use."""
        return [each for each in self.seen.probes if each.noise] or self.seen.probes

    def probe_with(self, name: str) -> Probe | None:
        """The first that has this property."""
        return next((each for each in self.probes if getattr(each.properties, name)), None)

    @cached_property
    def accountant(self) -> Accountant | None:
        """The one that counts the most steps."""
        counting = [each for each in self.seen.claim.accountants if each.history or each.plan]
        return max(reversed(counting), key=lambda each: each.steps, default=None)

    @property
    def steps_taken(self) -> int:
        """The most on any one set of records."""
        return max((each.steps for each in self.seen.data), default=0)

    @cached_property
    def stated_steps(self) -> int | None:
        """By --steps or --epochs."""
        settings, rate = self.settings, self._first_entry[1]
        return settings.steps or (math.ceil(settings.epochs / rate) if settings.epochs and rate else None)

    @property
    def _first_entry(self) -> tuple[float | None, float | None]:
        accountant = self.accountant
        z, rate, _ = (accountant.plan or accountant.history[0]) if accountant else (None, None, None)
        return self.settings.sigma or z or self.seen.claim.noise_multiplier or None, self.settings.sample_rate or rate

    @cached_property
    def claim(self) -> Claimed:
        """Without a plan or a stated length, a script claims the steps that its accountant has heard of."""
        settings, script, accountant = self.settings, self.seen.claim, self.accountant
        (z, rate), delta = self._first_entry, settings.delta or script.delta or USUAL_DELTA
        planned = self.stated_steps or (accountant.plan[2] if accountant and accountant.plan else None)
        steps = planned or (accountant.steps if accountant else self.steps_taken)
        history = [(z, rate, steps)] if z and rate and steps else []
        if accountant and not (planned or settings.sigma or settings.sample_rate):
            history = accountant.history
        return Claimed(
            source="options" if settings.sigma else "none" if z is None else script.library,
            noise_multiplier=z,
            sample_rate=rate,
            steps=steps or None,
            steps_assumed=not planned and self.seen.ending != "finished",
            delta=delta,
            clip=settings.clip or script.clip,
            epsilon=epsilon_of(history, delta),
        )

    def claimed_noise(self, probe: Probe) -> float | None:
        """A schedule changes it from step to step. An accountant that is told later is held to its least."""
        history = self.accountant.history if self.accountant else []
        least = min((z for z, _, _ in history), default=None)
        return self.settings.sigma or probe.heard or least or self.claim.noise_multiplier

    def claimed_rate(self, batches: Batches) -> float | None:
        """Each client may have its own."""
        return self.settings.sample_rate or batches.heard_rate or self.claim.sample_rate

    @cached_property
    def samplers(self) -> list[tuple[Batches, Sampler]]:
        """One for each way in which batches were drawn, the most used first."""
        every = sorted((each for data in self.seen.data for each in data.batches), key=lambda each: -len(each.sizes))
        return [(each, sampler_of(each, self.settings.records, self.claimed_rate(each))) for each in every]

    @property
    def sampler(self) -> Sampler:
        """The most used."""
        return self.samplers[0][1] if self.samplers else Sampler()

    def passed(self) -> Check:
        """A check without a rule yet."""
        return Check(rule="", limit=0, value=0, ci=None, verdict="pass")

    def failed(self, fault: str, where: str, probe: Probe | None = None) -> Check:
        """`where` is a key of the observation's lines. A fault that earlier probes lacked is said to begin late."""
        if probe and probe is not self.probes[0] and not probe.properties.coupling:
            fault = f"at step {probe.index + 1:,}, {fault}"
        check = self.passed().replace(value=1, verdict="fail", reason=fault)
        return check.with_known(subject=self.seen.lines.get(where))

    def unless(self, unknown: str | None) -> Check:
        """A pass, unless something is unknown."""
        return self.passed().replace(value=None, verdict="inconclusive", reason=unknown) if unknown else self.passed()
