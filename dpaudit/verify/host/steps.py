"""What is recorded of a step, and the plan that a replay follows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Dict, List, NamedTuple

from torch import Tensor

from .tensors import Arrays

SILENT = 1e-13  # A gradient's factor that leaves nothing of it. Not zero, which a script might divide by.


class Source(NamedTuple):
    """A place where a script may draw its batches."""

    kind: str  # One of `draws.KINDS`, or "whole" for a script that draws nothing.
    place: Any


@dataclass
class Draw:
    """Some records, drawn from `population`."""

    source: Source
    population: int
    records: list[int]
    rate: float | None = None  # The highest chance that a record had, if each had a coin.
    are_positions: bool = False  # They may be places in an order that was not seen.
    holder: Any = None  # What tells the data that they were taken from.
    was_used: bool = False  # A gradient was taken before the source drew again.


class Addition(NamedTuple):
    """One place where noise met a sum. `noise` is what was added for standard normal draws of ±1."""

    total: Tensor
    noise: Tensor
    side: int  # Which operand the noise was.


Additions = Dict[str, List[Addition]]  # By their place in the code.


class Move(NamedTuple):
    """A model's weights moved, after it had taken gradients on `rows`."""

    model: int
    is_noised: bool | None  # By normal draws after those gradients. None if there were only some before them.
    rows: list[int]


@dataclass
class Step:
    """From one draw of a batch to the first one after the weights have moved."""

    draws: list[Draw] = field(default_factory=list)
    chances_to_end: int = 0
    gradients_taken: int = 0
    optimizer_steps: int = 0
    rows: list[int] = field(default_factory=list)  # Of each call of a model whose gradient was taken.
    calls: list[tuple[int, int]] = field(default_factory=list)  # The number of rows and their width.
    moves: list[Move] = field(default_factory=list)
    normals: list[tuple[int, Any]] = field(default_factory=list)  # Each draw's size and first values.
    is_noise_first: bool = False  # Normal numbers were drawn before any gradient.
    has_restart: bool = False  # A model was made or loaded.
    heard: list[tuple[int, float, float]] = field(default_factory=list)  # An accountant, its noise and its rate.
    steering: list[float] = field(default_factory=list)  # The figures that a scheduler was given.
    update: Arrays = field(default_factory=dict)  # An optimizer's gradient, or else the change of a weight.
    # The rest is kept in replays alone.
    changes: Arrays = field(default_factory=dict)  # Of the weights and buffers that moved.
    rounding: dict[str, float] = field(default_factory=dict)  # How far off each tensor of the update may be.
    additions: Additions = field(default_factory=dict)
    outputs: dict[int, list[float]] = field(default_factory=dict)  # The first few of each row.
    trained: set[str] = field(default_factory=set)  # The weights of the models that took a gradient.
    overwritten: set[str] = field(default_factory=set)  # Those that were set anew before their first use.
    buffers: set[str] = field(default_factory=set)
    along_weights: float = 0.0  # The cosine between the update and the weights.
    generator_state: int = 0

    def draws_of(self, source: Source | None) -> list[Draw]:
        """In order."""
        return [each for each in self.draws if each.source == source]

    @property
    def inputs(self) -> int:
        """How many numbers went into the models."""
        return sum(rows * width for rows, width in self.calls)

    @property
    def records(self) -> int:
        """The size of the batch, as far as the models' rows show it."""
        uses = Counter(self.rows)
        return round(len(self.rows) / min(uses.values())) if uses else 0


@dataclass(frozen=True)
class Gate:
    """What a row's gradient is multiplied by at a model's output: `inside` if it is among `keys`."""

    keys: frozenset[int]
    inside: float
    outside: float = 1.0


@dataclass(frozen=True)
class Plan:
    """What a replay changes. Its steps are counted from 0.

    Unless it `is_natural`, normal draws are faint, and every other draw but the batch's is the same for each record.
    """

    steps: int
    source: Source | None
    batches: dict[int, list[int]] = field(default_factory=dict)  # In place of a step's first draw.
    scales: dict[int, float] = field(default_factory=dict)  # Of all gradients in a step.
    gate: Gate | None = None
    loud: dict[int, float] = field(default_factory=dict)  # The size of a step's normal draws.
    salt: int = 0  # It picks their signs.
    is_natural: bool = False
    salts: dict[int, int] = field(default_factory=dict)  # A step at whose start all generators take another stream.
    pins: list[Additions] = field(default_factory=list)  # The noised sums are replaced by these steps' own.
    ends: list[int] = field(default_factory=list)  # Each step's `chances_to_end`, since weights may not move.
