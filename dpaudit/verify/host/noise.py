"""Measuring a step's noise, and what reaches the weights or the next step without it."""

from __future__ import annotations

import math
import time
from typing import Any, Callable, Dict

from .readings import AtAdditions, InUpdate, Levels, excess_kurtosis, have_same_sizes
from .replays import Failed, OutOfTime
from .steps import SILENT, Plan, Step
from .tensors import Arrays, cosine, length, minus, times
from .trials import Trials

Findings = Dict[str, Any]  # Fields of `observation.Properties`.

_WANTED_DRAWS = 14000  # These measure the noise's size to 0.75%.
_NOISE_SECONDS = 20.0
_LOUD = 8.0  # Beyond where anyone would cut a normal draw off.
_SAME = 1e-4
_FEW_DRAWS = 100  # For counts of clipped records, perhaps one for each layer.


def choose_reading(trials: Trials, names: dict[str, str]) -> Findings:
    """Read the step at its additions if all that it learns passes through them, and else in its update."""
    setup = trials.setup
    usual = trials.steps(trials.full, extra=1)[0]
    small = _small_step(trials)
    setup.reading, leaking = AtAdditions(usual, small), []
    if setup.reading.sizes and not _are_shares(setup.reading, usual):
        trials.hold_to(trials.full)
        swapped = trials.steps(trials.others, extra=1)[0]
        leaking = differing(usual, swapped)
        if not leaking:
            return _at_additions(trials, setup.reading, names)
        trials.done = {}
    setup.reading, trials.pins = InUpdate(), []
    trials.steps(trials.full, extra=1)
    trials.hold_to(trials.full)
    return _in_update(trials, setup.reading, names, set(leaking))


def _are_shares(reading: AtAdditions, step: Step) -> bool:
    """Whether several noised sums make one update, as those of silos or chunks do. Their noises then add up."""
    weights = sum(map(len, step.update.values()))
    return max(len(step.moves), step.optimizer_steps) <= 1 and sum(map(sum, reading.sizes.values())) >= 2 * weights > 0


def _small_step(trials: Trials) -> Step:
    """A script may skip a batch of a few records, or fail on it."""
    for few in (3, len(trials.full) // 2, len(trials.full)):
        trials.setup.few = few
        try:
            step = trials.step(trials.small)
        except OutOfTime:
            raise
        except Failed:
            continue
        if len(step.draws_of(trials.loop.source)) <= len(trials.step(trials.full).draws_of(trials.loop.source)):
            return step
    raise Failed("the script fails on a batch of another size")


def differing(first: Step, second: Step, buffers: bool = False) -> list[str]:
    """The weights or the buffers that two replays left unlike. One that is set anew before each use keeps nothing."""
    apart = minus(first.changes, second.changes)
    kept = [name for name in apart if name not in first.overwritten and (name in first.buffers) == buffers]
    return [
        name
        for name in kept
        if length({name: apart[name]}) > _SAME * length({name: first.changes.get(name, apart[name])})
    ]


def read_levels(trials: Trials, batch: list[int], scale: float, wanted: int = 0) -> list[Arrays]:
    """Set the trials' levels, from about so many draws if they must be estimated. The answer holds those draws."""
    sample = _sampler(trials, batch, scale)
    samples, end = [sample(0)], time.monotonic() + _NOISE_SECONDS
    size = sum(each.numel() for each in samples[0].values())
    while not trials.setup.is_exact and length(samples[0]) and len(samples) * size < wanted and time.monotonic() < end:
        samples.append(sample(len(samples)))
    trials.levels = Levels.exact(samples[0]) if trials.setup.is_exact else Levels.estimated(samples)
    return samples


def _sampler(trials: Trials, batch: list[int], scale: float) -> Callable[[int], Arrays]:
    setup, reading = trials.setup, trials.setup.reading

    def added(salt: int) -> Arrays:
        assert isinstance(reading, AtAdditions)
        return reading.noise(trials.step(batch, scale, **({"salt": salt} if salt else {})))

    def salted(salt: int) -> Arrays:
        first, second = (reading.sums(_salted(trials, batch, SILENT, each)) for each in (salt, salt + 1))
        return times(minus(first, second), 2**-0.5)

    if isinstance(reading, AtAdditions):
        return added
    return salted if setup.is_salted else lambda salt: _response(trials, batch, setup.noise_scale, salt)


def _loud(trials: Trials, loudness: float) -> dict[int, float]:
    return {trials.loop.lag - (trials.loop.noise_lag or 0): loudness}


def _response(trials: Trials, batch: list[int], scale: float, salt: int, loudness: float = 1.0) -> Arrays:
    sums = trials.setup.reading.sums
    loud = trials.step(batch, scale, loud=_loud(trials, loudness), salt=salt)
    return times(minus(sums(loud), sums(trials.step(batch, scale))), 1 / loudness)


def _salted(trials: Trials, batch: list[int], scale: float, salt: int) -> Step:
    return trials.step(batch, scale, is_natural=True, salts={trials.loop.lag: salt + 1})


def _named(key: str, names: dict[str, str]) -> str:
    """A key begins with its module's number."""
    return names.get(key) or key.split(".", 1)[-1]


def _normals_drawn(trials: Trials) -> int:
    step = trials.replayed(trials.full)[trials.loop.lag - (trials.loop.noise_lag or 0)]
    return sum(size for size, _ in step.normals)


def _ratio(first: Arrays, second: Arrays) -> float:
    return length(first) / (length(second) or math.inf)


def _reach_other_weights(first: Arrays, second: Arrays) -> bool:
    """Whether part of the first noise is on coordinates that the second leaves out."""
    alone = {name: each[second[name] == 0] if name in second else each for name, each in first.items()}
    return _ratio(alone, first) > 0.03


def _at_additions(trials: Trials, reading: AtAdditions, names: dict[str, str]) -> Findings:
    usual, swapped = trials.steps(trials.full), trials.steps(trials.others)
    noise = reading.noise(usual[0])

    def loud(salt: int) -> Arrays:
        return reading.noise(
            trials.step(trials.small, loud=dict.fromkeys(range(trials.loop.lag + 1), _LOUD), salt=salt)
        )

    small = reading.noise(trials.step(trials.small))
    trials.setup.is_exact = have_same_sizes(small, loud(1))
    is_cut_off = not trials.setup.is_exact and _ratio(loud(0), small) < 0.9
    read_levels(trials, trials.full, 1.0, 0 if is_cut_off else _WANTED_DRAWS)
    drawn = _normals_drawn(trials)
    found: Findings = {
        "is_cut_off": is_cut_off,
        "leaky_buffers": [_named(each, names) for each in differing(usual[0], swapped[0], buffers=True)],
        "has_other_noise": 0 < drawn - sum(each.numel() for each in noise.values()) <= _FEW_DRAWS,
        "noise_follows_data": abs(_ratio(reading.noise(swapped[0]), noise) - 1) > _SAME,
        "is_noise_sparse": _reach_other_weights(reading.noise(swapped[0]), noise),
        "size_in_noise": abs(_ratio(small, noise) - 1) > _SAME,
        "size_in_update": bool(differing(usual[0], trials.step(trials.small))),
        "is_noise_shared": drawn < 0.9 * trials.levels.coordinates,
    }
    try:
        first, second = (minus(reading.sums(a), reading.sums(b)) for a, b in zip(usual[:2], swapped[:2]))
    except (ValueError, OutOfTime, Failed):  # The script ends here, or its next step is of another kind.
        return found
    is_carried = length(second) > 1e-3 * length(first) + 2 * reading.rounding(usual[1])
    is_tuned = abs(_ratio(reading.noise(swapped[1]), reading.noise(usual[1])) - 1) > _SAME
    carried = "sum" if is_carried and cosine(first, second) > 0.9 else "clip" if is_tuned else "other"
    if not (is_carried or is_tuned or differing(usual[1], swapped[1])):
        carried = "nothing"
    return {**found, "carried": carried}


def _in_update(trials: Trials, reading: InUpdate, names: dict[str, str], leaking: set[str]) -> Findings:
    """`leaking` are the weights that learnt from the batch while the sums that could be found were pinned."""
    setup, usual, swapped = trials.setup, trials.step(trials.full), trials.step(trials.others)
    if length(minus(usual.update, trials.step(trials.full, salt=0).update)) > 1e-6 * length(usual.update):
        raise Failed("a step could not be repeated exactly, as when noise comes straight from the operating system")
    found, responding = _find_noise(trials)
    learning = {*differing(usual, swapped), *differing(usual, swapped, buffers=True)}
    noised = set(trials.levels.deviations)
    if not leaking & noised:  # Then all noised sums were pinned, and these did not learn from them.
        responding -= leaking
    bare = sorted(learning - noised - responding, key=list({**usual.changes, **swapped.changes}).index)
    found["leaky_buffers"] = [_named(each, names) for each in bare if each in usual.buffers]
    found["unnoised"] = [_named(each, names) for each in bare if each not in usual.buffers]
    found["has_other_path"] = bool(learning & responding - noised)
    if not noised:
        return {**found, **_without_noise(trials)}
    reading.names = noised & usual.trained or noised - usual.buffers
    trials.levels = Levels({name: trials.levels.deviations[name] for name in reading.names}, trials.levels.errors)
    sample = _sampler(trials, trials.full, 1.0)(0)
    if not setup.is_salted:
        drawn = _normals_drawn(trials)
        found["is_noise_shared"] = drawn < 0.9 * trials.levels.coordinates
        other = _sampler(trials, trials.others, 1.0)(0)
        found["noise_follows_data"] = abs(_ratio(other, sample) - 1) > 3e-3
        found["is_noise_sparse"] = setup.is_exact and _reach_other_weights(other, sample)
    found["size_in_noise"] = abs(_ratio(_sampler(trials, trials.small, 1.0)(0), sample) - 1) > 0.02
    return {**found, "carried": _carried_in_update(trials)}


def _find_noise(trials: Trials) -> tuple[Findings, set[str]]:
    """Set the trials' levels. The set holds the tensors that a normal draw changes, if only through a gradient."""
    setup, full, responding = trials.setup, trials.full, set()
    if trials.loop.noise_lag is not None:
        responding = {name for name, each in _response(trials, full, 1.0, 0).items() if each.any()}
        for setup.noise_scale in (1.0, SILENT):  # A model's latent variables are normal draws too.
            first = _response(trials, full, setup.noise_scale, 0)
            setup.is_exact = have_same_sizes(first, _response(trials, full, setup.noise_scale, 1, _LOUD))
            if setup.is_exact:
                break
        if length(first) > 1e-6 * length(trials.step(full).update):
            louder = first if setup.is_exact else _response(trials, full, SILENT, 0, _LOUD)
            is_linear = length(minus(first, louder)) < 0.02 * length(first)
            read_levels(trials, full, 1.0, _WANTED_DRAWS * is_linear)
            loudest = max(float(each.max()) for each in trials.levels.deviations.values())
            audible = {name: each for name, each in trials.levels.deviations.items() if each.max() > 1e-6 * loudest}
            trials.levels = Levels(audible, trials.levels.errors)
            return {"is_linear": is_linear}, responding
    setup.is_salted, setup.is_exact = True, False
    if length(_sampler(trials, full, 1.0)(0)) <= 1e-5 * length(trials.step(full).update):
        return {}, set()
    samples = read_levels(trials, full, 1.0, _WANTED_DRAWS)
    batches = trials.small, [*trials.small, full[0]]
    effects = [minus(*(_salted(trials, each, setup.huge, salt).update for each in batches)) for salt in (0, 1)]
    found = {"is_linear": abs(_ratio(*effects) - 1) < 0.05, "kurtosis": excess_kurtosis(samples, trials.levels)}
    return found, responding


def _without_noise(trials: Trials) -> Findings:
    """What moves the weights in two steps without gradients is noise that no generator changes, decay or momentum."""
    lag = trials.loop.lag
    steps = trials.steps(trials.full, extra=1, scales={lag: SILENT, lag + 1: SILENT}, is_natural=True)
    first, second = steps[0].update, steps[-1].update
    if length(first) < 1e-3 * length(trials.step(trials.full).update) or abs(steps[0].along_weights) > 0.9:
        return {}
    if len(steps) > 1 and cosine(first, second) > 0.999:
        return {"has_same_noise": abs(_ratio(second, first) - 1) < 5e-3}
    return {"has_hidden_noise": True}


def _carried_in_update(trials: Trials) -> str | None:
    """Momentum carries a record into later updates too, but its noise along with it."""
    lag, reading = trials.loop.lag, trials.setup.reading

    def carried(batch: list[int], first: dict[str, Any], second: dict[str, Any]) -> float:
        usual = trials.steps(trials.full, extra=1, scales={lag + 1: SILENT}, **first)
        changed = trials.steps(batch, extra=1, scales={lag + 1: SILENT}, **second)
        now, later = (minus(reading.sums(a), reading.sums(b)) for a, b in zip(usual, changed))
        return _ratio(later, now)

    noises: list[dict[str, Any]] = [{}, {"loud": _loud(trials, 1.0)}]
    if trials.setup.is_salted:
        noises = [{"is_natural": True, "salts": {lag: salt, lag + 1: 9}} for salt in (1, 2)]
    try:
        return "sum" if carried(trials.others, {}, {}) > carried(trials.full, *noises) + 0.1 else "nothing"
    except ValueError:  # The script ends here.
        return None


def skips_empty(trials: Trials) -> bool | None:
    """Then the script draws once more before it steps, or steps without noise."""
    usual, empty = (
        trials.replay(trials.plan(batch, is_natural=True, pins=[], ends=[])) for batch in (trials.small, [])
    )
    if len(empty) != len(usual) or not usual:
        return None
    draws = [sum(len(each.draws_of(trials.loop.source)) for each in steps) for steps in (usual, empty)]
    normals = [sum(len(each.normals) for each in steps) for steps in (usual, empty)]
    has_stepped_unseen = trials.loop.batch_lag and normals[1] > normals[0]  # Loose weights show only in a gradient.
    return (draws[1] > draws[0] and not has_stepped_unseen) or normals[1] == 0 < normals[0]


def follows_data(trials: Trials, steps: int) -> bool:
    """Whether the noise's size changes in so many steps on other data, although every noised sum is the same."""
    return noises_differ(*_on_other_data(trials, steps))


def steers_by_data(trials: Trials, steps: int) -> bool:
    """The same for the figure that a scheduler is given. One from held-out data sees only the weights, and stays."""
    figures = ([figure for step in each for figure in step.steering] for each in _on_other_data(trials, steps))
    return any(abs(first - second) > 1e-5 * abs(first) for first, second in zip(*figures))


def _on_other_data(trials: Trials, steps: int) -> tuple[list[Step], list[Step]]:
    """The next steps as they are, and on other records with the same noised sums."""
    reading, source = trials.setup.reading, trials.loop.source
    first = trials.replay(Plan(steps, source))
    drawn = {index: step.draws_of(source)[0] for index, step in enumerate(first) if step.draws_of(source)}
    drawn = {index: draw for index, draw in drawn.items() if draw.was_used}  # The others measure the model.
    batches = {index: [(each + 1) % draw.population for each in draw.records] for index, draw in drawn.items()}
    ends, scales = [each.chances_to_end for each in first], dict.fromkeys(range(steps), 3.0)
    batches = batches if trials.loop.is_editable else {}
    return first, trials.replay(Plan(len(first), source, batches, scales, pins=reading.pins(first), ends=ends))


def noises_differ(first: list[Step], second: list[Step]) -> bool:
    """In any addition that both replays made."""
    return any(
        abs(_ratio({"": a.noise}, {"": b.noise}) - 1) > 1e-3
        for one, other in zip(first, second)
        for place in one.additions.keys() & other.additions.keys()
        for a, b in zip(one.additions[place], other.additions[place])
        if a.noise.shape == b.noise.shape
    )
