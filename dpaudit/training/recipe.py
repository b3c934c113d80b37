"""From options, most of them unset, to a complete recipe and privacy plan."""

import math
from typing import Literal, NamedTuple

from pydantic import Field

from dpaudit.config import Settings
from dpaudit.errors import InputError
from dpaudit.privacy.accounting import calibrate
from dpaudit.privacy.plan import Plan, default_delta
from dpaudit.record import Record

DEFAULT_EPSILON = 3.0
DEFAULT_CLIP = 1.0
MIN_DEFAULT_STEPS = 140


class Recipe(Record):
    """How a model is optimised. Without a learning rate, one is searched for, which privacy rules out."""

    steps: int = Field(ge=1)
    batch_size: int = Field(ge=1)
    lr: float | None
    momentum: float
    optimizer: Literal["sgd", "adam"]
    weight_decay: float = 0.0
    average: float = 0.0


class Defaults(NamedTuple):
    epochs: int
    batch_size: int
    momentum: float
    # The default learning rate lets the noise move each weight by `drift` over the whole run,
    # as long as a full step, lr × clip / (1 - momentum), stays below `longest_step`.
    drift: float
    longest_step: float


_PAPER = Defaults(20, 128, 0.0, math.inf, 20.0)
_BY_ARCH = {
    "cnn": Defaults(15, 512, 0.9, 0.08, 1.0),
    "deep-cnn": Defaults(15, 512, 0.9, 0.04, 1.0),
    "mlp": Defaults(20, 512, 0.9, 0.06, 1.0),
    "linear": Defaults(20, 512, 0.9, 0.2, 2.0),
    "scatter-linear": Defaults(20, 4096, 0.9, 0.1, 16.0),
    "two-layer-cnn": Defaults(15, 512, 0.9, 1.0, 20.0),
}


def resolve(settings: Settings, arch: str, kind: str, records: int, notes: list[str]) -> tuple[Recipe, Plan | None]:
    defaults = _PAPER if (kind, arch) == ("patches", "two-layer-cnn") else _BY_ARCH.get(arch, _BY_ARCH["mlp"])
    batch_size = settings.batch_size or min(defaults.batch_size, math.ceil(records / 7))
    if batch_size > records:
        notes.append(f"The batch size was capped at the {records:,} training rows.")
        batch_size = records
    steps = settings.steps or max(1, round((settings.epochs or defaults.epochs) * records / batch_size))
    if not (settings.steps or settings.epochs):
        steps = max(steps, MIN_DEFAULT_STEPS)
    if steps > 10**8:
        raise InputError(f"The run would take {steps:.3g} steps. Lower --epochs or raise --batch-size.")
    momentum = settings.momentum
    if momentum is None:
        momentum = 0.9 if settings.optimizer == "adam" else defaults.momentum
    plan = None if settings.no_privacy else _plan(settings, records, batch_size, steps, notes)
    lr = settings.lr
    if lr is None and plan and settings.optimizer == "adam":
        lr = min(0.03, defaults.drift / math.sqrt(steps) * 1.5)
    elif lr is None and plan:
        step = min(defaults.longest_step, defaults.drift * batch_size / plan.noise_multiplier / math.sqrt(steps))
        lr = float(f"{step * (1 - momentum) / plan.max_grad_norm:.3g}")
    recipe = Recipe(
        steps=steps,
        batch_size=batch_size,
        lr=lr,
        momentum=momentum,
        optimizer=settings.optimizer,
        weight_decay=settings.weight_decay,
        average=settings.average or 0.0,
    )
    return recipe, plan


def _plan(settings: Settings, records: int, batch_size: int, steps: int, notes: list[str]) -> Plan:
    delta = settings.delta or default_delta(records)
    if delta >= 1 / records:
        notes.append(
            f"δ = {delta:g} is at least 1/N for these {records:,} rows, so the guarantee would allow whole records "
            f"to be published. Use --delta {default_delta(records):g} or less."
        )
    rate = batch_size / records
    sigma = settings.sigma or calibrate(settings.epsilon or DEFAULT_EPSILON, rate, steps, delta)
    clip = settings.clip or DEFAULT_CLIP
    if not 1e-15 < clip < 1e15 or not 1e-25 < clip * sigma < 1e25:
        raise InputError("--clip or --sigma is beyond what 32-bit floats hold exactly. Use a moderate value.")
    return Plan(
        records=records,
        sample_rate=rate,
        steps=steps,
        noise_multiplier=sigma,
        max_grad_norm=clip,
        delta=delta,
    )
