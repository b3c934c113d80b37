"""Where models run, and torch's own randomness there."""

import contextlib
import ctypes
import functools
import os
import platform
import random
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from dpaudit.engine.base import Batch, Loss
from dpaudit.errors import InputError

_is_in_full_precision = ContextVar("is_in_full_precision", default=False)


def find_device(name: str) -> torch.device:
    """The device of this name, made ready for use. Under torchrun, a GPU without a number is that of `LOCAL_RANK`.

    `auto` never takes mps, which lacks the float64 that tables and amounts need.
    """
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9]\d{0,2}))?", name):
        raise InputError(f"Unknown --device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    keep_freed_memory()
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name == "mps" and torch.backends.mps.is_available():
        return torch.device("mps")
    if name == "mps" or not torch.cuda.is_available():
        raise InputError(f"--device {name} is not available on this machine. Use --device cpu.")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    if index >= (count := torch.cuda.device_count()):
        raise InputError(
            f"cuda:{index} is not available on this machine, which has {count} GPU(s). Name another --device, "
            "or start no more processes than there are GPUs."
        )
    return torch.device("cuda", index)


def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a GPU that computes in bfloat16. Older ones emulate it, more slowly than float32."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def computing_in(precision: str, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A block whose matrix products and convolutions are in this precision, float32 or bfloat16."""
    if precision == "float32":
        return contextlib.nullcontext()
    # Cached casts of the weights would outlive a step inside `full_precision`, and cannot be part of a CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Set aside the caller's TF32, bfloat16 and autocast settings. They keep too few digits to clip by.

    Inside another such block it costs nothing, so a run whose steps are short holds one for all of them.
    """
    return contextlib.nullcontext() if _is_in_full_precision.get() else _in_full_precision()


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operations = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    before = [each.fp32_precision for each in operations]
    token = _is_in_full_precision.set(True)
    try:
        with _older_tf32_flags_off(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            for each in operations:
                each.fp32_precision = "ieee"
            yield
    finally:
        _is_in_full_precision.reset(token)
        for each, precision in zip(operations, before, strict=True):
            each.fp32_precision = precision


@contextlib.contextmanager
def _older_tf32_flags_off() -> Iterator[None]:
    """torch has two sets of flags for TF32. Where they disagree, whatever reads the older set raises an error."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(RuntimeError):  # The caller's own disagree already.
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
            torch.backends.cudnn.allow_tf32 = False
        yield


@contextlib.contextmanager
def input_gradients(model: torch.nn.Module) -> Iterator[None]:
    """cuDNN's recurrent layers give no gradient in evaluation mode, so a model with one does without cuDNN here."""
    was_enabled = torch.backends.cudnn.enabled
    is_recurrent = any(isinstance(layer, torch.nn.RNNBase | torch.jit.ScriptModule) for layer in model.modules())
    torch.backends.cudnn.enabled = was_enabled and not is_recurrent
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def with_weights_in_place(loss: Loss, model: torch.nn.Module) -> Loss:
    """The loss without cuDNN if the model is recurrent, since `flatten_parameters` would then move its weights.

    Many models call that in `forward`. It would count as a write, and cut the weights off from their flat tensor.
    """
    if not any(isinstance(layer, torch.nn.RNNBase) and next(layer.parameters()).is_cuda for layer in model.modules()):
        return loss

    def without_cudnn(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        with input_gradients(model):
            return loss(model, batch)

    return without_cudnn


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
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        # `torch.manual_seed` would also queue this seed for a GPU that is not in use yet, and that cannot be undone.
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        if torch.backends.mps.is_available():
            torch.mps.manual_seed(seed)
        yield


@contextlib.contextmanager
def all_seeded(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and Python inside this block, and give the caller's generators back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with torch_seeded(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
