"""Finding out, by trying, which draw is a script's batch, and which update that draw and the noise reach."""

from __future__ import annotations

from dataclasses import dataclass

from .draws import KINDS
from .replays import Replayer
from .steps import Draw, Plan, Source, Step
from .tensors import length, minus

_MOST_TRIED = 6
_STEPS = 3  # The rest of the present step, one that is changed, and one that the change may reach instead.


@dataclass(frozen=True)
class Loop:
    """How a script steps. A lag is the number of steps by which a draw comes before its update."""

    source: Source | None
    is_editable: bool = False  # Whether other records can be put in a batch. If not, rows are silenced in the model.
    batch_lag: int = 1
    noise_lag: int | None = None  # None if no normal draw reaches the update.
    draws: int = 1  # In a step.
    has_local_steps: bool = False  # Weights move without noise for each record, as in federated averaging.
    is_noise_first: bool = False
    is_always_noised: bool = False  # In the steps that were tried.

    @property
    def lag(self) -> int:
        """The first step of a replay whose batch and noise are both drawn within it."""
        return max(self.batch_lag, self.noise_lag or 0)


def calibrate(replay: Replayer, draws: list[Draw], whole: list[int]) -> Loop:
    """`draws` are the latest, and `whole` holds the sizes of data that may be used without any.

    A source whose steps have noise is preferred, since local steps draw batches too.
    """
    latest_first = list(dict.fromkeys(each.source for each in reversed(draws)))
    populations = {each.source: each.population for each in draws}
    sources = sorted(
        latest_first, key=lambda each: (KINDS.index(each.kind), -populations[each] * (each.kind == "rows"))
    )
    found: list[Loop] = []
    for source in [*sources[:_MOST_TRIED], *(Source("whole", each) for each in whole)]:
        if source.kind in ("rows", "whole") and any(each.is_editable for each in found):
            break
        loop = _tried(replay, source)
        if loop and loop.is_editable and loop.is_always_noised:
            return loop
        found += [loop] if loop else []
    editable = [each for each in found if each.is_editable]
    return (editable or found or [_tried(replay, None) or Loop(None)])[0]


def _tried(replay: Replayer, source: Source | None) -> Loop | None:
    plain = replay(Plan(_STEPS, source))
    drawn = [step.draws_of(source) for step in plain[1:]]
    if len(plain) < 2 or (source and not drawn[0]):
        return None
    ends = [step.chances_to_end for step in plain]
    batch_lag, has_local_steps = None, False
    if source:
        edited = replay(Plan(len(plain), source, {1: _another_size(drawn[0][0])}, ends=ends))
        if len(edited) == len(plain):  # Otherwise the script takes batches of one size only.
            batch_lag = _lag(plain, edited)
            inputs = [sum(step.inputs for step in steps[1:]) for steps in (plain, edited)]
            if batch_lag is None or (0 < inputs[0] == inputs[1] and not _has_other_rows(plain, edited)):
                return None
            if source.kind == "whole" and (batch_lag != 1 or set(plain[1].rows) != set(plain[2].rows)):
                return None
            has_local_steps = _bare_moves(plain) != _bare_moves(edited)
        elif source.kind not in ("coins", "loader"):
            return None
    noise_lag = None
    noised = [index for index, step in enumerate(plain) if index and step.normals]
    if noised:
        loud = replay(Plan(len(plain), source, loud={noised[0]: 1.0}, ends=ends))
        noise_lag = _lag(plain[noised[0] - 1 :], loud[noised[0] - 1 :])
    return Loop(
        source,
        is_editable=batch_lag is not None,
        batch_lag=1 if batch_lag is None else batch_lag,
        noise_lag=noise_lag,
        draws=_draws_in_a_step(drawn),
        has_local_steps=has_local_steps and noise_lag is not None,
        is_noise_first=bool(noise_lag) or plain[1].is_noise_first,
        is_always_noised=noise_lag is not None and len(noised) == len(plain) - 1,
    )


def _draws_in_a_step(drawn: list[list[Draw]]) -> int:
    """An empty draw does not count: a script that skips it draws again within the same step."""
    counts = [sum(bool(draw.records) for draw in each) for each in drawn]
    return min(filter(None, counts), default=1)


def _another_size(draw: Draw) -> list[int]:
    if len(draw.records) >= 6:
        return draw.records[: len(draw.records) * 2 // 3]
    return draw.records + [each for each in range(draw.population) if each not in draw.records][:2]


def _lag(plain: list[Step], changed: list[Step]) -> int | None:
    for index, (first, second) in enumerate(zip(plain[1:], changed[1:])):
        if length(minus(first.update, second.update)) != 0:
            return index
    return None


def _has_other_rows(plain: list[Step], edited: list[Step]) -> bool:
    """Whether whole rows went, as when a batch is padded to one size. A coin that flips an image takes none away."""
    return len({key for step in plain[1:] for key in step.rows}) != len(
        {key for step in edited[1:] for key in step.rows}
    )


def _bare_moves(steps: list[Step]) -> int:
    return sum(move.is_noised is False for step in steps[1:] for move in step.moves)
