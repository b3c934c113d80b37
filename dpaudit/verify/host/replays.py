"""Replaying steps. The process forks, and the copy runs on under a plan until those steps have ended."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import random
import signal
import stat
import time
from typing import Any, NoReturn

import torch
from torch import Tensor

from .steps import Plan, Step


class Resume(BaseException):
    """Raised in a copy, to leave the experiment and go on with the script."""

    def __init__(self, plan: Plan, pipe: int) -> None:
        self.plan, self.pipe = plan, pipe


class Failed(Exception):
    """A replay gave nothing to measure. The message says why."""


class OutOfTime(Failed):
    """No further replay fits."""


class Replayer:
    """No replay begins after `deadline`, or runs past it."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.count = 0  # Of the replays so far.
        self.ending: list[int] = []  # The copies that have answered, and have not been waited for.

    def __call__(self, plan: Plan) -> list[Step]:
        """The steps that the script takes under this plan. There are fewer if it ends or fails."""
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise OutOfTime("the time ran out; raise --time-limit")
        self.count += 1
        reading, writing = os.pipe()
        state, offsets = random.getstate(), _file_offsets()
        child = os.fork()
        if not child:
            random.setstate(state)  # Python seeds this one afresh in a child.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            os.close(reading)
            nowhere = os.open(os.devnull, os.O_WRONLY)
            for stream in (1, 2):
                os.dup2(nowhere, stream)
            raise Resume(plan, writing)
        os.close(writing)
        with os.fdopen(reading, "rb") as answer:
            try:
                steps = pickle.load(answer)
            except (EOFError, pickle.UnpicklingError):
                steps = []
        for descriptor, offset in offsets.items():  # A copy shares them.
            os.lseek(descriptor, offset, os.SEEK_SET)
        self.ending.append(child)
        if len(self.ending) > 2:  # A copy takes a while to free its memory, and the next one need not wait for that.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.ending.pop(0), 0)
        return steps


def answer(pipe: int, steps: list[Step]) -> NoReturn:
    """End a copy."""
    try:
        with os.fdopen(pipe, "wb") as stream:
            _Pickler(stream).dump(steps)
    finally:
        os._exit(0)


class _Pickler(pickle.Pickler):
    """Sends a flat tensor as its bytes, which is many times quicker than torch's own way."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or not value.numel():
            return NotImplemented
        value = value.contiguous()
        return _tensor, (ctypes.string_at(value.data_ptr(), value.numel() * value.element_size()), value.element_size())


def _tensor(content: bytes, size: int) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.float64 if size == 8 else torch.float32)


def _file_offsets() -> dict[int, int]:
    offsets = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets
