"""Saving a run in progress, and going on from there.

The file holds the noised weights and optimizer state, and nothing of the random generators. Steps after the
last save are lost unseen and taken again with fresh noise, so the total ε is that of an unbroken run.
"""

import hashlib
import io
import time
from functools import cached_property
from pathlib import Path

import torch

from dpaudit.errors import InputError
from dpaudit.files import write_atomically
from dpaudit.models.model_files import open_model_file
from dpaudit.training.loop import Trainer

NOTICE = "PRIVATE: a run in progress, with a fingerprint of its data. Never share it, or resume it twice."


def resume_path(out: str) -> Path:
    return Path(f"{out}.private-resume")


class Saver:
    """Called after each step, and saves once every `seconds`."""

    def __init__(self, trainer: Trainer, out: str, seconds: float, seeded: bool, start: str | None) -> None:
        self.trainer, self.path, self.seconds = trainer, resume_path(out), seconds
        self.last, self.attempt = time.monotonic(), 0
        self.start = start  # A digest of the pre-trained weights, if the run began from any.
        self.seeded = seeded  # Whether any attempt drew its noise from a seed.

    def __call__(self) -> None:
        if time.monotonic() - self.last >= self.seconds:
            self.save()

    @cached_property
    def identity(self) -> dict[str, str]:
        """What must be the same for a saved state to belong to this run."""
        trainer, rows = self.trainer, self.trainer.inputs.rows
        assert trainer.plan is not None
        users = b"" if rows.users is None else rows.users.codes.tobytes()
        return {
            "data": hashlib.sha256(rows.hashes().tobytes() + rows.y.tobytes() + users).hexdigest(),
            "model": trainer.model.spec.model_dump_json(),
            "privacy options": trainer.plan.model_dump_json(),
            "starting weights": self.start or "",
            "recipe": trainer.recipe.model_dump_json(),
        }

    def save(self) -> None:
        content = {"notice": NOTICE, "identity": self.identity, "attempt": self.attempt, "seeded": self.seeded}
        buffer = io.BytesIO()
        torch.save(
            content | {"state_dict": self.trainer.model.net.state_dict(), "trainer": self.trainer.state()}, buffer
        )
        write_atomically(self.path, buffer.getvalue(), private=True)
        self.last = time.monotonic()

    def resume(self) -> None:
        file = open_model_file(str(self.path), trust=False)
        saved = file.extras
        if saved.get("notice") != NOTICE:
            raise InputError(f"{self.path} is not a saved run. Delete it to start again.")
        if changed := [name for name, value in self.identity.items() if saved["identity"].get(name) != value]:
            raise InputError(
                f"{self.path} was saved with other {' and '.join(changed)}. Give the same options as before, "
                "or delete it to start again."
            )
        self.trainer.model.net.load_state_dict(file.weights)
        self.trainer.restore(saved["trainer"])
        self.attempt, self.seeded = saved["attempt"] + 1, self.seeded or saved["seeded"]
        self.trainer.randomness.branch(self.attempt)
        self.save()  # At once, so that a second resume cannot take the same branch.
