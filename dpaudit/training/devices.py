"""Where models run, and torch's own randomness there."""

import contextlib
import re
from collections.abc import Iterator

import torch

from dpaudit.errors import InputError


def find_device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name):
        raise InputError(f"Unknown --device {name!r}. Use cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"--device {name} is not available on this machine. Use --device cpu.")
        # TF32 keeps three digits, too few for a clipped norm to be trusted.
        torch.backends.cudnn.allow_tf32 = False
    return device


@contextlib.contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """Seed torch inside this block, and give the caller's generator back afterwards."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.manual_seed(seed)
        yield
