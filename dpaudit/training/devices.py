"""Where models run, and torch's own randomness there."""

import contextlib
import ctypes
import functools
import platform
import re
from collections.abc import Iterator

import torch

from dpaudit.errors import InputError


def find_device(name: str) -> torch.device:
    """The device of this name, made ready for use."""
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name):
        raise InputError(f"Unknown --device {name!r}. Use cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"--device {name} is not available on this machine. Use --device cpu.")
        # TF32 keeps three digits, too few for a clipped norm to be trusted.
        torch.backends.cudnn.allow_tf32 = False
    keep_freed_memory()
    return device


@functools.cache
def keep_freed_memory() -> None:
    """Ask glibc to reuse up to 256 MB of freed memory instead of returning it to the system at once.

    Otherwise every step faults its activations in afresh, which can take as long as computing them.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**28)


@contextlib.contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """Seed torch inside this block, and give the caller's generator back afterwards."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.manual_seed(seed)
        yield
