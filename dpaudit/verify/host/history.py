"""What the whole run did: how many steps it took on which data, how it drew them, and which steps had no noise.

A script may train on several data sets: a public one first, or one for each client. They are told apart by the rows
that reach the model, since the same records may come in a new loader each round.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .calibration import Loop
from .steps import Draw, Move, Step
from .tensors import cosine

_MOST_STAGES, _MOST_ROWS = 300, 300_000


@dataclass
class _Stage:
    """The steps that drew from one holder of data in one way, under one accountant."""

    holder: Any
    population: int | None
    kind: str | None
    accountant: int | None
    heard_rate: float | None
    is_noised: bool
    first_weights: Tensor | None
    last_weights: Tensor | None = None
    updates: dict[int, int] = field(default_factory=dict)  # By the step's index.
    rows: set[int] = field(default_factory=set)
    sizes: list[int] = field(default_factory=list)
    uses: Counter[int] = field(default_factory=Counter)  # Of each record.
    rate: float | None = None
    most_draws: int = 1
    are_positions: bool = False
    has_duplicates: bool = False
    batches: Counter[int] = field(default_factory=Counter)  # By their hashes.
    noises: set[Any] = field(default_factory=set)

    def add_rows(self, step: Step) -> None:
        """In the place of a draw that was not seen."""
        self.sizes.append(step.records)
        self.uses.update(set(step.rows))
        self.are_positions = True

    def add_draws(self, draws: list[Draw], are_one_batch: bool) -> None:
        batches = (
            [[record for each in draws for record in each.records]]
            if are_one_batch
            else [each.records for each in draws]
        )
        for records in batches if draws else ():
            self.sizes.append(len(records))
            self.uses.update(records)
            self.has_duplicates |= len(set(records)) < len(records)
            if len(records) >= 4:
                self.batches[hash(tuple(records))] += 1
        self.are_positions |= any(each.are_positions for each in draws)
        self.most_draws = max(self.most_draws, len(draws) if are_one_batch else 1)
        rates = [each.rate for each in draws if each.rate is not None]
        if rates:
            self.rate = max(self.rate or 0, sum(rates) if are_one_batch else max(rates))


@dataclass
class _Bare:
    """Updates without noise."""

    is_before: bool  # Any step with noise.
    first: int = 0
    updates: int = 0
    rows: set[int] = field(default_factory=set)
    sources: set[tuple[Any, int]] = field(default_factory=set)  # The holders and populations that were drawn from.

    def add(self, index: int, updates: int, rows: list[int]) -> None:
        self.first = self.first if self.updates else index
        self.updates += updates
        self.rows.update(rows if len(self.rows) < _MOST_ROWS else ())


class History:
    """`noise_sizes` are those of the normal draws that are known to be the noise."""

    def __init__(self) -> None:
        self.updates = 0
        self.stages: dict[Any, _Stage] = {}
        self.bare: dict[bool, _Bare] = {}
        self.beside = _Bare(is_before=False)
        self.noise_sizes: set[int] = set()
        self.repeated_noise: int | None = None  # The first step that had it.
        self.was_noised: dict[int, bool] = {}  # Each model's last move.
        self.has_noised_step = self.had_normals = False
        self.restarts = self.rounds = 0

    def note_rounds(self, step: Step, loop: Loop) -> None:
        """Steps without noise that keep starting from a loaded model are some user's local steps."""
        if not loop.has_local_steps:
            self.restarts += step.has_restart
            is_local = not step.normals or any(each.is_noised is False for each in step.moves)
            self.rounds += self.had_normals and is_local and self.restarts > self.rounds
            self.had_normals = bool(step.normals)

    def add(self, step: Step, loop: Loop, has_noise: bool, weights: Tensor | None, is_last: bool = False) -> None:
        """`has_noise` is what the loop's probe found, and `weights` are some of those that the step began with."""
        is_normal = loop.noise_lag is not None and has_noise
        are_moves_steps = is_normal and not loop.has_local_steps
        bare = [each for each in step.moves if self._is_bare(each, loop)] if are_moves_steps else []
        # Prefetching can join two steps into one. A GAN's generator may move more often than its private half.
        noised = Counter(each.model for each in step.moves if each.is_noised is not False)
        updates = min(noised.values(), default=1) if are_moves_steps else 1
        draws = _used(step.draws_of(loop.source), loop.draws * updates)
        if is_normal and not step.normals and not (loop.is_noise_first and (is_last or not self.updates)):
            self._add_bare(max(1, len(bare)), step.rows, [each for each in draws if each.was_used])
            self.updates += max(1, len(bare))
            return
        bare_rows = [key for each in bare for key in each.rows]
        if not has_noise:
            self._add_bare(updates, step.rows, [each for each in draws if each.was_used])
        elif bare:
            others = [each for each in step.draws if each.was_used and each.source != loop.source]
            self._add_bare(len(bare), bare_rows, others[-len(bare) :] if len(bare) > 2 else [])
        if are_moves_steps and not loop.is_noise_first:
            # The step's noise went to another model. That is sound for a generator, which takes in no record.
            for move in filter(lambda each: each.is_noised is None, step.moves):
                self.beside.add(self.updates, 1, move.rows)
                bare_rows += move.rows
        rows = set(Counter(step.rows) - Counter(bare_rows))
        for (holder, population), drawn in _by_holder(draws).items():
            stage = self._stage(holder, population, step, loop, has_noise, weights)
            stage.updates[self.updates], stage.last_weights = updates, weights
            stage.rows |= rows if len(stage.rows) < _MOST_ROWS else set()
            is_accumulated = sum(each.was_used for each in drawn) > updates and all(each.records for each in drawn)
            stage.add_draws(drawn, are_one_batch=loop.draws > 1 or is_accumulated)
            if loop.source is None:
                stage.add_rows(step)
        self._note_noise(step, stage)
        self.updates += updates
        self.has_noised_step |= has_noise

    def _is_bare(self, move: Move, loop: Loop) -> bool:
        """Noise that is drawn before the gradient may have been counted with the move before."""
        was_noised, self.was_noised[move.model] = self.was_noised.get(move.model, True), move.is_noised is not False
        return move.is_noised is False and not (loop.is_noise_first and was_noised)

    def _add_bare(self, updates: int, rows: list[int], draws: list[Draw]) -> None:
        bare = self.bare.setdefault(self.has_noised_step, _Bare(is_before=not self.has_noised_step))
        bare.add(self.updates, updates, rows)
        bare.sources |= {(each.holder, each.population) for each in draws}

    def _stage(self, holder: Any, population: Any, step: Step, loop: Loop, is_noised: bool, weights: Any) -> _Stage:
        accountant, _, heard_rate = step.heard[0] if step.heard else (None, None, None)
        kind = loop.source and loop.source.kind
        holder = holder if len(self.stages) < _MOST_STAGES else None
        key = holder, population, kind, accountant, heard_rate, is_noised
        return self.stages.setdefault(key, _Stage(*key, first_weights=weights))

    def _note_noise(self, step: Step, stage: _Stage) -> None:
        for size, first_values in step.normals:
            if size in self.noise_sizes and first_values and any(first_values):
                if first_values in stage.noises and self.repeated_noise is None:
                    self.repeated_noise = self.updates
                stage.noises.add(first_values)

    def summary(self) -> dict[str, Any]:
        """The observation's fields for the run."""
        private = [each for each in self.stages.values() if each.is_noised]
        bare = [_judged(each, private) for each in [*self.bare.values(), self.beside]] if private else []
        return {
            "updates": self.updates,
            "data": [_data(stages) for stages in _by_data(private or list(self.stages.values()))],
            "bare": [each for each in bare if each is not bare[-1] or each["is_private"]],
            "has_unfollowed_rounds": self.rounds >= 2 and self.restarts > 2,
            "repeated_noise": self.repeated_noise,
        }


def _used(draws: list[Draw], usual: int) -> list[Draw]:
    """A script may also run through its loader to measure the model."""
    filled = [each for each in draws if each.records]
    kept = filled[-max(usual, sum(each.was_used for each in filled)) :]
    return [each for each in draws if not each.records] + kept


def _by_holder(draws: list[Draw]) -> dict[tuple[Any, int | None], list[Draw]]:
    """With the population. Nothing may have been taken for an empty draw, so it goes with the last one."""
    found: dict[tuple[Any, int | None], list[Draw]] = {}
    for draw in draws:
        found.setdefault((draw.holder if draw.records else draws[-1].holder, draw.population), []).append(draw)
    return found or {(None, None): []}


def _overlap(first: set[int], second: set[int], population: int | None) -> bool | None:
    """Whether two sets of rows come from the same records. None if they are too few to tell."""
    expected = len(first) * len(second) / max(population or 0, len(first), len(second), 1)
    shared = len(first & second)
    if shared >= max(3, 0.3 * expected):
        return True
    return False if expected >= 10 else None


def _by_data(stages: list[_Stage]) -> list[list[_Stage]]:
    """Stages are of the same data unless their rows or their sizes show otherwise."""
    groups: list[tuple[list[_Stage], set[int]]] = []
    for stage in stages:
        for members, rows in groups:
            populations = {each.population for each in members}
            overlap = _overlap(rows, stage.rows, max(each or 0 for each in {*populations, stage.population}))
            is_held_alike = any(each.holder == stage.holder is not None for each in members)
            if is_held_alike or overlap or (overlap is None and stage.population in populations):
                members.append(stage)
                rows |= stage.rows
                break
        else:
            groups.append(([stage], set(stage.rows)))
    return [members for members, _ in groups]


def _data(stages: list[_Stage]) -> dict[str, Any]:
    """An `observation.Data`."""
    updates = {index: count for each in stages for index, count in each.updates.items()}
    accountants = list(dict.fromkeys(each.accountant for each in stages if each.accountant is not None))
    by_way: dict[Any, list[_Stage]] = {}
    for each in stages:
        by_way.setdefault((each.kind, each.population, each.heard_rate), []).append(each)
    uses = sum((each.uses for each in stages), Counter())
    return {
        "steps": sum(updates.values()),
        "most_uses": max(uses.values(), default=0) if stages[0].kind else None,
        "accountants": accountants,
        "is_continued": any(_continues(a, b) for a, b in zip(stages, stages[1:]) if a.accountant != b.accountant),
        "batches": [_batches(each) for each in by_way.values()],
    }


def _continues(earlier: _Stage, later: _Stage) -> bool:
    """Whether the later one starts from what the earlier one learnt, and not afresh."""
    start, end, again = earlier.first_weights, earlier.last_weights, later.first_weights
    if start is None or end is None or again is None or not start.shape == end.shape == again.shape:
        return False
    return not again.equal(start) and cosine({"": again.flatten()}, {"": end.flatten()}) > 0.3


def _batches(stages: list[_Stage]) -> dict[str, Any]:
    """An `observation.Batches`."""
    first, sizes = stages[0], [size for each in stages for size in each.sizes]
    uses = sum((each.uses for each in stages), Counter())
    population = first.population or len(uses)
    epochs = math.ceil(sum(sizes) / max(1, population - max(sizes, default=0) * bool(first.population)))
    are_positions = any(each.are_positions for each in stages)
    return {
        "sizes": sizes,
        "population": first.population,
        "kind": first.kind,
        "is_permuted": max(uses.values(), default=0) <= epochs + (first.kind is None),
        "rate": max((each.rate for each in stages if each.rate is not None), default=None),
        "heard_rate": first.heard_rate,
        "most_draws": max(each.most_draws for each in stages),
        "most_uses": None if are_positions else max(uses.values(), default=0),
        "has_duplicates": any(each.has_duplicates for each in stages),
        "repeats": 0 if are_positions else sum(count - 1 for each in stages for count in each.batches.values()),
    }


def _judged(bare: _Bare, private: list[_Stage]) -> dict[str, Any]:
    """An `observation.Bare`."""
    rows = set().union(*(each.rows for each in private))
    populations = {each.population for each in private}
    is_private = _overlap(bare.rows, rows, max(each or 0 for each in populations))
    if bare.sources & {(each.holder, each.population) for each in private if each.holder is not None}:
        is_private = True
    elif not is_private and populations & {population for _, population in bare.sources}:
        is_private = None  # The same records may have reached the models in two forms.
    return {"first": bare.first, "updates": bare.updates, "is_before": bare.is_before, "is_private": is_private}


def are_private(rows: list[int], history: History) -> bool:
    """Whether these rows were also trained on with noise."""
    stages = [each for each in history.stages.values() if each.is_noised]
    return any(_overlap(set(rows), each.rows, each.population) for each in stages)
