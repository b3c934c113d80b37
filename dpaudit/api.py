"""The Python API: one function for each command.

    result = dpaudit.audit(model, x_test, y_test, groups={"sex": sex}, train=(x_train, y_train),
                           accountant=privacy_engine.accountant, delta=1e-5, clip=1.0)
    print(result.findings)

`model` is an `nn.Module`, which is copied and never changed, or the path of a model file. Records are given
as tensors or arrays `x` and `y`, or with `data=` as on the command line. Every other keyword is an option
of the command line, with underscores; `config=` names a YAML file. Bad input raises `InputError`.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dpaudit.audits import commands
from dpaudit.audits.commands import Request
from dpaudit.audits.results import Result
from dpaudit.config import Settings, build_settings
from dpaudit.data.arrays import array_part, array_source
from dpaudit.data.dataset import Part, Source
from dpaudit.errors import InputError
from dpaudit.files import check_outputs
from dpaudit.report.formats import check_formats, write_report

if TYPE_CHECKING:
    from torch import nn

    from dpaudit.audits.budget import BudgetResult
    from dpaudit.audits.canary import CanaryResult
    from dpaudit.audits.disparity import DisparityResult
    from dpaudit.audits.exposure import ExposureResult
    from dpaudit.audits.fnr import FnrResult
    from dpaudit.audits.full import AuditResult
    from dpaudit.audits.membership import MembershipResult
    from dpaudit.audits.pretrain import PretrainResult
    from dpaudit.audits.robustness import AttackResult
    from dpaudit.audits.sweep import SweepResult
    from dpaudit.audits.train import TrainResult

R = TypeVar("R", bound=Result)
Array = Any  # A tensor, an array, or anything else that NumPy reads.


def train(model: Any = None, x: Array = None, y: Array = None, **options: Any) -> "TrainResult":
    """Train a copy of `model`, or a built-in architecture. The result's `model` is the trained classifier.

    `x` and `y` are the training rows. `test=(x, y)` gives test rows; otherwise some are held out.
    Nothing is saved unless `out=` or `release=` is given.
    """
    return _call(commands.train, model, x, y, options, rows_are_training=True)


def disparity(model: Any = None, x: Array = None, y: Array = None, **options: Any) -> "DisparityResult":
    """Accuracy by class and group on the test rows `x` and `y`.

    `groups` is one value for each row, or a mapping from names to such. `twin=True` also needs
    `train=(x, y)` or `train=(x, y, groups)`.
    """
    return _call(commands.disparity, model, x, y, options)


def fnr(model: Any = None, x: Array = None, y: Array = None, **options: Any) -> "FnrResult":
    """Feature-to-noise ratios of the training rows `x` and `y`. Without a model, before training."""
    return _call(commands.fnr, model, x, y, options, rows_are_training=True, test_is_needed=False)


def attack(model: Any, x: Array = None, y: Array = None, **options: Any) -> "AttackResult":
    """Robust accuracy on the test rows `x` and `y`, at each `radius`."""
    return _call(commands.attack, model, x, y, options)


def compare_pretrain(x: Array = None, y: Array = None, **options: Any) -> "PretrainResult":
    """Private fine-tuning against private training from scratch, on the training rows `x` and `y`."""
    return _call(commands.compare_pretrain, None, x, y, options, rows_are_training=True)


def audit(model: Any = None, x: Array = None, y: Array = None, **options: Any) -> "AuditResult":
    """Disparity with a twin, feature-to-noise ratios and an attack. Without a model, one is trained first.

    `accountant` takes an Opacus accountant, from whose history ε is recomputed.
    """
    return _call(commands.audit, model, x, y, options, rows_are_training=model is None and "train" not in options)


def sweep(config: str | Path | None = None, **options: Any) -> "SweepResult":
    """A grid of runs. `grid=` and `methods=` may be given here or in the config."""
    return _call(commands.sweep, None, None, None, options | {"config": config})


def membership(model: Any, x: Array = None, y: Array = None, **options: Any) -> "MembershipResult":
    """Membership inference, with the test rows `x` and `y` as non-members and `train=(x, y)` as members."""
    return _call(commands.membership, model, x, y, options)


def canary(x: Array = None, y: Array = None, **options: Any) -> "CanaryResult":
    """A lower bound on the ε of a training recipe, from one run on the training rows `x` and `y`."""
    return _call(commands.canary, None, x, y, options, rows_are_training=True)


def exposure(x: Array = None, y: Array = None, **options: Any) -> "ExposureResult":
    """The leave-one-out distinguishability of the training rows `x` and `y`."""
    return _call(commands.exposure, None, x, y, options, rows_are_training=True, test_is_needed=False)


def budget(kind: str, config: str | Path | None = None, **options: Any) -> "BudgetResult":
    """What a mechanism costs: `budget("dpsgd", sigma=1, sample_rate=0.01, steps=1000)`."""
    return run(commands.budget, Request(build_settings(options, config, kind), kind), config)


def load_model(path: str | Path, arch: str | None = None) -> "nn.Module":
    """The classifier in a checkpoint or release. `arch` names your factory, if it was trained with one."""
    from dpaudit.models.model_files import open_model_file
    from dpaudit.training.checkpoint import is_ours, restore

    file = open_model_file(str(path), trust=False)
    if not is_ours(file):
        raise InputError(f"{path} was not written by dpaudit. Load it as you saved it.")
    return restore(file, str(path), arch, trust=False).model


def run(command: Callable[[Request], R], request: Request, config: str | Path | None = None) -> R:
    """Check the output paths, run the command, and write its reports."""
    settings = request.settings
    check_formats(settings.report)
    others = [path for path in (request.model, config) if isinstance(path, str | Path)]
    check_outputs(
        settings.outputs_written(saves=not isinstance(request.model, str)), [*settings.inputs_read(), *others]
    )
    result = command(request)
    for path in settings.report:
        write_report(result, path)
    return result


def _call(
    command: Callable[[Request], R],
    model: Any,
    x: Array,
    y: Array,
    options: dict[str, Any],
    rows_are_training: bool = False,
    test_is_needed: bool = True,
) -> R:
    config, groups, accountant = (options.pop(key, None) for key in ("config", "groups", "accountant"))
    other = options.pop("test" if rows_are_training else "train", None)
    settings = build_settings(options, config)
    if (x is None) != (y is None) or (x is None and (groups is not None or other is not None)):
        raise InputError("Pass both x and y, or neither and `data=`.")
    source = None
    if x is not None:
        if settings.given("data"):
            raise InputError("Pass either x and y or `data=`, not both.")
        settings = settings.replace(data="the arrays given")
        source = _source((x, y, groups), other, rows_are_training, test_is_needed, settings)
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    return run(command, Request(settings, model, source, accountant), config)


def _source(rows: tuple, other: Any, rows_are_training: bool, test_is_needed: bool, settings: Settings) -> Source:
    notes: list[str] = []
    first = _part(rows, settings, notes)
    second = None if other is None else _part(tuple(other), settings, notes)
    if rows_are_training:
        return array_source(first, second or (None if test_is_needed else first.take(np.arange(1))), notes)
    return array_source(second or first.take(np.arange(0)), first, notes, like=first)


def _part(rows: tuple, settings: Settings, notes: list[str]) -> Part:
    if len(rows) not in (2, 3):
        raise InputError("Rows are given as (x, y) or (x, y, groups).")
    x, y, groups = (*rows, None)[:3]
    if groups is not None and not isinstance(groups, Mapping):
        groups = dict(groups.items()) if hasattr(groups, "columns") else {getattr(groups, "name", 0) or "group": groups}
    named = {str(name): _array(values) for name, values in (groups or {}).items()}
    return array_part(_array(x), _array(y), named, settings, "the arrays given", notes)


def _array(values: Array) -> np.ndarray:
    # Made contiguous, since a tensor's memory format says nothing of what its axes mean.
    return np.ascontiguousarray(values.detach().cpu().numpy() if hasattr(values, "detach") else values)
