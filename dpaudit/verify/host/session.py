"""One watched run: which steps are probed, when enough is known, and what is reported."""

import gc
import inspect
import os
import time
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch._dynamo  # A first step imports it, which every replay of that step would do again.
from opacus import PrivacyEngine, accountants
from opacus.optimizers import DPOptimizer

from dpaudit.verify.host import patching
from dpaudit.verify.host.draws import Draws, Generators
from dpaudit.verify.host.experiments import Experiments, Failed, Plan, Replayed, Resume, in_copy, replay, send
from dpaudit.verify.host.patching import patch
from dpaudit.verify.host.watch import Gate, Step, Watcher
from dpaudit.verify.observation import Batches, Observation, OpacusClaim, ProbedStep, Properties

_PROBED, _MOST_PROBED = 3, 6  # Steps. More are probed only until two batches differ in size.
_THOROUGH = 1  # The second, since by then a draw of a batch has been seen.
_LEAST_STEPS, _MOST_STEPS, _WATCHING_SECONDS = 8, 300, 4.0


class Session:
    """In the script's own process it runs the experiments. In a copy it follows that copy's plan."""

    def __init__(self, report: Path, source: str) -> None:
        self.report, self.process = report, os.getpid()
        self.claims, self.generators, self.draws = _Claims(), Generators(source), Draws()
        self.watcher = Watcher(self.draws, self._between_steps)
        patch(torch, "set_num_threads", lambda original, count: None)  # A pool of threads would hang after a fork.
        self.sizes: list[int] = []
        self.updates = 0
        self.probed: list[ProbedStep] = []
        self.properties = Properties()
        self.last_experiments: Experiments | None = None
        self.dry_run: tuple[list[int], bool] | None = None
        self.problem: str | None = None
        self.attempts = self.most_rows = 0
        self.watching_since = 0.0
        self.copy: Resume | None = None
        self.replayed: list[Step] = []

    def _between_steps(self, ended: Step | None) -> None:
        if self.copy:
            assert ended is not None
            self._follow_plan(self.copy, ended)
            return
        if ended and (ended.uses or ended.optimizer_steps):
            if ended.records and not any(self.sizes):
                self.draws.settle(ended.records)
            self.sizes.append(ended.records)
            self.updates += max(ended.optimizer_steps.values(), default=1)
        if not self.sizes:
            self.draws.begin()
            self.generators.is_in_step = True
        try:
            if self._wants_probe():
                self._probe()
                self.watching_since = time.monotonic()
            elif self._has_seen_enough():
                self._end("stopped")
        except Resume as copy:
            self._start_copy(copy)

    def _wants_probe(self) -> bool:
        are_all_alike = len({step.records for step in self.probed}) == 1
        wanted = _MOST_PROBED if are_all_alike and len(set(self.sizes)) > 1 else _PROBED
        return len(self.probed) < wanted and self.attempts < 5 * _MOST_PROBED and not self.problem

    def _has_seen_enough(self) -> bool:
        steps, is_late = len(self.sizes), time.monotonic() > self.watching_since + _WATCHING_SECONDS
        return steps >= _MOST_STEPS or (steps >= _LEAST_STEPS and (is_late or self._dry_run_fits()))

    def _dry_run_fits(self) -> bool:
        """Whether one of the loader's batches makes one step."""
        if not self.dry_run or not self.sizes:
            return False
        mean = sum(self.dry_run[0]) / len(self.dry_run[0])
        return abs(sum(self.sizes) / len(self.sizes) - mean) <= 0.25 * mean + 4 * (mean / len(self.sizes)) ** 0.5

    def _probe(self) -> None:
        self.attempts += 1
        if len(self.probed) <= _THOROUGH:
            self.generators.find()
            gc.freeze()  # Or a collection in each copy would touch, and so copy, all memory.
        plain = replay(Plan((Gate(),)))
        if plain is None or not plain.steps or not plain.steps[0].records:
            return
        self.most_rows = 1000 + 20 * plain.steps[0].rows
        is_thorough = len(self.probed) == _THOROUGH
        try:
            experiments = Experiments(plain.steps[0])
            step = experiments.probe(self.updates, is_thorough)
        except Failed as error:
            self.problem = str(error)
            return
        if self.last_experiments:
            step = step.with_known(likeness=experiments.excess_likeness(self.last_experiments))
        self.probed.append(step)
        self.last_experiments = experiments
        if is_thorough:
            self.properties = experiments.properties()
            self.dry_run = in_copy(self.draws.dry_run)

    def _start_copy(self, copy: Resume) -> None:
        self.copy, plan = copy, copy.plan
        self.watcher.gate = plan.gates[0]
        if plan.gates[0] != Gate():
            self.watcher.most_rows = self.most_rows
        self.watcher.keeps_calls = plan.steering in ("first", "second")
        self.draws.steering = plan.steering
        if plan.salt is not None:
            self.generators.salt(plan.salt, plan.spares_fixed_seeds)

    def _follow_plan(self, copy: Resume, ended: Step) -> None:
        self.replayed.append(ended)
        if len(self.replayed) == len(copy.plan.gates):
            send(copy.pipe, Replayed(self.replayed, self.draws.was_steered))
        self.watcher.gate = copy.plan.gates[len(self.replayed)]
        if copy.plan.later_salt is not None:
            self.generators.salt(copy.plan.later_salt)

    def finish(self) -> NoReturn:
        """The script has ended by itself."""
        if self.copy:
            send(self.copy.pipe, Replayed([*self.replayed, self.watcher.end_step()], self.draws.was_steered))
        self._end("finished")

    def crash(self, error: str | None) -> NoReturn:
        """The script has failed. Without an `error`, its last output says why."""
        self._write(Observation(ending="crashed", reason=error))

    def give_up(self, reason: str) -> NoReturn:
        """The script cannot be followed from here."""
        self._write(Observation(ending="unfollowed", reason=reason))

    def _end(self, ending: Any) -> NoReturn:
        self._write(
            Observation(
                ending=ending,
                reason=self.problem,
                updates=self.updates,
                steps=self.probed,
                properties=self.properties,
                batches=self._batches(),
                opacus=self.claims.claim(self.watcher.has_stepped_privately),
                lines=patching.lines,
                uses_closure=self.watcher.uses_closure,
            )
        )

    def _batches(self) -> Batches:
        draws = self.draws
        delivered = draws.delivered[draws.feeding] if draws.feeding else 0
        rows_per_record = sum(self.sizes) / delivered if delivered else None
        is_by_coins = False
        if self.dry_run and (self._dry_run_fits() or (rows_per_record or 1) > 1.3):
            sizes, is_permuted = self.dry_run
        else:
            # A new order for every step is no shuffle into batches.
            orders = sum(kind == "permutation" for _, kind in draws.recent)
            is_drawn_otherwise = len(draws.recent) > orders or orders >= len(self.sizes) - 1
            is_by_coins = draws.recent.count((draws.population or 0, "each")) >= len(self.sizes) - 1
            sizes = self.sizes + [0] * (self.updates - len(self.sizes))
            is_permuted = (
                self.dry_run[1] if self.dry_run else draws.last_permuted is not None and not is_drawn_otherwise
            )
        return Batches(
            sizes=sizes,
            population=draws.population,
            is_permuted=is_permuted,
            is_by_coins=is_by_coins,
            rows_per_record=rows_per_record,
        )

    def _write(self, observation: Observation) -> NoReturn:
        """Then leave at once, so that none of the script's own clean-up can save anything."""
        if os.getpid() == self.process:
            self.report.write_text(observation.model_dump_json())
        os._exit(0)


class _Claims:
    """Reads the claim from the script's Opacus objects. It hears all that any accountant hears."""

    def __init__(self) -> None:
        self.optimizers: list[Any] = []
        self.heard: dict[int, list[tuple[float, float]]] = {}
        self.has_engine = False
        self.planned: dict[str, Any] = {}
        patch(DPOptimizer, "__init__", self._made)
        patch(PrivacyEngine, "make_private", self._made_private)
        patch(PrivacyEngine, "make_private_with_epsilon", self._planned)
        for accountant in accountants.IAccountant.__subclasses__():
            patch(accountant, "step", self._heard)

    def _made(self, original: Any, optimizer: Any, /, *arguments: Any, **keywords: Any) -> None:
        original(optimizer, *arguments, **keywords)
        self.optimizers.append(optimizer)

    def _made_private(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        self.has_engine = True
        return original(*arguments, **keywords)

    def _planned(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        self.planned = {"steps": round(given["epochs"] * len(given["data_loader"])), "delta": given["target_delta"]}
        return original(*arguments, **keywords)

    def _heard(self, original: Any, accountant: Any, *, noise_multiplier: float, sample_rate: float) -> None:
        self.heard.setdefault(id(accountant), []).append((float(noise_multiplier), float(sample_rate)))
        original(accountant, noise_multiplier=noise_multiplier, sample_rate=sample_rate)

    def claim(self, has_stepped_privately: bool) -> OpacusClaim:
        """What they say by now."""
        history = max(self.heard.values(), key=len, default=[])
        claim = OpacusClaim(history=history, has_engine=self.has_engine, **self.planned)
        if not self.optimizers:
            return claim
        optimizer = self.optimizers[-1]
        figures = {"noise_multiplier": float(optimizer.noise_multiplier), "clip": float(optimizer.max_grad_norm)}
        return claim.replace(was_stepped=has_stepped_privately, **figures)
