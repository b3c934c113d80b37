"""Replaying a step: the process forks, and the copy runs on under a plan until that step has ended."""

import os
import pickle
import random
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from dpaudit.verification.host.draws import Steering
from dpaudit.verification.host.watch import Gate, Step

_ending: list[int] = []


@dataclass(frozen=True)
class Plan:
    """A gate for each step to run. A `salt` draws other noise, and `later_salt` does so from the second step on."""

    gates: tuple[Gate, ...]
    salt: int | None = None
    spares_fixed_seeds: bool = False
    later_salt: int | None = None
    steering: Steering = "usual"


@dataclass(frozen=True)
class Replayed:
    """The steps that a copy ran, and whether it got to steer a draw."""

    steps: list[Step]
    was_steered: bool


class Resume(BaseException):
    """Raised in a copy, to leave the experiment and go on with the script."""

    def __init__(self, plan: Plan, pipe: int) -> None:
        self.plan, self.pipe = plan, pipe


def replay(plan: Plan) -> Replayed | None:
    """What the script does under this plan, or None if it fails."""

    def resume(pipe: int) -> NoReturn:
        raise Resume(plan, pipe)

    return _forked(resume)


def in_copy(work: Callable[[], Any]) -> Any:
    """The value of `work`, which leaves this process as it was. None if it fails."""

    def run(pipe: int) -> NoReturn:
        try:
            send(pipe, work())
        finally:
            os._exit(1)

    return _forked(run)


def send(pipe: int, value: Any) -> NoReturn:
    """End a copy, with this as its answer."""
    with os.fdopen(pipe, "wb") as stream:
        pickle.dump(value, stream)
    os._exit(0)


def _forked(in_child: Callable[[int], NoReturn]) -> Any:
    reading, writing = os.pipe()
    state = random.getstate()  # Python seeds this one afresh in a child.
    seconds_left = signal.alarm(0)
    child = os.fork()
    signal.alarm(seconds_left)
    if not child:
        random.setstate(state)
        os.close(reading)
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):
            os.dup2(nowhere, stream)
        in_child(writing)
    os.close(writing)
    with os.fdopen(reading, "rb") as answer:
        content = answer.read()
    _ending.append(child)
    if len(_ending) > 2:  # A copy takes a while to free its memory, and the next one need not wait for that.
        os.waitpid(_ending.pop(0), 0)
    return pickle.loads(content) if content else None
