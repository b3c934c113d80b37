"""The CPU, standing in for a GPU. A step is replayed by forking, which CUDA does not survive.

A script that asks whether there is a GPU is told no, unless it would then stop. One that uses a GPU anyway gets the
CPU. Without CUDA, torch itself turns off autocast, GradScaler, DataParallel and a loader's pinned memory.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import linecache
import re
import sys
from types import FrameType, SimpleNamespace
from typing import Any, Callable

import torch

from . import patching
from .patching import after_import, patch

_GPU = re.compile(r"(cuda|mps)(:\d+)?")
_MEMORY = 2**36  # In bytes.
_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye from_file full full_like
    hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like randint randint_like
    randn randn_like randperm range scalar_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor
    tril_indices triu_indices zeros zeros_like
"""
_METHODS = "new new_empty new_full new_ones new_tensor new_zeros"
_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_CHORES = """
    init set_device set_stream synchronize ipc_collect set_per_process_memory_fraction reset_peak_memory_stats
    reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats
"""


def stand_in() -> None:
    """From now on, whatever is sent to a GPU stays on the CPU."""
    torch.cuda.is_available()  # torch counts the devices once. Now they are hidden, whatever the script sets later.
    _place_tensors()
    _answer_housekeeping()
    _share_randomness()
    _place_trainers()
    torch.cuda.is_available = _is_available
    torch.cuda.device_count = _device_count


def _on_cpu(device: Any) -> Any:
    """A bare number names a GPU too."""
    is_gpu = type(device) is int or (isinstance(device, (str, torch.device)) and _GPU.fullmatch(str(device)))
    return torch.device("cpu") if is_gpu else device


def _making(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if "device" in keywords:
        keywords["device"] = _on_cpu(keywords["device"])
    keywords.pop("pin_memory", None)
    return original(*arguments, **keywords)


def _moving(original: Any, moved: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return _making(original, moved, *map(_on_cpu, arguments[:1]), *arguments[1:], **keywords)


def _typing(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A type may be given by name, as `torch.cuda.FloatTensor`."""
    return original(*(each.replace(".cuda", "") if isinstance(each, str) else each for each in arguments), **keywords)


def _loading(original: Any, f: Any, map_location: Any = None, *arguments: Any, **keywords: Any) -> Any:
    """A file that was saved on a GPU asks for one too."""
    return original(f, "meta" if str(map_location) == "meta" else "cpu", *arguments, **keywords)


def _place_tensors() -> None:
    with contextlib.suppress(ImportError):  # torch 1 has no default device.
        from torch.utils import _device

        _device._device_constructors()  # It remembers the functions that it will be called with: torch's own.
        patch(_device.DeviceContext, "__init__", _moving)
    for name in _FACTORIES.split():
        if hasattr(torch, name):
            patch(torch, name, _making)
    for name in _METHODS.split():
        patch(torch.Tensor, name, _making)
    for owner in (torch.Tensor, torch.nn.Module):
        patch(owner, "to", _moving)
    for name in ("cuda", "pin_memory"):
        patch(torch.Tensor, name, lambda original, tensor, *arguments, **keywords: tensor)
    for name in _TYPES.split():
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    patch(torch.Tensor, "type", _typing)
    patch(torch, "set_default_tensor_type", _typing)
    patch(torch, "load", _loading)
    patch(torch.jit, "load", _loading)


class _Idle(contextlib.nullcontext):
    """A stream, an event or a choice of device. On the CPU there is nothing to wait for."""

    def _nothing(self, *arguments: Any, **keywords: Any) -> _Idle:
        return self

    record = record_event = synchronize = wait = wait_event = wait_stream = query = _nothing

    def elapsed_time(self, end: _Idle) -> float:
        return 1.0  # Not zero, which a script might divide by.


def _answer_housekeeping() -> None:
    properties = SimpleNamespace(name="CPU", total_memory=_MEMORY, major=8, minor=0, multi_processor_count=1)
    answers = {
        **dict.fromkeys(_CHORES.split()),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Idle()),
        **dict.fromkeys(("current_device", "utilization", "memory_usage"), 0),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "is_bf16_supported": True,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_stats": collections.defaultdict(int),
        "memory_summary": "",
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _answering(answer))
    for name in ("Stream", "Event", "device"):
        _replace_class(torch.cuda, name, _answering(_Idle()))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _answering(0))
    patch(torch.Tensor, "record_stream", _answering(None))


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *arguments, **keywords: answer


def _replace_class(owner: Any, name: str, make: Callable[..., Any]) -> None:
    """Calling it now calls `make`. It stays a class, for annotations and `isinstance`."""
    real = getattr(owner, name)

    class Kind(type(real)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return (make if cls is replacement else super().__call__)(*arguments, **keywords)

        def __instancecheck__(cls, instance: Any) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return (real if cls is replacement else cls) in other.__mro__

    replacement = Kind(name, (real,), {"__module__": owner.__name__})
    setattr(owner, name, replacement)


def _share_randomness() -> None:
    """The CPU's generator draws what the GPU's would, so a seed or a state that is set for that one must reach it."""
    generator = torch.Generator
    _replace_class(torch, "Generator", lambda device="cpu": generator(_on_cpu(device)))

    def seeding(original: Any, seed: int) -> None:
        if _is_users(sys._getframe(2)):  # torch.manual_seed calls this too.
            torch.manual_seed(seed)

    for name in ("manual_seed", "manual_seed_all"):
        patch(torch.cuda, name, seeding)
    patch(torch.cuda, "initial_seed", lambda original: torch.initial_seed())
    patch(torch.cuda, "get_rng_state", lambda original, device=None: torch.get_rng_state())
    patch(torch.cuda, "get_rng_state_all", lambda original: [torch.get_rng_state()])
    patch(torch.cuda, "set_rng_state", _restore)


def _restore(original: Any, new_state: torch.Tensor, device: Any = None) -> None:
    if new_state.shape == torch.get_rng_state().shape:
        torch.set_rng_state(new_state)
    else:  # A real GPU's, from a checkpoint.
        torch.default_generator.manual_seed(hash(tuple(new_state.tolist())) % 2**63)


def _place_trainers() -> None:
    """These look for a GPU themselves if they are told to use one, or to use its mixed precision."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        _adjust(f"{package}.trainer.trainer", "Trainer", _lightning_on_cpu)
    for package in ("lightning.fabric", "lightning_fabric"):
        _adjust(f"{package}.fabric", "Fabric", _lightning_on_cpu)
    _adjust("accelerate.accelerator", "Accelerator", lambda keywords: keywords.pop("mixed_precision", None))
    after_import(
        "transformers.training_args", lambda module: patch(module.TrainingArguments, "__post_init__", _in_float32)
    )


def _adjust(module: str, name: str, change: Callable[[dict[str, Any]], Any]) -> None:
    """`change` gets the keywords with which this class is called."""

    def made(original: Any, /, *arguments: Any, **keywords: Any) -> None:
        change(keywords)
        original(*arguments, **keywords)

    after_import(module, lambda loaded: patch(getattr(loaded, name), "__init__", made))


def _lightning_on_cpu(keywords: dict[str, Any]) -> None:
    """Several GPUs become as many processes, which is true to the script, and which cannot be followed."""
    devices = keywords.pop("gpus", None) or keywords.get("devices")
    if keywords.get("accelerator") in ("gpu", "cuda", "mps") or (devices and keywords.get("accelerator") != "cpu"):
        count = len(devices) if isinstance(devices, (list, tuple)) else devices if isinstance(devices, int) else 1
        keywords.update(accelerator="cpu", devices=max(count, 1))
    if "16" in str(keywords.get("precision")) and "true" not in str(keywords["precision"]):
        del keywords["precision"]


def _in_float32(original: Any, options: Any, *arguments: Any) -> None:
    vars(options).update(fp16=False, bf16=False, fp16_full_eval=False, bf16_full_eval=False, tf32=None)
    original(options, *arguments)


def _is_users(frame: FrameType) -> bool:
    return patching.is_users(frame.f_code.co_filename)


def _is_available() -> bool:
    caller = sys._getframe(1)
    return _is_users(caller) and caller.f_lineno in _insisting_lines(caller.f_code.co_filename)


def _device_count() -> int:
    """A script may divide by it. A library would go on to use the device."""
    return int(_is_users(sys._getframe(1)))


@functools.lru_cache(maxsize=None)
def _insisting_lines(filename: str) -> set[int]:
    """The lines of the conditions on which a file stops: an `assert`, or an `if` with a branch that raises or exits."""
    lines: set[int] = set()
    for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and any(map(_stops, node.body + node.orelse))):
            lines.update(range(node.test.lineno, (node.test.end_lineno or 0) + 1))
    return lines


def _stops(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call):
        return getattr(call.func, "attr", getattr(call.func, "id", "")) in ("exit", "quit")
    return isinstance(statement, ast.Raise)
