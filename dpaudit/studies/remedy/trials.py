"""One run of the search on public data. It trains on most of the training rows, and is scored on the rest."""

import secrets
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np
from torch import nn

from dpaudit import notices
from dpaudit.attacks.run import attack_rows
from dpaudit.attacks.spec import AttackSpec
from dpaudit.data.dataset import Dataset, Rows, Source
from dpaudit.data.provenance import fingerprint
from dpaudit.data.spec import DataSpec
from dpaudit.data.splits import stratified_split
from dpaudit.errors import InputError
from dpaudit.evaluation.predict import predict
from dpaudit.models.classifier import Classifier
from dpaudit.privacy.statement import Privacy
from dpaudit.runs import cache
from dpaudit.subject.portable import code_identity
from dpaudit.subject.retraining import Rerun, rerun_plan
from dpaudit.training.building import new_model
from dpaudit.training.devices import find_device
from dpaudit.training.fit import fit
from dpaudit.training.inputs import Inputs
from dpaudit.training.plan import FitSpec, plan_fit, schedule_fit
from dpaudit.training.spec import TrainingSpec
from dpaudit.training.start import Start, starting_point

_VALIDATION_SHARE = 0.2
_MOST_ATTACKED = 1000
# A short run takes a fifth of the steps, but no fewer than this, and makes up for them with a higher rate.
_SHORT_SHARE, _LEAST_STEPS = 0.2, 60


@dataclass(frozen=True)
class Ground:
    """The data that runs are made on. `source` is kept only for --init, which encodes the rows its own way."""

    dataset: Dataset
    data: DataSpec
    source: Source | None
    attack: AttackSpec | None  # With one radius, if robustness is the goal.
    net: nn.Module | None = None  # The user's own, from Python.

    def start(self, asked: TrainingSpec) -> Start:
        """A model before training, with all of the training rows."""
        if self.source is not None:
            return starting_point(self.source, self.data, asked)
        return Start(self.dataset, new_model(self.dataset, asked, self.net))

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows to fit on, and those to judge on. A user's rows stay together."""
        rows, seed = self.dataset.train, self.data.split_seed
        if rows.users is None:
            kept, held = stratified_split(rows.y, _VALIDATION_SHARE, seed, stream=5)
        else:
            users = np.unique(rows.users.codes)
            is_held = np.isin(
                rows.users.codes, users[stratified_split(0 * users, _VALIDATION_SHARE, seed, stream=5)[1]]
            )
            kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        if not len(held):
            raise InputError("There are too few training rows to set any aside for judging remedies.")
        if self.attack:
            held = np.sort(np.random.default_rng(seed).permutation(held)[: self.attack.rows or _MOST_ATTACKED])
        return kept, held

    def identity(self) -> str:
        """All that a trial depends on beside its own fields."""
        rows = self.dataset.train
        users = rows.users and cache.digest_of(rows.users.codes)
        train_only = replace(self.dataset, test=rows.take(np.arange(0)))
        attack = self.attack and asdict(self.attack)
        net = None if self.net is None else secrets.token_hex()  # A module's code cannot be told from another's.
        layout = self.dataset.layout.to_dict()
        return cache.cache_key(fingerprint(train_only), layout, users, self.data.split_seed, attack, net)


@dataclass(frozen=True)
class Trial:
    """`lr_factor` multiplies the rate that `asked` gives or defaults to."""

    asked: TrainingSpec
    arm: Literal["private", "clipped", "twin"] = "private"
    lr_factor: float = 1.0
    is_short: bool = False

    def key(self, ground: str) -> str:
        """Its place in the cache."""
        choice = self.asked.model
        files = [cache.file_digest(path) for path in (choice.init, choice.backbone)]
        return cache.cache_key("remedy", ground, asdict(self), files, code_identity(choice.arch, self.asked.code))


def run_trial(ground: Ground, trial: Trial) -> cache.Entry:
    """The validation predictions and the privacy spent, or why this remedy cannot be used."""
    kept, held = ground.split()
    entry: cache.Entry = {}
    try:
        with notices.ignored():  # The final run gives the same warnings.
            start = ground.start(trial.asked)
            rows = start.dataset.train
            device = find_device(trial.asked.compute.device)
            if start.model.spec.preprocessing != "pending":  # Costly features are kept with the whole rows.
                Inputs(start.model.to(device).eval(), rows, device).warm()
            plan = _plan(replace(start, dataset=replace(start.dataset, train=rows.take(kept))), trial)
            if trial.arm == "private":
                entry["privacy"] = np.array(plan.privacy().model_dump_json())
            fit(plan)
            return entry | scored(plan.model, rows.take(held), ground.attack, trial.asked.compute.device)
    except InputError as error:
        return entry | {"error": np.array(str(error))}


def _plan(start: Start, trial: Trial) -> FitSpec:
    asked = trial.asked
    if trial.arm == "twin":
        return schedule_fit(start, asked).twin(asked.audit_seed)
    usual = usual_plan(start, asked).recipe
    assert usual.lr is not None
    steps = short_steps(usual.steps) if trial.is_short else usual.steps
    lr = usual.lr * trial.lr_factor * (usual.steps / steps) ** 0.5
    plan = plan_fit(start, asked.with_recipe(steps=steps, epochs=None, lr=lr))
    return plan if trial.arm == "private" else rerun_plan(plan, Rerun("clipped", 0), asked.audit_seed, epsilon=0)


def short_steps(steps: int) -> int:
    """The steps of a short run of a recipe that has so many."""
    return min(steps, max(_LEAST_STEPS, round(_SHORT_SHARE * steps)))


def usual_plan(start: Start, asked: TrainingSpec) -> FitSpec:
    """The plan with its defaults filled in, without a look at the rows. It is not for training."""
    plan = schedule_fit(start, asked)
    return replace(plan, mechanism=plan.mechanism.with_noise(asked.target, plan.model.spec, start.inherited.spent))


def scored(model: Classifier, rows: Rows, attack: AttackSpec | None, device_name: str) -> cache.Entry:
    """A model's predictions, and with an `attack` those that it leaves."""
    device = find_device(device_name)
    clean = predict(model, rows, device)
    if attack is None:
        return {"prediction": clean.prediction}
    (found,) = attack_rows(model, rows, clean, list(attack.radii), attack, device)
    if found.masking:
        raise InputError(f"Its robustness cannot be measured, because {found.masking}.")
    return {"prediction": clean.prediction, "attacked": found.examples.prediction}


def privacy_in(entry: cache.Entry) -> Privacy | None:
    """What a trial spent, if it was private and got as far as training."""
    return Privacy.model_validate_json(str(entry["privacy"])) if "privacy" in entry else None
