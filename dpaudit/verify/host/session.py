"""One watched run: which steps are probed, for how long the script is followed, and what is reported."""

from __future__ import annotations

import contextlib
import gc
import json
import math
import os
import signal
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, Iterator, NoReturn

import torch

from . import noise, patching
from .additions import watch_additions
from .calibration import Loop, calibrate
from .claims import Claims
from .draws import Draws
from .history import History, are_private
from .patching import patch
from .probes import first_probe, later_probe
from .randomness import Randomness
from .readings import AtAdditions, InUpdate
from .replays import Failed, OutOfTime, Replayer, Resume, answer
from .scaling import self_scaled_rows
from .schedule import Schedule
from .steps import Plan, Step
from .tensors import length
from .trials import Setup, Trials
from .watch import Watcher

with contextlib.suppress(ImportError):
    import torch._dynamo  # A first step imports it, which every replay of that step would do again.

_WATCHING, _MEASURING = 0.4, 0.85  # Shares of the time limit. The first is for the steps that follow the first probe.
_MOST_LOOPS, _MOST_ATTEMPTS = 12, 3
_MOST_MOVES = 2000  # In one step of a replay.
_STEERING_STEPS = 6
_MOST_PINNED = 2 * 10**7  # Numbers.


class Session:
    """In the script's own process it runs the experiments. In a copy it follows that copy's plan."""

    def __init__(self, report: Path, source: str, seconds: float) -> None:
        self.report, self.process, self.seconds = report, os.getpid(), seconds
        self.replay = Replayer(time.monotonic() + _MEASURING * seconds - time.process_time())
        self.watcher = watcher = Watcher(self._on_step, self._on_move, self._on_first_gradient)
        self.randomness, self.claims = Randomness(watcher, Draws(watcher), source), Claims(watcher)
        self.history, self.schedule = History(), Schedule()
        patch(torch, "set_num_threads", lambda original, count: None)  # A pool of threads would hang after a fork.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Compiled code would hide its draws and its sums.
        self.loop: Loop | None = None
        self.setup: Setup | None = None  # Once the loop has been probed.
        self.has_noise = True
        self.waiting: list[tuple[Step, Any]] = []  # The steps that ended before that.
        self.loops = self.attempts = self.size_attempts = 0
        self.sizes: list[int] = []  # Of the loop's draws.
        self.rate: float | None = None  # Of their coins.
        self.probes: list[dict[str, Any]] = []
        self.first: dict[str, Any] = {}  # The loop's first probe.
        self.problem: str | None = None
        self.tuning_rows: list[int] = []  # Of gradients that set the noise's size before training.
        self.scaled_rows: list[list[int]] = []
        self.steered_at: list[int] = [0]  # The updates after which a scheduler was given a figure.
        self.is_steered_by_data: bool | None = None
        self.has_tried_drift = self.has_unrun_workers = False
        self.stop_at = math.inf
        self.copy: Resume | None = None
        self.replayed: list[Step] = []
        signal.signal(signal.SIGALRM, self._on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 1, 1)

    @contextlib.contextmanager
    def _experimenting(self) -> Iterator[None]:
        """A copy leaves the experiment here, and goes on with the script."""
        start = time.monotonic()
        gc.freeze()  # Or a collection in each copy would touch, and so copy, all memory.
        try:
            yield
        except Resume as copy:
            self._start_copy(copy)
            return
        except Failed as error:
            self.problem = str(error)
        gc.unfreeze()
        self.schedule.seconds += time.monotonic() - start
        self.stop_at += (time.monotonic() - start) * (len(self.probes) < 2)

    def note_unrun_workers(self) -> None:
        """A loader has workers whose batches will not be seen."""
        self.has_unrun_workers = True

    def _on_alarm(self, *arguments: Any) -> None:
        is_late = time.monotonic() > self.replay.deadline or (time.monotonic() > self.stop_at and self.probes)
        if is_late and not self.watcher.is_busy:
            self._end("stopped")

    def _on_first_gradient(self) -> None:
        """The data is ready by now. Gradients that are taken before training may set the clip norm."""
        self.scaled_rows = self_scaled_rows()
        self.stop_at = time.monotonic() + _WATCHING * self.seconds
        if any(each.source.kind == "coins" for each in self.watcher.step.draws[-3:]):
            return
        self.watcher.whole.find()
        with self._experimenting():
            first, second = (self.replay(Plan(1, None, scales={0: scale})) for scale in (1.0, 3.0))
            if noise.noises_differ(first, second):
                self.tuning_rows = first[0].rows[: len(first[0].rows) // 2]

    def _on_move(self) -> None:
        moves = self.watcher.step.moves
        noised = max(Counter(each.model for each in moves if each.is_noised is not False).values(), default=0)
        if self.copy:
            if len(moves) > _MOST_MOVES or (noised > 8 and not (self.loop and self.loop.has_local_steps)):
                answer(self.copy.pipe, self.replayed)
        elif self.loop is None or not self.watcher.knows_steps:
            self._calibrate()
        elif not self.loop.has_local_steps and (noised if self.has_noise else len(moves)) > 8:
            self._calibrate()  # Batches have begun to come from elsewhere.

    def _calibrate(self) -> None:
        watcher = self.watcher
        self.loops += 1
        if self.loops > _MOST_LOOPS:
            self.problem = "the script changes its way of training too often to be followed"
            self._end("stopped")
        if watcher.knows_steps:
            self._settle_waiting()
        loop = Loop(None)
        with self._experimenting():
            loop = calibrate(self.replay, watcher.step.draws, watcher.whole.populations(watcher.step.records))
        if not self.copy:
            self.loop, self.setup, self.attempts, self.has_noise = loop, None, 0, True
            self.sizes, self.rate = [], None
            self.schedule.restart()
            watcher.follow(loop.source)

    def _on_step(self, step: Step) -> None:
        if self.copy:
            self._follow_plan(self.copy, step)
            return
        is_new = self.schedule.is_new_kind(step) and self.setup is not None and self.loops < _MOST_LOOPS
        if is_new:  # It waits for the next move, at which the loop is looked at afresh.
            self.setup, self.attempts, self.watcher.knows_steps = None, 0, False
        self._record(step)
        if step.steering:
            self.steered_at.append(self.history.updates + len(self.waiting))
        if is_new:
            return
        if self.setup is None:
            if self.attempts < _MOST_ATTEMPTS:
                self._probe_first()
        elif self.has_noise and (self.schedule.is_due(self.history.updates, step) or self._needs_another_size()):
            self._probe_later(self.setup)
        if self.setup and not self.copy:
            self._probe_steering(self.setup)

    def _probe_steering(self, setup: Setup) -> None:
        """Once, shortly before a scheduler is due again."""
        if len(self.steered_at) < 2 or self.is_steered_by_data is not None:
            return
        due = 2 * self.steered_at[-1] - self.steered_at[-2]
        if due - self.history.updates <= _STEERING_STEPS - 2 and isinstance(setup.reading, AtAdditions):
            self.is_steered_by_data = False
            with self._experimenting(), contextlib.suppress(Failed):
                self.is_steered_by_data = noise.steers_by_data(self._trials(setup), _STEERING_STEPS)

    def _needs_another_size(self) -> bool:
        """Whether a use of the batch's size could only show between two probes, and has had no chance to."""
        sizes = [each["records"] for each in self.probes if "records" in each and each["noise"]]
        self.size_attempts += bool(sizes)
        return len(set(sizes)) == 1 and len(set(self.sizes)) > 1 and self.size_attempts < 8

    def _record(self, step: Step, is_last: bool = False) -> None:
        assert self.loop is not None
        start = self.watcher.weights.start
        largest = max((key for key in step.update if key in start), key=lambda key: len(step.update[key]), default=None)
        self.waiting.append((step, start[largest][1].flatten()[:4096].clone() if largest else None))
        for draw in step.draws_of(self.loop.source)[-self.loop.draws :]:
            self.sizes.append(len(draw.records))
            self.rate = draw.rate
        self.history.note_rounds(step, self.loop)
        if self.setup is not None or self.attempts >= _MOST_ATTEMPTS or is_last:
            self._settle_waiting(is_last)

    def _settle_waiting(self, is_last: bool = False) -> None:
        for step, weights in self.waiting if self.loop else ():
            self.history.add(step, self.loop, self.has_noise, weights, is_last and step is self.waiting[-1][0])  # type: ignore[arg-type]
        self.waiting = []

    def _trials(self, setup: Setup) -> Trials:
        """A Poisson batch is often larger than the mean, and a script may cut it short."""
        recent = self.sizes[-30:] or [0]
        size = sorted(recent)[len(recent) * 9 // 10]
        if self.rate:
            mean = self.rate * self.watcher.population
            size = round(mean + 1.5 * math.sqrt(mean * (1 - self.rate)))
        return Trials(self.replay, setup, self.watcher.population, size)

    def _probe_first(self) -> None:
        assert self.loop is not None
        self.attempts += 1
        setup = Setup(self.loop, InUpdate())
        with self._experimenting():
            trials = self._trials(setup)
            entry = first_probe(trials, self.watcher.weights.names)
            if not entry["sensitivity"]:
                raise Failed("no record of a batch moves the update")
            self.setup, self.first, self.problem = setup, entry, None
            self.has_noise = bool(
                entry["noise"]
                or entry["properties"].get("has_hidden_noise")
                or entry["properties"].get("has_same_noise")
            )
            sizes = [len(each) for each in trials.levels.deviations.values()]
            self.history.noise_sizes |= {*sizes, sum(sizes)}
            self._settle_waiting()
            self._keep(entry)

    def _probe_later(self, setup: Setup) -> None:
        known = self.first["properties"]
        with self._experimenting():
            try:
                trials = self._trials(setup)
                is_apart = all(each["properties"].get("coupling") is None for each in self.probes)
                may_differ = bool(known.get("size_in_update") or known["leaky_buffers"])
                entry = later_probe(trials, is_apart and self.schedule.wants_coupling, may_differ)
            except OutOfTime:
                return
            except Failed:
                if self.loops < _MOST_LOOPS:
                    self.loops, self.setup, self.attempts = self.loops + 1, None, 0
                return
            last = self.probes[-1]
            has_drifted = abs(entry["noise"] - last["noise"]) > 0.01 * last["noise"] and entry["heard"] == last["heard"]
            if has_drifted and isinstance(setup.reading, AtAdditions) and not self.has_tried_drift:
                self.has_tried_drift = True
                steps = min(
                    2 * (self.history.updates - last["index"]) + self.watcher.population // len(trials.full),
                    _MOST_PINNED // entry["coordinates"],
                )
                if not known.get("has_other_noise") and noise.follows_data(trials, steps):
                    entry["properties"]["carried"] = "clip"
            if entry["sensitivity"]:
                self._keep(entry)

    def _keep(self, entry: dict[str, Any]) -> None:
        assert self.loop is not None
        entry["index"] = self.history.updates + self.loop.lag
        entry["properties"]["has_fixed_seed"] = self.randomness.has_fixed_seed
        self.probes.append(entry)

    # In a copy.

    def _start_copy(self, copy: Resume) -> None:
        watcher, plan = self.watcher, copy.plan
        self.copy, watcher.plan = copy, plan
        watcher.follow(plan.source)
        if not plan.is_natural:
            self.randomness.turn_off_dropout()
            watch_additions(watcher)
        self._salt(plan)

    def _salt(self, plan: Plan) -> None:
        if self.watcher.index in plan.salts:
            self.randomness.salt(plan.salts[self.watcher.index])

    def _follow_plan(self, copy: Resume, step: Step) -> None:
        step.generator_state = zlib.crc32(bytes(torch.get_rng_state().tolist()))
        self.replayed.append(step)
        if len(self.replayed) == copy.plan.steps:
            answer(copy.pipe, self.replayed)
        self.watcher.index += 1
        self._salt(copy.plan)

    # The end.

    def finish(self) -> NoReturn:
        """The script has ended by itself."""
        self._close_last_step()
        self._end("finished")

    def crash(self, error: str | None) -> NoReturn:
        """The script has failed. Without an `error`, its last output says why."""
        if self.copy:
            answer(self.copy.pipe, self.replayed)
        self.problem = error
        self._end("crashed")

    def give_up(self, reason: str) -> NoReturn:
        """The script cannot be followed from here."""
        self._write({"ending": "unfollowed", "reason": reason})

    def _close_last_step(self) -> None:
        self.watcher.is_busy = True
        step = self.watcher.end_step()
        if self.copy:
            if step.update:
                self._follow_plan(self.copy, step)
            answer(self.copy.pipe, self.replayed)
        if self.loop and (length(step.update) or (step.gradients_taken and step.normals)):
            self._record(step, is_last=True)
        elif not self.loop and not self.history.updates and step.gradients_taken:
            self.problem = "the script takes too few steps to be measured" if step.update else None

    def _end(self, ending: str) -> NoReturn:
        watcher = self.watcher
        watcher.is_busy = True
        self._settle_waiting()
        if ending == "stopped" and not self.probes:
            self.problem = self.problem or "the time ran out; raise --time-limit"
        self._write(
            {
                "ending": ending,
                "reason": self.problem,
                "probes": self.probes,
                "is_followed": self.setup is not None or (self.attempts < _MOST_ATTEMPTS and self.loops <= _MOST_LOOPS),
                "has_gradients": watcher.has_gradients,
                "is_tuned_on_data": are_private(self.tuning_rows, self.history),
                "is_scaled_on_data": any(are_private(each, self.history) for each in self.scaled_rows),
                "is_steered_by_data": bool(self.is_steered_by_data),
                "has_unrun_workers": self.has_unrun_workers,
                "claim": self.claims.claim(),
                "lines": patching.lines,
                "uses_closure": watcher.uses_closure,
                **self.history.summary(),
            }
        )

    def _write(self, observation: dict[str, Any]) -> NoReturn:
        """Then leave at once, so that none of the script's own clean-up runs."""
        if os.getpid() == self.process:
            self.report.write_text(json.dumps(observation))
        os._exit(0)
