"""Saving a run in progress, and going on from there.

The file holds the noised weights and optimizer state, and nothing of the steps' random generators. Steps after the
last save are lost unseen and taken again with fresh noise, so the total ε is that of an unbroken run. It does hold
the key of the queries before training, so that on the same rows they give the same answers and cost nothing more.
"""

import hashlib
import io
import secrets
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pydantic_core
import torch
from torch.utils._pytree import tree_map_only

from dpaudit import notices
from dpaudit.config.commands import SaveOptions
from dpaudit.config.run import RunConfig
from dpaudit.data.dataset import Rows
from dpaudit.engine.loop import PrivateLoop
from dpaudit.engine.optimizer import FlatOptimizer
from dpaudit.errors import InputError
from dpaudit.files import write_atomically
from dpaudit.models.model_files import open_model_file
from dpaudit.privacy.ledger import history_of
from dpaudit.training.plan import FitSpec
from dpaudit.training.start import seed_for_queries

NOTICE = "PRIVATE: a run in progress, with a fingerprint of its data. Never share it, or resume it twice."
_QUERY_KEY = "look_key"  # As saved runs name it.


def resume_path(out: str) -> Path:
    """Where the run that writes `out` saves itself."""
    return Path(f"{out}.private-resume")


def digest_of(rows: Rows) -> str:
    """A hash of these records, with their labels and users, in order."""
    users = b"" if rows.users is None else rows.users.codes.tobytes()
    return hashlib.sha256(rows.hashes().tobytes() + rows.y.tobytes() + users).hexdigest()


class Saver:
    """Called after each step, and saves once every `seconds`."""

    def __init__(self, spec: FitSpec, path: Path, seconds: float) -> None:
        self.spec, self.path, self.seconds = spec, path, seconds
        self.last_saved = time.monotonic()
        self.attempt = 0
        self.seeded = spec.seed is not None  # Whether any attempt drew its noise from a seed.
        is_pretrained = spec.inherited.stages or spec.model.spec.backbone
        self.start_digest = spec.model.digest() if is_pretrained else ""

    def __call__(self, loop: PrivateLoop) -> None:
        if time.monotonic() - self.last_saved >= self.seconds:
            self.save(loop)

    @cached_property
    def identity(self) -> dict[str, str]:
        """What must be the same for a saved state to belong to this run."""
        spec = self.spec
        return {
            "data": digest_of(spec.rows),
            "model": spec.model.spec.model_dump_json(exclude={"pretrained": {"name", "revision"}}),  # A base may move.
            "privacy options": _privacy_options(spec),
            "starting weights": self.start_digest,
            "recipe": spec.recipe.model_dump_json(),
        }

    def save(self, loop: PrivateLoop) -> None:
        """Write the run as it stands."""
        assert isinstance(loop.optimizer, FlatOptimizer)
        loop.require_finite()
        content = {
            "notice": NOTICE,
            "identity": self.identity,
            "attempt": self.attempt,
            "seeded": self.seeded,
            _QUERY_KEY: str(self.spec.query_key),
            "state_dict": self.spec.model.net.state_dict(),
            "trainer": loop.optimizer.state() | {"clipping": loop.bench.clipping.state},
        }
        buffer = io.BytesIO()
        torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, content), buffer)
        write_atomically(self.path, buffer.getvalue(), private=True)
        self.last_saved = time.monotonic()

    def resume(self, loop: PrivateLoop) -> None:
        """Bring the loop to where the saved run stopped."""
        file = open_model_file(str(self.path), trust=False)
        saved = file.extras
        if saved.get("notice") != NOTICE:
            raise InputError(f"{self.path} is not a saved run. Delete it to start again.")
        if changed := [name for name, value in self.identity.items() if saved["identity"].get(name) != value]:
            raise InputError(
                f"{self.path} was saved with other {' and '.join(changed)}. Give the same options as before, "
                "or delete it to start again."
            )
        self.spec.model.net.load_state_dict(file.weights)
        assert isinstance(loop.optimizer, FlatOptimizer)
        loop.optimizer.restore(saved["trainer"])
        loop.bench.clipping.state = saved["trainer"]["clipping"]
        self.attempt = saved["attempt"] + 1
        self.seeded = self.seeded or saved["seeded"]
        loop.resume(loop.optimizer.steps, self.attempt)
        self.save(loop)  # At once, so that a second resume cannot take the same branch.


def _privacy_options(spec: FitSpec) -> str:
    mechanism, noise = spec.mechanism, spec.mechanism.noise
    assert noise is not None
    options = {
        "records": mechanism.units,
        "sample_rate": mechanism.sample_rate,
        "steps": spec.recipe.steps,
        "noise_multiplier": noise.multiplier,
        "max_grad_norm": noise.clip,
        "delta": noise.delta,
        "count_noise": noise.count_multiplier,
        "earlier": history_of(spec.spent_before),
        "unit": mechanism.unit,
    }
    return pydantic_core.to_json(options).decode()


def with_query_key(config: RunConfig, saving: SaveOptions) -> RunConfig:
    """The config with the key of the run to resume, or else with a new one."""
    if saving.out and resume_path(saving.out).exists() and (saving.resume or config.is_private):
        if not saving.resume:  # Before any query is asked.
            raise _unfinished(resume_path(saving.out))
        saved = open_model_file(str(resume_path(saving.out)), trust=False).extras
        if str(saved.get(_QUERY_KEY)).isdigit():  # Otherwise resuming will say what is wrong.
            return replace(config, query_key=int(saved[_QUERY_KEY]))
    return replace(config, query_key=secrets.randbits(256) if config.seed is None else seed_for_queries(config))


def open_saver(loop: PrivateLoop, spec: FitSpec, saving: SaveOptions) -> Saver | None:
    """The saver of a run that has somewhere to write, after resuming that run if this was asked for."""
    if saving.out is None:
        return None
    path = resume_path(saving.out)
    saver = Saver(spec, path, saving.save_every)
    if saving.resume and path.exists():
        saver.resume(loop)
        notices.warn("resumed", step=loop.steps_taken, steps=len(loop))
    elif saving.resume:
        notices.warn("nothing-to-resume", file=path)
    elif path.exists():
        raise _unfinished(path)
    return saver


def _unfinished(path: Path) -> InputError:
    return InputError(f"{path} holds an unfinished run. Pass --resume to finish it, or delete it to start again.")
