"""Training a model from settings and a data set."""

from dataclasses import dataclass

from dpaudit.config import Settings
from dpaudit.data.dataset import Dataset, Rows
from dpaudit.errors import InputError
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.accounting import account
from dpaudit.privacy.plan import SEED_CAVEAT, START_CAVEAT, Plan, Privacy
from dpaudit.privacy.randomness import Randomness
from dpaudit.training.building import new_model
from dpaudit.training.devices import find_device
from dpaudit.training.hidden_state import CyclicTrainer, resolve_hidden
from dpaudit.training.inputs import Inputs
from dpaudit.training.loop import Compute, Trainer
from dpaudit.training.non_private import train_non_private
from dpaudit.training.recipe import Recipe, resolve
from dpaudit.training.resume import Saver, resume_path
from dpaudit.training.transfer import Inheritance
from dpaudit.training.users import UserTrainer, final_heads

TRAINERS: dict[str, type[Trainer]] = {"records": Trainer, "users": UserTrainer, "cyclic": CyclicTrainer}
_HEADS_CAVEAT = "ε covers the shared body only. Each personal head is fitted without noise, and stays with its user."


@dataclass(frozen=True)
class Trained:
    model: Classifier
    recipe: Recipe
    privacy: Privacy
    seconds: float
    engine: str
    warnings: list[str]


def compute_of(settings: Settings) -> Compute:
    return Compute(find_device(settings.device), settings.engine, settings.chunk_size)


def plan_run(
    model: Classifier, dataset: Dataset, settings: Settings, notes: list[str], inherited: Inheritance | None = None
) -> tuple[Recipe, Plan | None, Privacy]:
    """What training would do, and what it would spend."""
    inherited = inherited or Inheritance()
    applies = {
        SEED_CAVEAT: settings.seed is not None,
        START_CAVEAT: model.spec.backbone or not (model.spec.is_builtin or inherited.stages),
        _HEADS_CAVEAT: model.spec.personal,
    }
    caveats = [*dataset.caveats, *inherited.caveats, *(caveat for caveat, applied in applies.items() if applied)]
    if settings.hidden_state:
        return resolve_hidden(settings, model, len(dataset.train), caveats, notes)
    users = dataset.train.users
    units = len(users.present()) if users else len(dataset.train)
    recipe, plan = resolve(settings, model.spec, units, notes, inherited.spent)
    return recipe, plan, account(plan, caveats) if plan else Privacy.none()


def train_model(
    dataset: Dataset,
    settings: Settings,
    model: Classifier | None = None,
    inherited: Inheritance | None = None,
    resumable: bool = False,
) -> Trained:
    """Train `model` in place, or a new one. A `resumable` run saves itself now and then, beside --out."""
    notes: list[str] = []
    compute = compute_of(settings)
    model = model if model is not None else new_model(dataset, settings, notes)
    recipe, plan, privacy = plan_run(model, dataset, settings, notes, inherited)
    inputs = Inputs(model.to(compute.device), dataset.train, compute.device)
    kind = TRAINERS[recipe.batches]
    if plan is None:
        if settings.resume:
            raise InputError("--resume applies to private training only. Leave it out.")
        if settings.given("clip", "delta", "clipping"):
            notes.append("--clip, --clipping and --delta have no effect with --no-privacy.")
        recipe, seconds = train_non_private(model, inputs, recipe, settings.seed, compute, "Training", kind)
        engine = "plain"
    else:
        # A later stage must not repeat an earlier one's noise, even from the same seed.
        trainer = kind(
            model, inputs, recipe, plan, Randomness(settings.seed, inherited.steps if inherited else 0), compute
        )
        saver = _saver(trainer, settings, notes) if resumable and not settings.hidden_state else None
        privacy = privacy.with_caveat(SEED_CAVEAT) if saver and saver.seeded else privacy
        seconds, engine = trainer.run("Training", saver), trainer.engine_name
        notes += trainer.notes
    if model.spec.personal:
        model.heads = final_heads(model, inputs)
    return Trained(model, recipe, privacy, seconds, engine, notes)


def _saver(trainer: Trainer, settings: Settings, notes: list[str]) -> Saver | None:
    if settings.out is None:
        return None
    start = trainer.model.digest() if settings.init or settings.backbone else None
    saver, path = (
        Saver(trainer, settings.out, settings.save_every, settings.seed is not None, start),
        resume_path(settings.out),
    )
    if settings.resume and path.exists():
        saver.resume()
        notes.append(f"Resumed after step {trainer.optimizer.steps:,} of {trainer.steps:,}.")
    elif settings.resume:
        notes.append(f"There was no {path} to resume, so training started from the beginning.")
    elif path.exists():
        raise InputError(f"{path} holds an unfinished run. Pass --resume to finish it, or delete it to start again.")
    return saver


def train_twin(fresh: Classifier, rows: Rows, recipe: Recipe, settings: Settings) -> Trained:
    """The same architecture, rows, batches and steps, without clipping or noise."""
    if fresh.spec.personal:
        raise InputError("A model with personal heads has no twin. Train one with --no-privacy, and compare the two.")
    compute = compute_of(settings)
    inputs = Inputs(fresh.to(compute.device), rows, compute.device)
    batches = "users" if recipe.batches == "users" else "records"
    recipe = recipe.model_copy(update={"lr": settings.twin_lr, "freeze": 0.0, "batches": batches})
    kind = TRAINERS[batches]
    recipe, seconds = train_non_private(fresh, inputs, recipe, settings.audit_seed, compute, "Training the twin", kind)
    return Trained(fresh, recipe, Privacy.none(), seconds, "plain", [])
