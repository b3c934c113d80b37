"""From options, most of them unset, to a complete recipe and privacy plan."""

import math
from typing import Literal, NamedTuple

from pydantic import Field

from dpaudit.config import Settings
from dpaudit.errors import InputError
from dpaudit.models.classifier import ModelSpec
from dpaudit.privacy.accounting import History, calibrate
from dpaudit.privacy.plan import Plan, default_delta
from dpaudit.record import Record

DEFAULT_EPSILON = 3.0
DEFAULT_CLIP = 1.0
MIN_DEFAULT_STEPS = 140


class Recipe(Record):
    """How a model is optimised. Without a learning rate, one is searched for, which privacy rules out."""

    steps: int = Field(ge=1, le=10**8)
    batch_size: int = Field(ge=1)
    lr: float | None
    momentum: float
    optimizer: Literal["sgd", "adam"]
    weight_decay: float = 0.0
    average: float = 0.0
    batches: Literal["records", "users", "cyclic"] = "records"
    clipping: str = "flat"
    adapt_rate: float = 0.0
    freeze: float = 0.0
    freeze_at: list[float] = Field(default_factory=list)
    augment: list[str] = Field(default_factory=list)
    views: int = Field(default=1, ge=1, le=1024)


class Defaults(NamedTuple):
    epochs: int
    batch_size: int
    momentum: float
    # The default learning rate lets the noise move each weight by `drift` over the whole run,
    # as long as a full step, lr × clip / (1 - momentum), stays below `longest_step`.
    drift: float
    longest_step: float


_DEFAULTS = {
    "paper": Defaults(20, 128, 0.0, math.inf, 20.0),
    "cnn": Defaults(15, 512, 0.9, 0.08, 1.0),
    "deep-cnn": Defaults(15, 512, 0.9, 0.04, 1.0),
    "mlp": Defaults(20, 512, 0.9, 0.06, 1.0),
    "linear": Defaults(20, 512, 0.9, 0.2, 2.0),
    "scatter-linear": Defaults(20, 4096, 0.9, 0.1, 16.0),
    "two-layer-cnn": Defaults(15, 512, 0.9, 1.0, 20.0),
    "head": Defaults(40, 2048, 0.9, 0.05, 4.0),
    "backbone": Defaults(3, 512, 0.9, 0.001, 0.05),
}


def _defaults(spec: ModelSpec) -> Defaults:
    is_paper = (spec.layout.kind, spec.arch) == ("patches", "two-layer-cnn")
    return _DEFAULTS.get("paper" if is_paper else "head" if spec.head_only else spec.arch, _DEFAULTS["mlp"])


def batch_size_of(settings: Settings, usual: int, units: int, notes: list[str]) -> int:
    batch_size = settings.batch_size or min(usual, math.ceil(units / 7))
    if batch_size > units:
        notes.append(
            f"The batch size was capped at the {units:,} training {'users' if settings.has_users else 'rows'}."
        )
    return min(batch_size, units)


def delta_of(settings: Settings, units: int, notes: list[str]) -> float:
    delta = settings.delta or default_delta(units)
    if delta >= 1 / units:
        notes.append(
            f"δ = {delta:g} is at least 1/N for N = {units:,}, so the guarantee would allow whole records to be "
            f"published. Use --delta {default_delta(units):g} or less."
        )
    return delta


def resolve(
    settings: Settings, spec: ModelSpec, units: int, notes: list[str], earlier: History = ()
) -> tuple[Recipe, Plan | None]:
    """`units` counts the training records, or the users. `earlier` is what has been spent on them already."""
    defaults = _defaults(spec)
    batch_size = batch_size_of(settings, defaults.batch_size, units, notes)
    steps = settings.steps or min(10**9, (settings.epochs or defaults.epochs) * units / batch_size)
    steps = max(1 if settings.steps or settings.epochs else MIN_DEFAULT_STEPS, round(steps))
    if steps > 10**8:
        raise InputError("The run would take over 100 million steps. Lower --epochs or raise --batch-size.")
    momentum = settings.momentum
    if momentum is None:
        momentum = 0.9 if settings.optimizer == "adam" else defaults.momentum
    plan = None if settings.no_privacy else _plan(settings, units, batch_size, steps, notes, earlier)
    lr = settings.lr
    if lr is None and plan and settings.optimizer == "adam":
        lr = float(f"{min(0.03, 1.5 * defaults.drift / math.sqrt(steps)):.3g}")
    elif lr is None and plan:
        step = min(defaults.longest_step, defaults.drift * batch_size / plan.noise_multiplier / math.sqrt(steps))
        lr = float(f"{step * (1 - momentum) / plan.max_grad_norm:.3g}")
    elif lr is None and spec.personal:
        lr = 0.3 * (1 - momentum)  # The search needs one loss for the whole model, which personal heads lack.
    recipe = Recipe(
        steps=steps,
        batch_size=batch_size,
        lr=lr,
        momentum=momentum,
        optimizer=settings.optimizer,
        weight_decay=settings.weight_decay,
        average=settings.average or 0.0,
        batches="users" if settings.has_users else "records",
    )
    return recipe.model_copy(update=_remedies(settings, spec)), plan


def _remedies(settings: Settings, spec: ModelSpec) -> dict[str, object]:
    remedies: dict[str, object] = {"clipping": settings.clipping}
    if settings.clipping == "global-adapt":
        remedies["adapt_rate"] = settings.adapt_rate
    if settings.freeze:
        remedies |= {"freeze": settings.freeze, "freeze_at": settings.freeze_at or [0.25, 0.5]}
    if settings.augment:
        if spec.layout.kind != "image" or settings.has_users:
            raise InputError("--augment needs images, and privacy for each record. Leave it out.")
        usual = ["shift", "flip"] if spec.layout.shape[0] >= 3 else ["shift"]  # A mirrored digit is no digit.
        remedies |= {"views": settings.augment, "augment": settings.augment_with or usual}
    return remedies


def _plan(settings: Settings, units: int, batch_size: int, steps: int, notes: list[str], earlier: History) -> Plan:
    delta, rate = delta_of(settings, units, notes), batch_size / units
    sigma = settings.sigma or calibrate(settings.epsilon or DEFAULT_EPSILON, rate, steps, delta, earlier)
    count_noise = None
    if settings.clipping == "global-adapt":
        count_noise = max(10.0, 5 * sigma)
        if settings.sigma is None:  # The calibrated noise is that of the gradient and the count together.
            sigma = (sigma**-2 - count_noise**-2) ** -0.5 * (1 + 1e-9)
    clip = settings.clip or DEFAULT_CLIP
    if not 1e-15 < clip < 1e15 or not 1e-25 < clip * sigma < 1e25:
        raise InputError("--clip or --sigma is beyond what 32-bit floats hold exactly. Use a moderate value.")
    return Plan(
        records=units,
        sample_rate=rate,
        steps=steps,
        noise_multiplier=sigma,
        max_grad_norm=clip,
        delta=delta,
        count_noise=count_noise,
        earlier=earlier,
        unit="user" if settings.has_users else "record",
    )
